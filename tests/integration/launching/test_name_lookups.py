"""torch's store looks up the name of every connection, and waits for a silent name server."""

import sys
from pathlib import Path

import pytest

from tests.launching.commands import LAUNCH, started, wait_until, write

NAME_SERVER = Path(__file__).with_name("name_server.py")


@pytest.fixture
def machine(tmp_path, namespaces):
    """Starts a launcher of a job of two, in a network that has its own name server."""
    write(tmp_path / "resolv.conf", "nameserver 127.0.0.1\n")
    setup = 'ip link set lo up; mount --bind resolv.conf /etc/resolv.conf; exec "$@"'
    serve = ("unshare", "-rnm", "sh", "-ec", setup, "sh", sys.executable, NAME_SERVER)
    with started(*serve, folder=tmp_path) as server:
        server.wait_until(lambda: server.output == "up\n")
        enter = ("nsenter", "--preserve-credentials", "-U", "-n", "-m", "-w", "-t")

        def start(rank, script):
            where = ("--machines=2", f"--machine-rank={rank}", "--address=127.0.0.1")
            command = (*enter, server.process.pid, *LAUNCH, "-n1", *where, script)
            return started(*command, folder=tmp_path, RES_OPTIONS=None)

        yield start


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


def test_a_clash_of_ranks_is_named_while_the_name_server_is_down(machine, tmp_path):
    script = write(tmp_path / "train.py", "")
    with machine(0, script) as first:
        sockets = Path(f"/proc/{first.process.pid}/net/tcp6")
        wait_until(lambda: f":{29500:X} " in sockets.read_text(), 120)
        (tmp_path / "outage").touch()
        with machine(0, script) as second:
            assert "both claim rank 0" in second.finish(1)
            assert "both claim rank 0" in first.finish(1)
