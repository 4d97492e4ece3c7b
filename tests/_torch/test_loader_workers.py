"""Loaders' workers leave a scheduler's signals to their rank, and still end with it."""

import gc
import multiprocessing
import os
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline
from tests.harness import Died, attempt, distributed
from tests.launching.commands import is_running, wait_until

COUNT = 12


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(COUNT))


class Wrapped:
    """A stream that hides its loader."""

    def __iter__(self):
        yield from DataLoader(Numbers(), num_workers=1)


def signal_workers(*numbers):
    """From another process, since torch's workers treat their parent's SIGTERM apart."""
    pids = " ".join(str(worker.pid) for worker in multiprocessing.active_children())
    assert pids
    subprocess.run("; ".join(f"kill -{int(n)} {pids}" for n in numbers), shell=True, check=True)


def stepped(world, loader):
    return (step.batches[0] for step in paceline.Steps(world, loader, batches_per_step=1))


def predicted(world, loader):
    model = torch.nn.Linear(1, 1)
    return paceline.Engine(world, model).predict(lambda batch: batch, loader)


def prepared(world, loader):
    from paceline.compat import prepare_data_loader

    return prepare_data_loader(loader)


def plain(world, loader):
    return loader


@pytest.mark.parametrize(
    ("reading", "make"),
    [
        (stepped, lambda: DataLoader(range(COUNT), num_workers=2)),
        (stepped, lambda: DataLoader(Numbers(), num_workers=1, persistent_workers=True)),
        (stepped, lambda: StatefulDataLoader(Numbers(), num_workers=1)),
        (stepped, Wrapped),
        (paceline.shard, lambda: DataLoader(range(COUNT), num_workers=1, persistent_workers=True)),
        (predicted, lambda: DataLoader(range(COUNT), num_workers=1)),
        (prepared, lambda: DataLoader(range(COUNT), num_workers=1)),
        (plain, lambda: DataLoader(range(COUNT), num_workers=1)),
    ],
)
@distributed(1)
def test_workers_that_started_before_the_stop_go_on(world, reading, make):
    batches = iter(reading(world, make()))
    first = next(batches)
    with paceline.Stop(world):
        signal_workers(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
        assert [int(batch) for batch in (first, *batches)] == list(range(COUNT))


@distributed(1)
def test_a_dataset_can_still_end_its_own_programs_and_the_users_function_runs(world):
    def start(worker):
        get_worker_info().dataset[0] = subprocess.Popen(["sleep", "100"])

    def end(programs):
        programs[0].terminate()
        return programs[0].wait(10)

    loader = DataLoader([None], num_workers=1, worker_init_fn=start, collate_fn=end)
    assert list(loader) == [-signal.SIGTERM]


def stuck_worker():
    """Unlike an idle one, it does not look whether its parent is still there."""
    earlier = set(multiprocessing.active_children())
    batches = iter(DataLoader([0, 100], None, num_workers=1, collate_fn=time.sleep))
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - earlier
    return batches, worker


@distributed(1)
def test_the_rank_can_end_a_stuck_worker(world):
    _batches, worker = stuck_worker()
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0  # torch raises an error for any other status.


def test_workers_end_with_a_rank_that_is_killed(tmp_path):
    def die(world):
        stuck = [stuck_worker(), stuck_worker()]
        (tmp_path / "pids").write_text(" ".join(str(worker.pid) for _, worker in stuck))
        os.kill(os.getpid(), signal.SIGKILL)

    (outcome,) = attempt(1, die, fresh=True, timeout=30)
    assert isinstance(outcome, Died)
    wait_until(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())), 5)


@pytest.mark.parametrize("collects", [True, False])
@distributed(1, fresh=True)
def test_a_worker_leaves_its_ranks_garbage_alone(world, collects):
    """A gloo group's destructor waits for threads that a forked worker does not have."""

    def collecting(batch):
        gc.collect()
        return gc.isenabled()

    cycle = [dist.ProcessGroupGloo(dist.HashStore(), 0, 1)]
    cycle.append(cycle)
    gc.collect()  # Now it is old, and only the next full collection finds it.
    del cycle
    (gc.enable if collects else gc.disable)()
    loader = DataLoader([0], num_workers=1, collate_fn=collecting, timeout=20)
    assert list(loader) == [collects]
    assert gc.isenabled() == collects
