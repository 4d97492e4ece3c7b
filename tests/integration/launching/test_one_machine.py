"""`paceline launch` through failures, signals and scripts with needs of their own."""

import os
import signal
import sys
from pathlib import Path

import pytest

from paceline.launching.job import Job
from paceline.launching.launcher import results_of, run_job
from paceline.launching.pickling import Pickled
from tests.launching.commands import (
    LAUNCH,
    descendants,
    finished,
    is_running,
    started,
    state,
    wait_until,
    write,
)

TRAINING = Path(__file__).with_name("training.py")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc, or preloading")


def test_two_jobs_at_once_need_no_port(tmp_path):
    """Each waits for the other, so they do overlap."""
    source = """
        import os, sys, time, paceline
        world = paceline.init(device="cpu")
        open(sys.argv[1], "w").close()
        while not os.path.exists(sys.argv[2]):
            time.sleep(0.01)
        assert world.gather([sys.argv[1]]) == [sys.argv[1]] * 2
    """
    launch = (*LAUNCH, "-n", 2, write(tmp_path / "train.py", source))
    with started(*launch, "a", "b", folder=tmp_path) as first:
        assert finished(*launch, "b", "a", folder=tmp_path) == first.finish() == ""


@on_linux
def test_a_death_by_signal_is_named_and_all_end_within_5_s(tmp_path):
    source = """
        import os, signal, time, paceline
        world = paceline.init(device="cpu")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        world.barrier()
        print("ready", world.rank, os.getpid())
        time.sleep(200) if world.rank else world.barrier()
    """
    with started(*LAUNCH, "-n", 3, write(tmp_path / "train.py", source), folder=tmp_path) as job:
        job.wait_until(lambda: job.output.count("ready") == 3)
        pids = [int(line.split()[2]) for line in sorted(job.output.splitlines())]
        os.kill(pids[1], signal.SIGABRT)
        wait_until(lambda: not any(map(is_running, pids)), 5)
        lines = job.finish(128 + signal.SIGABRT).splitlines()
    assert lines[3:] == ["paceline: Process 1 of 3 was killed by SIGABRT."]


def test_restarts_serve_plain_torch_and_run_out(tmp_path):
    source = """
        import os, sys, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if dist.get_rank() == attempt % 2:
            sys.exit(["disk is full", 7, 9][attempt])
        dist.barrier()
    """
    script = write(tmp_path / "train.py", source)
    output = finished(*LAUNCH, "-n", 2, "--restarts", 2, script, folder=tmp_path, status=9)
    assert output.splitlines() == [
        "paceline: Process 0 of 2 exited:",
        "disk is full",
        "paceline: Restart 1 of 2.",
        "paceline: Process 1 of 2 exited with status 7.",
        "paceline: Restart 2 of 2.",
        "paceline: Process 0 of 2 exited with status 9.",
    ]


def test_an_out_of_step_error_is_printed_once(tmp_path):
    source = """
        import paceline
        world = paceline.init(device="cpu")
        if world.is_main:
            world.gather([1])
    """
    script = write(tmp_path / "train.py", source)
    output = finished(*LAUNCH, "-n", 3, script, folder=tmp_path, status=1)
    assert output.count("OutOfStepError") == 1
    assert f"process 0: in gather at {script}:5" in output


STOPPING = """
    import itertools, sys, time, torch, paceline
    world = paceline.init(device="cpu")
    stop = paceline.Stop(world)
    for step, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=1)):
        if step == 1:
            print("ready")
        if stop.agreed():
            break
    assert len(set(world.gather([step]))) == 1
    time.sleep(float(sys.argv[1]) if world.is_main else 0)
    print("saved after", stop.reason)
    sys.exit(int(sys.argv[2]))
"""


@pytest.mark.parametrize(("name", "seconds", "status"), [("SIGTERM", 0, 0), ("SIGUSR1", 4.5, 99)])
def test_a_signal_lets_the_loop_save_and_nothing_restarts(tmp_path, name, seconds, status):
    script = write(tmp_path / "train.py", STOPPING)
    with started(*LAUNCH, "-n2", "--restarts=1", script, seconds, status, folder=tmp_path) as job:
        job.wait_until(lambda: job.output.count("ready") == 2)
        job.process.send_signal(signal.Signals[name])
        output = job.finish(status)
    assert output.count(f"saved after {name}") == output.count("ready") == 2


@on_linux
def test_suspending_and_the_end_of_the_grace(tmp_path):
    script = write(tmp_path / "train.py", STOPPING)
    with started(*LAUNCH, "-n2", "--grace=0.5", script, 200, 0, folder=tmp_path) as job:
        job.wait_until(lambda: job.output.count("ready") == 2)
        family = [job.process.pid, *descendants(job.process.pid)]
        job.process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(state(pid) == "T" for pid in family), 5)
        job.process.send_signal(signal.SIGCONT)
        wait_until(lambda: all(state(pid) != "T" for pid in family), 5)
        job.process.terminate()
        assert "did not finish in time" in job.finish(128 + signal.SIGTERM)
        assert not any(map(is_running, family))


@on_linux
def test_a_launcher_killed_while_torch_is_imported_leaves_nothing(tmp_path):
    with started(*LAUNCH, "-n", 2, TRAINING, folder=tmp_path) as job:
        (forkserver,) = job.wait_until(lambda: descendants(job.process.pid))
        job.wait_until(lambda: "libtorch" in Path(f"/proc/{forkserver}/maps").read_text())
        job.process.kill()
        wait_until(lambda: not is_running(forkserver), 5)
        assert job.output == ""


def test_a_module_with_spawned_loader_workers_and_the_default_count(tmp_path):
    source = """
        import sys, torch, paceline
        from . import scale

        class Squares(torch.utils.data.Dataset):
            __len__ = lambda self: 3
            __getitem__ = lambda self, index: scale * index**2

        if __name__ == "__main__":
            assert paceline.init().size == max(1, torch.accelerator.device_count())
            assert torch.ones(1 << 22).sum() == 1 << 22  # OpenMP's threads start after a fork.
            assert sys.argv == [__file__, "-m", "x"]
            loader = torch.utils.data.DataLoader(
                Squares(), 3, num_workers=1, multiprocessing_context="spawn"
            )
            print(next(iter(loader)).tolist())
    """
    write(tmp_path / "project" / "__init__.py", "scale = 10")
    write(tmp_path / "project" / "train.py", source)
    output = finished(*LAUNCH, "-m", "project.train", "-m", "x", folder=tmp_path)
    assert set(output.splitlines()) == {"[0, 10, 40]"}


@on_linux
def test_variables_set_before_torch_is_imported(tmp_path):
    setting = "import os; os.environ['TORCHDYNAMO_VERBOSE'] = '1'\n"
    showing = "import torch._dynamo; print('verbose:', torch._dynamo.config.verbose)\n"
    direct = write(tmp_path / "direct.py", setting + showing)
    write(tmp_path / "settings.py", setting)
    hidden = write(tmp_path / "hidden.py", "import settings\n" + showing)
    assert finished(*LAUNCH, "-n1", direct, folder=tmp_path) == "verbose: True\n"
    warning, shown = finished(*LAUNCH, "-n1", hidden, folder=tmp_path).splitlines()
    assert "TORCHDYNAMO_VERBOSE" in warning and "--no-preload" in warning
    assert shown == "verbose: False"
    assert finished(*LAUNCH, "-n1", "--no-preload", hidden, folder=tmp_path) == "verbose: True\n"


@on_linux
def test_an_import_that_starts_a_thread_is_not_forked(tmp_path):
    plug_in = """
        import sys, threading, time
        def on_import(event, details):
            if event == "import" and details[0] == "torch.torch_version":
                threading.Thread(target=time.sleep, args=[200], name="plug-in", daemon=True).start()
        sys.addaudithook(on_import)
    """
    write(tmp_path / "site" / "sitecustomize.py", plug_in)
    source = "import threading, torch; print([thread.name for thread in threading.enumerate()])"
    script = write(tmp_path / "train.py", source)
    output = finished(*LAUNCH, "-n1", script, folder=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert output == "['MainThread', 'plug-in']\n"


def test_the_setup_hook_runs_in_each_process_before_the_script(tmp_path, capfd):
    def setup():
        os.environ["GREETING"] = f"hello {os.environ['RANK']}\n"

    script = write(tmp_path / "train.py", "import os; print(os.environ['GREETING'], end='')")
    assert run_job(Job(script=str(script), processes=2, setup=setup, preload=False)) == 0
    assert sorted(capfd.readouterr().out.splitlines()) == ["hello 0", "hello 1"]
    assert "GREETING" not in os.environ


def test_failures_that_cannot_travel_as_exceptions():
    class Fussy(Exception):
        def __init__(self, what, where):
            super().__init__(f"{what} in {where}")

    def raise_fussy():
        raise Fussy("nan", "layer 3")

    for function, words in [
        (raise_fussy, "Fussy: nan in layer 3"),
        (sys.exit, "without returning"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            results_of(Job(function=Pickled(function), processes=1, preload=False))


def test_doctor_checks_two_processes_and_names_bad_variables(tmp_path):
    output = finished(
        sys.executable, "-m", "paceline", "doctor", folder=tmp_path, status=1, RANK="0"
    )
    findings = {line[:14].strip(): line[15:] for line in output.splitlines()}
    assert findings["torch"].startswith("2.")
    assert "RANK=0, but no WORLD_SIZE" in findings["cluster"]
    assert findings["2 processes"].startswith("ok")
