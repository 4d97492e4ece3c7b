"""Loaders with a memory, or that differ between processes: no sample is lost without a word."""

import dataclasses
import gc
import itertools
import multiprocessing
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, random_split

import paceline
from paceline import Steps
from paceline.data.checks import fingerprint_batch
from tests.data.loaders import Resumable, Rows, global_batches, whole_steps
from tests.harness import distributed


class InPlace:
    def __init__(self):
        self.indices = list(range(12))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(12).tolist())


class Restarting:
    """Its own iterator, as prefetchers often are."""

    def __iter__(self):
        self.rows = iter(range(12))
        return self

    def __next__(self):
        return next(self.rows)


def one_loop_a_step(world, steps):
    found = []
    while step := whole_steps(world, itertools.islice(steps, 1)):
        found += step
    return found


@pytest.mark.parametrize("reading", ["all", "main", "own"])
@distributed(2)
def test_a_loop_over_a_generator_goes_on_where_it_was_left(world, reading):
    rows = range(12)[world.rank :: 2] if reading == "own" else range(12)
    steps = Steps(world, (row for row in rows), batches_per_step=4, reading=reading)
    assert one_loop_a_step(world, steps) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@distributed(2)
def test_a_generator_cannot_go_back(world):
    steps = Steps(world, iter(range(12)), batches_per_step=2)
    saved = [steps.state_dict() for _ in itertools.islice(steps, 2)]
    steps.load_state_dict(saved[0])
    with pytest.raises(ValueError, match="cannot go back to batch 2"):
        list(steps)


@distributed(2)
def test_a_loader_that_is_its_own_iterator_may_start_again(world):
    assert global_batches(world, Restarting(), 12, epochs=2) == [list(range(12))] * 2


@pytest.mark.parametrize("kind", [InPlace, OwnGenerator])
@distributed(2)
def test_a_sampler_with_a_memory_resumes_and_goes_on(world, kind):
    def steps():
        loader = DataLoader(range(12), batch_sampler=BatchSampler(kind(), 2, False))
        return Steps(world, loader, batches_per_step=2, epochs=4, seed=0)

    want, broken, resumed = whole_steps(world, steps()), steps(), steps()
    list(itertools.islice(broken, 7))
    resumed.load_state_dict(broken.state_dict())
    with warnings.catch_warnings(action="error"):
        assert whole_steps(world, resumed) == want[7:]
        assert one_loop_a_step(world, steps()) == want


@pytest.mark.parametrize("reading", ["all", "main", "own"])
@distributed(2)
def test_a_stream_that_resumes_in_another_order_is_warned_of(world, reading, tmp_path):
    def start():
        steps = Steps(world, InPlace(), batches_per_step=4, epochs=2, seed=0, reading=reading)
        return steps, paceline.Checkpoints(world, tmp_path, {"steps": steps})

    steps, checkpoints = start()
    checkpoints.save(next(step.index for step in steps if step.epoch == 1))
    checkpoints.wait()
    steps, checkpoints = start()
    checkpoints.load()
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(steps)
    assert len(caught) == (world.is_main or reading == "own")
    assert all("resumed epoch starts with other batches" in str(one.message) for one in caught)


@pytest.mark.parametrize("kind", [list, Rows])
@distributed(2)
def test_batches_that_the_user_split_are_warned_of(world, kind):
    mine = world.split([{"x": torch.tensor([row])} for row in range(8)])
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(paceline.shard(world, kind(mine)))
        assert len(world.gather(paceline.shard(world, kind(mine), reading="own"))) == 8
    assert len(caught) == world.is_main
    assert all("reading='own'" in str(one.message) for one in caught)


@distributed(2)
def test_a_random_split_that_differs_between_processes_is_refused(world):
    part, _ = random_split(range(40), [30, 10], torch.Generator().manual_seed(world.rank))
    with pytest.raises(ValueError, match="Subset gives other batches on process 1"):
        list(paceline.shard(world, DataLoader(part, 2)))


def test_a_fingerprint_reads_any_batch_and_only_its_contents():
    def batch(value):
        odd = [torch.eye(2).to_sparse(), torch.empty(0), torch.empty(2, device="meta"), None]
        odd += [np.array([object()]), object(), "\ud800", np.datetime64("2020"), torch.tensor(True)]
        return {"odd": odd, 1: torch.full((2, 3), value, dtype=torch.bfloat16).T.requires_grad_()}

    assert (
        fingerprint_batch(batch(1))
        == fingerprint_batch(dict(reversed(batch(1).items())))
        != fingerprint_batch(batch(2))
    )


@distributed(2)
def test_a_list_may_grow_between_epochs(world):
    batches, seen = [0, 1], []
    for step in Steps(world, batches, batches_per_step=4, epochs=3):
        seen.append(world.gather(step.batches))
        batches.append(len(batches))
    assert seen == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]


@dataclasses.dataclass
class Offset:
    next: int


class SavesADataclass(Resumable):
    def state_dict(self):
        return {"offset": Offset(self.next)}

    def load_state_dict(self, state):
        self.next = state["offset"].next


@distributed(1)
def test_a_loaders_state_comes_back_as_it_gave_it(world):
    broken, resumed = (Steps(world, SavesADataclass("abc"), batches_per_step=1) for _ in "12")
    next(iter(broken))
    resumed.load_state_dict(broken.state_dict())
    assert whole_steps(world, resumed) == [["b"], ["c"]]


class Experiment:
    def __init__(self, dataset):
        options = {"collate_fn": self.keep, "worker_init_fn": self.keep}
        self.loader = DataLoader(dataset, num_workers=1, persistent_workers=True, **options)

    def keep(self, rows):
        return rows


@pytest.mark.parametrize("dataset", [range(500), Rows(range(500))], ids=["indexed", "stream"])
@distributed(1)
def test_persistent_workers_end_with_their_loader(world, dataset):
    before = set(multiprocessing.active_children())
    experiment = Experiment(dataset)
    for _ in range(2):
        assert next(paceline.shard(world, experiment.loader)) == [0]
    (worker,) = set(multiprocessing.active_children()) - before
    del experiment
    gc.collect()
    assert not worker.is_alive()
