"""How `--exact` and `install(exact=True)` reach every process."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, sys
import paceline.compat
from paceline.compat.shim import finder

def report(who):
    sys.stdout.write(f"{who} {finder.is_exact()}\\n")

if __name__ == "__main__":
    paceline.compat.install()
    report("script")
    if "--later" in sys.argv:
        paceline.compat.install(exact=True)
    child = multiprocessing.get_context("spawn").Process(target=report, args=("child",))
    child.start()
    child.join()
"""
LAUNCH = "-m paceline accelerate launch --cpu"
EXEC = "-m paceline accelerate exec"


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        (f"{LAUNCH} --exact --num_processes 2 script.py", ["child True", "script True"] * 2),
        (f"{EXEC} --exact {sys.executable} script.py", ["child True", "script True"]),
        (f"{EXEC} {sys.executable} script.py", ["child False", "script False"]),
        ("script.py --later", ["child True", "script False"]),
    ],
    ids=["launch", "exec", "not asked for", "later"],
)
def test_exact_is_inherited_and_stays_on(tmp_path, monkeypatch, command, lines):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == sorted(lines)
