"""Accelerate's commands beside `launch`, and the helpers that libraries import from them."""

import contextlib
import io
import os
import subprocess
import sys

import pytest

from paceline import compat
from paceline.cli.accelerate import main, read_plan
from tests.harness import run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))


def test_config_default_writes_a_file_once_that_env_and_launch_read(tmp_path, capsys):
    assert main(["config", "default", "--mixed-precision", "bf16"]) == 0
    assert main(["config", "default", "--mixed_precision", "fp16"]) == 0
    assert "exists, and stays" in capsys.readouterr().out
    assert main(["env"]) == 0
    assert "  - mixed_precision: bf16" in capsys.readouterr().out.splitlines()
    found = read_plan(["-m", "train"])
    assert (found.variables["ACCELERATE_MIXED_PRECISION"], found.notices) == ("bf16", [])
    assert main(["config", "default", "--config_file", "own/job.yaml"]) == 0
    assert compat.load_config_from_file(tmp_path / "own/job.yaml").mixed_precision == "no"


def test_a_file_is_shown_even_if_it_cannot_be_launched(tmp_path):
    (tmp_path / "job.yaml").write_text("distributed_type: XLA\nfsdp_config: {fsdp_version: 2}")
    config = compat.load_config_from_file("job.yaml")
    assert (config.distributed_type, config.deepspeed_config) == (compat.DistributedType.XLA, {})
    config.num_processes = 3
    config.to_yaml_file("again.yaml")
    keys = compat.load_config_from_file("again.yaml").to_dict()
    assert (keys["num_processes"], keys["fsdp_config"]) == (3, {"fsdp_version": 2})


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("env --config_file gone.yaml", "gone.yaml"),
        ("merge-weights gone out", "gone is not the folder of a sharded model"),
        ("merge-weights gone gone/out --remove_checkpoint_dir", "out would be removed with"),
        ("exec no-such-program", "Cannot run 'no-such-program'"),
        ("exec", "Give a program"),
    ],
)
def test_a_failure_is_one_line(command, words):
    def fail(world):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            return main(command.split()), said.getvalue()

    [(status, said)] = run(1, fail)  # Not here, since merging joins a job.
    assert (status, said.count("\n")) == (1, 1)
    assert words in said


GRANDCHILD = """
import importlib.metadata, os, sys, sitecustomize
from accelerate.commands.accelerate_cli import main
facts = importlib.metadata.metadata("accelerate")
print(facts["Summary"], "huggingface" in facts["Home-page"], sitecustomize.MARK)
sys.argv = ["accelerate", "config"]
sys.exit(main() + 5)
"""


def test_exec_serves_every_python_below_it_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MARK = 'mine'")
    (tmp_path / "child.py").write_text(GRANDCHILD)
    command = ["-m", "paceline", "accelerate", "exec", "sh", "-c", f"'{sys.executable}' child.py"]
    done = subprocess.run(
        [sys.executable, *command],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "own")},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (7, "Paceline True mine\n"), done.stderr
    assert "Run `paceline accelerate config default`" in done.stderr
