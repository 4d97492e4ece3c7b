"""However often the digits example is interrupted, it ends with the unbroken run's weights."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.launching.commands import LAUNCH, descendants, finished, started

DIGITS = Path(__file__).parents[3] / "examples" / "digits.py"
TRAIN = (DIGITS, "--device=cpu", "--epochs=16", "--out=saved", "--weights=weights.safetensors")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    finished(*LAUNCH, "-n2", *TRAIN, folder=folder)
    return (folder / "weights.safetensors").read_bytes()


def newest(folder):
    return max((path.name for path in folder.glob("saved/step-*")), default="")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_killed_at_random_five_times(unbroken, tmp_path):
    chance = random.Random(0)
    with started(*LAUNCH, "-n2", "--restarts=5", *TRAIN, folder=tmp_path) as job:
        for restart in range(1, 6):
            before = newest(tmp_path)
            job.wait_until(lambda before=before: newest(tmp_path) > before)
            _forkserver, _agent, *processes = descendants(job.process.pid)
            time.sleep(chance.uniform(0, 0.15))
            os.kill(chance.choice(processes[:2]), signal.SIGKILL)
            job.wait_until(lambda restart=restart: f"Restart {restart} of 5" in job.output)
        assert job.finish().count("was killed by SIGKILL") == 5
    assert (tmp_path / "weights.safetensors").read_bytes() == unbroken


def test_stopped_by_sigterm_and_started_again(unbroken, tmp_path):
    with started(*LAUNCH, "-n2", *TRAIN, folder=tmp_path) as job:
        job.wait_until(lambda: newest(tmp_path))
        job.process.terminate()
        step = int(job.finish().partition("Stopped by SIGTERM after step ")[2].split()[0])
    assert newest(tmp_path) == f"step-{step:08}"
    finished(*LAUNCH, "-n2", *TRAIN, folder=tmp_path)
    assert (tmp_path / "weights.safetensors").read_bytes() == unbroken
