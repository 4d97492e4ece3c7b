"""torch's store looks up the name of every connection, and waits for a silent name server."""

import signal
import sys
from pathlib import Path

import pytest

from tests.launching.commands import LAUNCH, started, wait_until, write

NAME_SERVER = Path(__file__).with_name("name_server.py")


@pytest.fixture
def launch(tmp_path, namespaces):
    """Starts a launcher in a network that has its own name server."""
    write(tmp_path / "resolv.conf", "nameserver 127.0.0.1\n")
    setup = 'ip link set lo up; mount --bind resolv.conf /etc/resolv.conf; exec "$@"'
    serve = ("unshare", "-rnm", "sh", "-ec", setup, "sh", sys.executable, NAME_SERVER)
    with started(*serve, folder=tmp_path) as server:
        server.wait_until(lambda: server.output == "up\n")
        enter = ("nsenter", "--preserve-credentials", "-U", "-n", "-m", "-w", "-t")

        def start(*arguments):
            command = (*enter, server.process.pid, *LAUNCH, *arguments)
            return started(*command, folder=tmp_path, RES_OPTIONS=None)

        yield start


@pytest.fixture
def machine(launch):
    where = ("-n1", "--machines=2", "--address=127.0.0.1")
    return lambda rank, script: launch(*where, f"--machine-rank={rank}", script)


def test_a_checkpoint_is_saved_while_the_name_server_is_down(machine, tmp_path):
    source = """
        import pathlib, torch, paceline
        world = paceline.init(device="cpu")
        torch.manual_seed(0)
        checkpoints = paceline.Checkpoints(world, "run", {"model": torch.nn.Linear(2, 2)})
        world.barrier()
        pathlib.Path("outage").touch()
        checkpoints.save(1)
        checkpoints.wait()
        print("resumes from", checkpoints.load())
    """
    script = write(tmp_path / "train.py", source)
    with machine(0, script) as first, machine(1, script) as second:
        assert "resumes from 1\n" in first.finish()
        assert "resumes from 1\n" in second.finish()


def test_a_survivor_saves_the_first_steps_while_the_name_server_is_down(launch, tmp_path):
    source = """
        import os, pathlib, signal, time, torch, paceline
        world = paceline.init(device="cpu")
        model = torch.nn.Linear(2, 1)
        engine = paceline.Engine(world, model, torch.optim.Adam(model.parameters()))
        loader = torch.utils.data.DataLoader(torch.ones(40, 2), 2)
        steps = paceline.Steps(world, loader, batches_per_step=2, epochs=1)
        state = {"engine": engine, "steps": steps}
        paceline.Checkpoints(world, "run", state, save_on_failure=True).load()
        pathlib.Path("outage").touch()
        for step in steps:
            if step.index == 3 and world.is_main:
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            engine.backward(lambda batch: model(batch).mean(), step)
            engine.step()
    """
    with launch("-n2", write(tmp_path / "train.py", source)) as job:
        assert "Process 1 saved step 2 " in job.finish(128 + signal.SIGKILL)


def test_a_clash_of_ranks_is_named_while_the_name_server_is_down(machine, tmp_path):
    script = write(tmp_path / "train.py", "")
    with machine(0, script) as first:
        sockets = Path(f"/proc/{first.process.pid}/net/tcp6")
        wait_until(lambda: f":{29500:X} " in sockets.read_text(), 120)
        (tmp_path / "outage").touch()
        with machine(0, script) as second:
            assert "both claim rank 0" in second.finish(1)
            assert "both claim rank 0" in first.finish(1)
