"""Real scripts: what happens to a save when the script ends."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

SCRIPT = """
import atexit, resource, signal, sys, time
import torch, paceline
from paceline.checkpoint import writing

ending = sys.argv[1]
world = paceline.init(device="cpu")
atexit.register(lambda: open(f"handler-{world.rank}", "w").close())
model = torch.nn.Linear(1000, 100)
checkpoints = paceline.Checkpoints(world, "run", {"model": model}, keep=1)
for step in (1, 2):
    checkpoints.wait()
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, step)
    if step == 2:
        write = writing.write_tensors
        writing.write_tensors = lambda *arguments: time.sleep(0.5) or write(*arguments)
        if ending == "full" and world.rank == world.size - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    checkpoints.save(step)
del checkpoints
if ending == "crash":
    raise KeyError("after the save")
"""

PACELINE = [sys.executable, "-m", "paceline"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LAUNCHERS = {
    "python": [sys.executable],
    "paceline": [*PACELINE, "launch", "-n", "2"],
    "torchrun": [*TORCHRUN, "--nproc-per-node=2"],
}


def command(folder, *words):
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)


def run_script(folder, launcher, ending):
    (folder / "script.py").write_text(SCRIPT)
    done = command(folder, *LAUNCHERS[launcher], "script.py", ending)
    return done, sorted(path.name for path in folder.glob("run/*step*"))


@pytest.mark.parametrize("launcher", ["paceline", "torchrun"])
def test_a_script_that_does_not_wait_still_finishes_its_write(tmp_path, launcher):
    done, saved = run_script(tmp_path, launcher, "clean")
    assert (done.returncode, saved) == (0, ["step-00000002"]), done.stderr
    if launcher == "paceline":
        exported = command(tmp_path, *PACELINE, "export", "run", "out")
        assert (done.stderr, exported.stderr, exported.returncode) == ("", "", 0)
        weights = load_file(tmp_path / "out/model.safetensors")
        assert torch.equal(weights["weight"], torch.full((100, 1000), 2.0))


@pytest.mark.parametrize("launcher", ["python", "paceline"])
def test_a_crash_after_save_does_not_lose_it(tmp_path, launcher):
    done, saved = run_script(tmp_path, launcher, "crash")
    assert (done.returncode, saved) == (1, ["step-00000002"]), done.stderr
    assert "after the save" in done.stderr


@pytest.mark.parametrize("launcher", ["python", "paceline"])
def test_a_write_that_fails_after_the_last_line_fails_the_job(tmp_path, launcher):
    done, saved = run_script(tmp_path, launcher, "full")
    assert (done.returncode, saved) == (1, ["step-00000001"]), done.stderr
    assert "OSError: [Errno 27] Step 2 was not saved" in done.stderr
    assert (tmp_path / "handler-0").exists()
