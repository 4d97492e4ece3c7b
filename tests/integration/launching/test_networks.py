"""Two machines as network namespaces, of which the first knows itself only as localhost."""

import contextlib
import sys
from pathlib import Path

import pytest

from tests.launching.commands import LAUNCH, started

TRAINING = Path(__file__).with_name("training.py")
ADDRESSES = ("localhost", "192.0.2.1")  # Of machine 0, as each is told it.


def launcher(rank):
    where = ("--machines=2", f"--machine-rank={rank}", f"--address={ADDRESSES[rank]}")
    return (*LAUNCH, "-n1", *where), {}


def plain_python(rank):
    variables = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    return (sys.executable,), variables | {"MASTER_ADDR": ADDRESSES[rank], "MASTER_PORT": "29500"}


@pytest.mark.parametrize("how", [launcher, plain_python])
def test_the_second_machine_reaches_the_first(hosts, tmp_path, how):
    with contextlib.ExitStack() as stack:
        jobs = []
        for rank, host in enumerate(hosts):
            command, variables = how(rank)
            job = started(*host, *command, TRAINING, folder=tmp_path, **variables)
            jobs.append(stack.enter_context(job))
        for rank, job in enumerate(jobs):
            assert f"trained {rank}/2, 1 here" in job.finish()
