"""Two launchers on loopback, as two machines."""

import contextlib
import signal
import socket
from pathlib import Path

from tests.launching.commands import LAUNCH, free_port, started, write

TRAINING = Path(__file__).with_name("training.py")


def machine(folder, port, rank, *arguments):
    where = ("--machines=2", f"--machine-rank={rank}", "--address=127.0.0.1", f"--port={port}")
    return started(*LAUNCH, *where, *arguments, folder=folder)


@contextlib.contextmanager
def machines(folder, *arguments, ranks=(0, 1)):
    port = free_port()
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(machine(folder, port, rank, *arguments)) for rank in ranks]


def test_training_on_machines_of_unequal_size(tmp_path):
    port = free_port()
    with (
        machine(tmp_path, port, 1, "-n2", TRAINING) as second,
        machine(tmp_path, port, 0, "-n1", TRAINING) as first,
    ):
        assert first.finish() == "trained 0/3, 1 here\n"
        assert sorted(second.finish().splitlines()) == [f"trained {r}/3, 2 here" for r in (1, 2)]


def test_both_restart_and_both_report_the_first_cause(tmp_path):
    """The first failure comes after machine 0's process has finished."""
    source = """
        import os, time, paceline
        world = paceline.init(device="cpu")
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        assert world.gather([attempt]) == [attempt] * 2
        if world.rank == 1:
            time.sleep(0.5)
            raise KeyError(attempt)
        if attempt:
            world.barrier()
    """
    with machines(tmp_path, "-n1", "--restarts=1", write(tmp_path / "train.py", source)) as jobs:
        first, second = (job.finish(1) for job in jobs)
    assert first == second
    assert first.count("Traceback") == 2
    assert "KeyError: 0\npaceline: Restart 1 of 1.\npaceline: Process 1 of 2 on " in first
    assert first.endswith("KeyError: 1\n")


def test_a_lost_machine_is_replaced_and_a_signal_to_one_stops_both(tmp_path):
    source = """
        import os, time, paceline
        world = paceline.init(device="cpu")
        stop = paceline.Stop(world)
        print("attempt", world.broadcast(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        while not stop.agreed():
            time.sleep(0.01)
        print("stopped by", stop.reason)
    """
    port, arguments = free_port(), ("-n1", "--restarts=1", write(tmp_path / "train.py", source))
    with machine(tmp_path, port, 0, *arguments) as first:
        with machine(tmp_path, port, 1, *arguments) as doomed:
            doomed.wait_until(lambda: "attempt 0" in doomed.output)
        first.wait_until(lambda: "Restart 1 of 1" in first.output)
        with machine(tmp_path, port, 1, *arguments) as replacement:
            replacement.wait_until(lambda: "attempt 1" in replacement.output)
            replacement.process.send_signal(signal.SIGTERM)
            for job in (first, replacement):
                assert job.finish().endswith("attempt 1\nstopped by SIGTERM\n")


def test_a_port_that_another_program_has_is_named(tmp_path):
    script = write(tmp_path / "train.py", "")
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        with machine(tmp_path, port, 0, "-n1", script) as job:
            notice, error = job.finish(1).splitlines()
    assert f"Port {port} is in use" in notice
    assert f"Cannot listen on port {port}" in error and "--port" in error


def test_two_machines_both_claim_rank_0(tmp_path):
    with machines(tmp_path, "-n1", "--no-preload", TRAINING, ranks=(0, 0)) as jobs:
        for job in jobs:
            (line,) = job.finish(1).splitlines()
            assert line.startswith("paceline: Two machines both claim rank 0")


def test_launchers_that_disagree(tmp_path):
    port, arguments = free_port(), ("-n1", "--no-preload", TRAINING)
    with (
        machine(tmp_path, port, 0, *arguments) as first,
        machine(tmp_path, port, 1, "--restarts=3", *arguments) as second,
    ):
        for job in (first, second):
            assert "The launchers disagree" in job.finish(1)
