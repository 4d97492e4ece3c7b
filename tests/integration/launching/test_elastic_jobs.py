"""Elastic jobs of real launchers, whose machines are killed, frozen, cut off and brought back."""

import contextlib
import os
import signal
import sys

import pytest

from paceline.launching.elastic.etcd import EtcdPlace
from tests.launching.commands import (
    LAUNCH,
    descendants,
    finished,
    free_port,
    is_running,
    listening_addresses,
    started,
    write,
)
from tests.launching.places import each_rule

# It runs until the file "enough" appears, and then compares itself with a plain loop.
TRAINING = """
    import os, time, torch, paceline
    from torch.utils.data import DataLoader

    def problem():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1).double()
        return model, torch.optim.Adam(model.parameters()), torch.randn(24, 4).double()

    def loss(model, batch):
        return (model(batch) - 1).square().mean()

    world = paceline.init(device="cpu")
    model, optimizer, data = problem()
    engine = paceline.Engine(world, model, optimizer)
    steps = paceline.Steps(world, DataLoader(data, 2), batches_per_step=6, max_steps=10**6)
    state = {"engine": engine, "steps": steps}
    paceline.Checkpoints(world, "run", state, save_on_failure=True).load()
    stop = paceline.Stop(world, signals=())
    for step in steps:
        if os.path.exists("enough"):
            stop.request()
        if stop.agreed():
            break
        engine.backward(lambda batch: loss(model, batch), step)
        engine.step()
        print(f"step {step.index} rank {world.rank} of {world.size}\\n", end="", flush=True)
        time.sleep(0.1)
    plain, optimizer, _ = problem()
    for index in range(step.index):
        optimizer.zero_grad()
        loss(plain, data.chunk(2)[index % 2]).backward()
        optimizer.step()
    torch.testing.assert_close(model.weight, plain.weight, rtol=0, atol=1e-10)
    print("as the plain loop")
"""


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *command, **variables: stack.enter_context(
            started(*command, folder=tmp_path, **variables)
        )


def steps_of(job):
    """Each is the step, the rank and the number of processes."""
    rows = (line.split() for line in job.output.split("\n")[:-1] if line.startswith("step "))
    return [tuple(map(int, row[1::2])) for row in rows]


def train_on(*jobs, size=None):
    """Wait for four more steps on just these machines, and return the machines by rank."""
    size = size or len(jobs)
    for job, seen in [(job, len(steps_of(job))) for job in jobs]:
        job.wait_until(lambda: [one[2] for one in steps_of(job)[seen:][-4:]] == [size] * 4)  # noqa: B023
    return sorted(jobs, key=lambda job: steps_of(job)[-1][1])


def signal_machine(job, number):
    os.killpg(descendants(job.process.pid)[0], number)
    job.process.send_signal(number)


def finish_training(folder, *jobs):
    (folder / "enough").touch()
    for job in jobs:
        assert job.finish().endswith("as the plain loop\n")


def assert_few_steps_twice(*jobs, most):
    for job in jobs:
        done = [step for step, _, _ in steps_of(job)]
        assert len(done) - len(set(done)) <= most, job.output


def test_rank_0_freezes_returns_and_the_next_one_is_killed(start, tmp_path):
    script = write(tmp_path / "train.py", TRAINING)
    command = (*LAUNCH, "-n1", "--machines=2:3", "--rendezvous=meet", "--silence=6", script)
    first, second, third = train_on(*(start(*command) for _ in range(3)))
    pids = [pid for job in (first, second, third) for pid in descendants(job.process.pid)]
    assert listening_addresses(pids) == {"0100007F"}
    signal_machine(first, signal.SIGSTOP)
    assert train_on(second, third) == [second, third]
    assert "has been silent for 6 s. The job goes on without it." in third.output
    signal_machine(first, signal.SIGCONT)
    assert train_on(first, second, third) == [second, third, first]
    assert "The job went on without this machine" in first.output
    signal_machine(second, signal.SIGKILL)
    train_on(first, third)
    assert "has ended. The job goes on without it." in third.output
    finish_training(tmp_path, first, third)
    assert_few_steps_twice(third, most=2)


def test_a_cut_link(hosts, start, tmp_path):
    """Both sides still reach the folder, and either would be enough for the job."""
    script = write(tmp_path / "train.py", TRAINING)
    command = (*LAUNCH, "-n1", "--machines=1:2", "--rendezvous=meet", "--silence=6", script)
    older, younger = train_on(*(start(*host, *command) for host in hosts))
    finished(*hosts[0], "ip", "link", "set", "eth0", "down", folder=tmp_path)
    train_on(older)
    assert "is cut off from the others" in older.output
    younger.wait_until(lambda: "cannot reach 1 of the job's 2" in younger.output)
    assert {size for _, _, size in steps_of(younger)} == {2}
    finished(*hosts[0], "ip", "link", "set", "eth0", "up", folder=tmp_path)
    train_on(older, younger)
    finish_training(tmp_path, older, younger)
    assert_few_steps_twice(older, most=1)


@each_rule
def test_etcd_is_a_place(etcd, rule):
    rule(EtcdPlace("127.0.0.1", etcd.port, "job"))


def test_a_job_in_etcd_with_a_secret(etcd, start, tmp_path):
    place = f"--rendezvous=etcd://127.0.0.1:{etcd.port}/job"
    script = write(tmp_path / "train.py", TRAINING)
    command = (*LAUNCH, "-n1", "--machines=1:2", place, "--silence=6", script)
    first, second = train_on(*(start(*command, PACELINE_SECRET="s" * 16) for _ in range(2)))
    assert "turned away" in start(*command).finish(1)
    signal_machine(first, signal.SIGKILL)
    train_on(second)
    assert_few_steps_twice(second, most=1)
    ranks = descendants(second.process.pid)[2:]
    etcd.process.send_signal(signal.SIGSTOP)
    second.wait_until(lambda: "could not reach the rendezvous for 6 s" in second.output)
    second.wait_until(lambda: not any(map(is_running, ranks)))
    etcd.process.send_signal(signal.SIGCONT)
    train_on(second)
    finish_training(tmp_path, second)


def test_a_script_with_a_stop_grows_shrinks_and_fails(start, tmp_path):
    """Its status of 0 after a signal does not end the job, and only its own failures count."""
    source = """
        import os, time, paceline
        world = paceline.init(device="cpu")
        stop = paceline.Stop(world)
        while not stop.agreed():
            print(f"step 0 rank {world.rank} of {world.size}\\n", end="", flush=True)
            time.sleep(0.1)
            if os.path.exists("bug") and world.is_main:
                raise KeyError(os.environ["TORCHELASTIC_RESTART_COUNT"])
        time.sleep(4 * world.is_main)
        print(f"saved {world.rank} of {world.size}\\n", end="")
    """
    command = (*LAUNCH, "--machines=1:2", "--rendezvous=meet", "--restarts=1")
    script = write(tmp_path / "train.py", source)
    (first,) = train_on(start(*command, "-n1", script))
    second = start(*command, "-n2", script)
    train_on(first, second, size=3)
    assert "saved 0 of 1\npaceline: Taking in another machine." in first.output
    second.process.terminate()
    assert "saved 2 of 3" in second.finish()
    train_on(first)
    assert "saved 0 of 3" in first.output
    (tmp_path / "bug").touch()
    output = first.finish(1)
    assert "KeyError: '0'\npaceline: Restart 1 of 1.\n" in output
    assert output.endswith("KeyError: '1'\n")


def test_a_restart_on_one_machine_goes_on_from_the_last_step(start, tmp_path):
    job = start(*LAUNCH, "-n2", "--restarts=1", write(tmp_path / "train.py", TRAINING))
    job.wait_until(lambda: len(steps_of(job)) > 8)
    os.kill(descendants(job.process.pid)[2], signal.SIGKILL)  # Rank 0, which holds the lock.
    job.wait_until(lambda: "Restart 1 of 1" in job.output)
    train_on(job, size=2)
    (tmp_path / "enough").touch()
    assert job.finish().count("as the plain loop") == 2
    assert "Process 1 saved step" in job.output
    done = [step for step, rank, _ in steps_of(job) if rank == 1]
    assert done == list(range(len(done)))


def test_a_fixed_job_wakes_and_awaits_a_rank_that_saves_on_failure(start, tmp_path):
    source = """
        import time, paceline
        from paceline.group import comm_of, membership
        world = paceline.init(device="cpu")
        mine = membership.current()
        mine.expect_rescue()
        try:
            while True:
                world.barrier()
                print(f"step 0 rank {world.rank} of 2\\n", end="", flush=True)
                time.sleep(0.1)
        except paceline.OutOfStepError:
            time.sleep(4)  # Other ranks would be killed by now.
            count = mine.survivors_store().add("saved", 1)
            print("lost", *comm_of(world).context.lost, mine.loss, mine.may_write(), count)
    """
    command = (*LAUNCH, "-n1", "--machines=2", "--address=127.0.0.1", f"--port={free_port()}")
    script = write(tmp_path / "train.py", source)
    jobs = (start(*command, f"--machine-rank={rank}", "--silence=6", script) for rank in range(2))
    first, second = train_on(*jobs)
    signal_machine(second, signal.SIGSTOP)
    assert "lost 1 True True 1\n" in first.finish(1)


def test_elastic_torchrun(start, tmp_path):
    """Its rendezvous is in the first machine's agent, so only the second can be lost."""
    settings = "last_call_timeout=1,keep_alive_interval=2,keep_alive_max_attempt=4"
    command = (
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job"),
        *("--local-addr=127.0.0.1", f"--rdzv-conf={settings}"),
        write(tmp_path / "train.py", TRAINING),
    )
    # Without it, torchrun's old and new machines wait for each other when the job grows.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    first = start(*command, **variables)
    try:
        train_on(first)
        second = start(*command, **variables)
        try:
            train_on(first, second)
        finally:
            kill_tree(second)
        train_on(first)
        finish_training(tmp_path, first)
    finally:
        kill_tree(first)
    assert_few_steps_twice(first, most=2)


def kill_tree(job):
    """torchrun's processes outlive it."""
    for pid in [job.process.pid, *descendants(job.process.pid)] * (job.process.poll() is None):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
