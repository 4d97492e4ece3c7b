"""`paceline launch`, as a user runs it."""

import json
import signal
import sys

import pytest

from paceline.cli import main
from paceline.launching.cores import usable_cores
from tests.launching.commands import (
    LAUNCH,
    descendants,
    finished,
    is_running,
    listening_addresses,
    started,
    wait_until,
    write,
)

LIKE_PYTHON = """
    import atexit, json, os, pickle, signal, sys, threading, time

    class Sample:
        pass

    def report():
        facts["pickles"] = type(pickle.loads(pickle.dumps(Sample()))) is Sample
        with open(f"{os.environ.get('RANK', 'python')}.json", "w") as file:
            json.dump(facts, file)

    def linger():
        time.sleep(0.2)
        facts["thread finished"] = True

    facts = {
        "names": sorted(globals()),
        "main": [__name__, __file__, repr(__spec__), sys.modules["__main__"].Sample is Sample],
        "argv": sys.argv,
        "path": sys.path,
        "signals": [repr(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    }
    atexit.register(report)
    threading.Thread(target=linger).start()
    if "RANK" in os.environ:
        was_preloaded = {"torch._dynamo", "paceline.engine.engine"} <= sys.modules.keys()
        import numpy, torch, paceline

        world = paceline.init(device="cpu")
        for draw in (torch.rand(1).item(), numpy.random.rand()):
            assert len(set(world.gather([draw]))) == 2
        print(world.rank, torch.get_num_threads(), was_preloaded)
"""


def test_a_script_runs_as_under_python(tmp_path):
    write(tmp_path / "code" / "my train.py", LIKE_PYTHON)
    script = ("code/my train.py", "-n", "--help", "", "--", "ü")
    finished(sys.executable, *script, folder=tmp_path)
    output = finished(*LAUNCH, "-n", 2, *script, folder=tmp_path, OMP_NUM_THREADS=None)
    expected, *found = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("python", 0, 1))
    assert expected["pickles"] and expected["thread finished"]
    assert found == [expected] * 2
    shares = f"{max(1, usable_cores() // 2)} {sys.platform == 'linux'}"
    assert sorted(output.splitlines()) == [f"0 {shares}", f"1 {shares}"]


def test_the_first_cause_comes_last_and_once(tmp_path):
    """Process 1's clean-up makes the others fail before it does."""
    source = """
        import atexit, time, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            atexit.register(print, "exit handlers ran")
            try:
                raise ValueError("the real " + "cause")
            finally:
                dist.destroy_process_group()
                time.sleep(0.3)
        dist.all_reduce(torch.ones(1))
    """
    script = write(tmp_path / "train.py", source)
    output = finished(*LAUNCH, "-n", 3, script, folder=tmp_path, status=1)
    assert output.splitlines() == [
        "exit handlers ran",
        "paceline: Process 1 of 3 failed:",
        "Traceback (most recent call last):",
        f'  File "{script}", line 9, in <module>',
        '    raise ValueError("the real " + "cause")',
        "ValueError: the real cause",
    ]


WITH_DESCENDANTS = """
    import os, subprocess, sys, time, torch, paceline

    world = paceline.init(device="cpu")
    stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(200)"
    helper = subprocess.Popen([sys.executable, "-uc", stubborn], stdout=-1, start_new_session=True)
    helper.stdout.readline()
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    world.barrier()
    print("ready", os.getpid())
    time.sleep(200)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_the_launcher_or_listens_beyond_loopback(tmp_path, name):
    script, number = write(tmp_path / "train.py", WITH_DESCENDANTS), signal.Signals[name]
    with started(*LAUNCH, "-n", 2, script, folder=tmp_path) as job:
        job.wait_until(lambda: job.output.count("ready") == 2)
        family = descendants(job.process.pid)
        assert len(family) == 2 + 2 * 3
        assert listening_addresses(family) == {"0100007F"}
        job.process.send_signal(number)
        wait_until(lambda: not any(map(is_running, family)), 5)
        output = job.finish(-number if name == "SIGKILL" else 128 + number)
    assert (f"paceline: Stopped by {name}." in output) == (name != "SIGKILL")


def test_help_imports_no_torch(tmp_path):
    for command in ([], ["launch"], ["doctor"]):
        arguments = ("-X", "importtime", "-m", "paceline", *command, "--help")
        output = finished(sys.executable, *arguments, folder=tmp_path)
        assert "usage: paceline" in output
        assert " torch\n" not in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("lunch", "invalid choice: 'lunch'"),
        ("launch -n 2", "Give either a script"),
        ("launch missing.py", "no script 'missing.py'"),
        ("launch -n 0 -m train", "processes=0"),
        ("launch --restarts -1 -m train", "restarts=-1"),
        ("launch --grace nan -m train", "grace=nan"),
        ("launch --port 70000 -m train", "port=70000"),
        ("launch --nproc 2 -m train", "--nproc"),
        ("launch --machine-rank 1 -m train", "needs the number of machines"),
        ("launch --machines 2 --address head -m train", "its own machine rank"),
        ("launch --machines 2 --machine-rank 1 -m train", "address of machine 0"),
        ("launch --machines 2 --machine-rank 2 --address head -m train", "from 0 to 1"),
        ("launch --machines 2:3 -m train", "Add --rendezvous"),
        ("launch --machines 3:2 --rendezvous meet -m train", "machines='3:2'"),
        ("launch --machines 0:2 --rendezvous meet -m train", "machines='0:2'"),
        ("launch --machines two -m train", "machines='two'"),
        ("launch --rendezvous meet -m train", "needs the number of machines"),
        ("launch --machines 2 --rendezvous meet --machine-rank 0 -m train", "Leave out"),
        ("launch --machines 2 --rendezvous etcd://host -m train", "etcd://HOST:PORT"),
        ("launch --machines 2 --rendezvous host:2379 -m train", "etcd://HOST:PORT"),
        ("launch --machines 2 --rendezvous s3://bucket/meet -m train", "give a folder"),
        ("launch --silence 0 -m train", "silence=0.0"),
        ("launch --wait nan -m train", "wait=nan"),
    ],
)
def test_bad_flags_are_explained(arguments, words, capsys):
    with pytest.raises(SystemExit) as caught:
        main(arguments.split())
    assert caught.value.code == 2
    assert words in capsys.readouterr().err
