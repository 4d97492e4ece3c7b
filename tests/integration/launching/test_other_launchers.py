"""The same script under torchrun and mpirun, and `paceline.launch` in a Jupyter kernel."""

import os
import sys
from pathlib import Path

from jupyter_client.manager import start_new_kernel

from tests.launching.commands import LAUNCH, finished, free_port

TRAINING = Path(__file__).with_name("training.py")
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2)


def trained(output):
    return sorted(line for line in output.splitlines() if line.startswith("trained"))


def test_torchrun(tmp_path):
    where = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    torchrun = (sys.executable, "-m", "torch.distributed.run", *where, "--nproc-per-node=2")
    output = finished(*torchrun, TRAINING, folder=tmp_path)
    assert trained(output) == [f"trained {rank}/2, 2 here" for rank in range(2)]


def test_mpirun(tmp_path):
    output = finished(*MPIRUN, sys.executable, TRAINING, folder=tmp_path)
    assert sorted(output.splitlines()) == [f"trained {rank}/2, 2 here" for rank in range(2)]


def test_launchers_under_mpirun_are_the_machines_of_one_job(tmp_path):
    output = finished(*MPIRUN, *LAUNCH, "-n", 1, TRAINING, folder=tmp_path)
    assert sorted(output.splitlines()) == [f"trained {rank}/2, 1 here" for rank in range(2)]


def test_a_notebook_that_already_ran_a_backward_pass(tmp_path):
    cells = [
        """
        import dataclasses, torch, paceline
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).sum().backward()

        @dataclasses.dataclass
        class Found:
            gradient: float

        def train(scale):
            world = paceline.init(device="cpu")
            print(f"hello from {world.rank}\\n", end="")
            model.zero_grad()
            model(torch.ones(2) * (6 / scale)).sum().backward()
            return Found(world.reduce(model.weight.grad)[0, 0].item())
        """,
        "assert paceline.launch(train, 1, processes=2) == [Found(12.0)] * 2",
        "assert paceline.launch(train, 2, processes=3) == [Found(9.0)] * 3",
        "paceline.launch(train, 0, processes=1)",
    ]
    # ipykernel shows the output of child processes, except where it finds pytest's variable.
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment["IPYTHONDIR"] = str(tmp_path)
    manager, client = start_new_kernel(cwd=str(tmp_path), env=environment)
    shown = []
    try:
        replies = [
            client.execute_interactive(cell, timeout=120, output_hook=shown.append)["content"]
            for cell in cells
        ]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply["status"] for reply in replies] == ["ok", "ok", "ok", "error"], replies
    assert replies[-1]["ename"] == "ZeroDivisionError"
    assert "model(torch.ones(2) * (6 / scale))" in "".join(replies[-1]["traceback"])
    assert "hello from 2" in "".join(message["content"].get("text", "") for message in shown)
