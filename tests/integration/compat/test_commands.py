"""Commands that need other libraries: TRL's own, `estimate-memory`, and launching from code."""

import importlib.resources
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from paceline import compat
from paceline.cli.accelerate import main, read_plan
from tests.integration.compat.launching import start

EXEC = ("-m", "paceline", "accelerate", "exec", sys.executable)
TRL = (*EXEC, "-c", "from trl.cli import main; main()")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    # A process that Paceline does not serve finds this, and not the real Accelerate.
    (tmp_path / "decoy").mkdir()
    (tmp_path / "decoy/accelerate.py").write_text("raise SystemExit('This process is not served.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "decoy"), prepend=os.pathsep)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: n for n, c in enumerate("abcd")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a").save_pretrained(
        folder
    )
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def test_trl_env():
    compat.write_basic_config("bf16")
    lines = start(*TRL, "env").stdout.splitlines()
    assert {"- Accelerate version: 1.16.0", "  - mixed_precision: bf16"} <= set(lines)


@pytest.mark.parametrize(
    ("launch", "processes"),
    [("", 1), ("--accelerate_config fsdp2 --num_processes 2 --mixed_precision no --cpu", 2)],
    ids=["alone", "fsdp"],
)
def test_trl_sft(tmp_path, model, launch, processes):
    os.mkdir("data")
    (tmp_path / "data/train.jsonl").write_text('{"text": "b c d b"}\n' * 8)
    options = "--dataset_name data --output_dir out --use_cpu --bf16 false --report_to none"
    options += " --per_device_train_batch_size 2 --num_train_epochs 1 --learning_rate 0.01"
    start(*TRL, "sft", "--model_name_or_path", model, *options.split(), *launch.split())
    [checkpoint] = (tmp_path / "out").glob("checkpoint-*")
    assert json.loads((checkpoint / "trainer_state.json").read_text())["max_steps"] == 4 / processes
    assert (checkpoint / "pytorch_model_fsdp_0/step-00000000").is_dir() == (processes > 1)
    before, after = load_file(model / "model.safetensors"), load_file("out/model.safetensors")
    assert not any(torch.equal(before[key], after[key]) for key in before)


def test_the_launch_files_that_trl_ships():
    files = importlib.resources.files("trl") / "accelerate_configs"
    plans = {
        path.stem: read_plan(["--config_file", str(path), "-m", "a"]) for path in files.iterdir()
    }
    assert plans.pop("single_gpu").job.processes == 1
    assert {(plan.job.processes, *plan.notices) for plan in plans.values()} == {(8,)}


def test_estimate_memory(model, capsys):
    assert main(["estimate-memory", str(model), "--dtypes", "float32", "int4"]) == 0
    block = 12 * 16**2 + 13 * 16
    total = 2 * block + (4 + 32 + 2) * 16  # The head is tied to the embedding.
    sizes = [block * 4, total * 4, total * 16, block / 2, total / 2]
    expected = "float32 {} {} {} int4 {} {} N/A".format(*(f"{n / 1024:.2f} KiB" for n in sizes))
    assert capsys.readouterr().out.split()[-len(expected.split()) :] == expected.split()


def test_a_library_launches_with_options_that_it_has_changed(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\nopen(os.environ['WORLD_SIZE'] + sys.argv[1], 'w')\nsys.exit(3)"
    )
    args = compat.launch_command_parser().parse_args(["--cpu", "job.py", ".started"])
    args.num_processes = 2
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        compat.launch_command(args)
    assert (tmp_path / "2.started").exists()


SPAWNING = """
import torch
from accelerate import Accelerator
from accelerate.utils import PrepareForLaunch, gather_object

def count(greeting):
    accelerator = Accelerator()
    accelerator.print(greeting, gather_object([accelerator.process_index]), flush=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(PrepareForLaunch(count, debug=True), ("ranks",), 2)
"""


def test_preparing_a_function_for_torchs_spawn(tmp_path):
    (tmp_path / "spawning.py").write_text(SPAWNING)
    variables = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_DEBUG_RDV_FILE": str(tmp_path / "meet")}
    assert start(*EXEC, "spawning.py", WORLD_SIZE="2", **variables).stdout == "ranks [0, 1]\n"
