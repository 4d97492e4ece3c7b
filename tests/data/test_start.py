"""A pass that begins at a later batch, and what `reading="main"` sends."""

import os

import pytest
from torch.utils.data import DataLoader

import paceline
from paceline import Shards
from paceline.data.sharder import BatchSharder
from paceline.data.source import Epoch
from tests.data.loaders import Counted, Noisy, NoisyStream, plain
from tests.harness import distributed

LOADERS = {
    "indexed": (lambda: DataLoader(Noisy(), 2, shuffle=True), "all"),
    "stream": (lambda: DataLoader(NoisyStream(), 2), "all"),
    "main": (lambda: DataLoader(Noisy(), 2), "main"),
    "shards": (lambda: Shards(lambda i: DataLoader([Noisy, NoisyStream][i](), 3 + i), 2), "all"),
}


def one_pass(group, loader, start, reading="all", lockstep=False, expects=False):
    sharder, epoch = BatchSharder("a test", group, loader, reading), Epoch(7, None)
    if expects:
        sharder.expect_pass(epoch, start=start)
    rounds = sharder.one_per_rank(epoch, lockstep=lockstep, start=start)
    return [plain(batch) for found in rounds for batch in found.batches]


@pytest.mark.parametrize("kind", LOADERS)
@distributed(1, 3)
def test_batches_keep_their_draws_and_start_at_rank_0(world, kind):
    loader, reading = LOADERS[kind]
    whole = one_pass(world.alone, loader(), 0)
    for start, lockstep, expects in [
        (1, False, False),
        (1, True, False),
        (4, True, True),
        (len(whole), False, True),
        (10**12, False, False),
    ]:
        got = one_pass(world, loader(), start, reading, lockstep, expects)
        assert got == world.split(whole[start:])


@distributed(2)
def test_earlier_batches_are_not_loaded(world):
    dataset = Counted(9)
    assert one_pass(world, DataLoader(dataset, None), 5) == dataset.loaded
    assert dataset.loaded == world.split([5, 6, 7, 8])
    assert one_pass(world, DataLoader(range(9), None, num_workers=1), 5) == dataset.loaded
    dataset = Counted(3000)
    got = one_pass(world, Shards(lambda _: DataLoader(dataset, None), 2), 5996)
    assert got == dataset.loaded == [2998, 2999]


@distributed(1, 2)
def test_bad_starts(world):
    with pytest.raises(ValueError, match="start=-1: give a whole number, 0 or more"):
        one_pass(world, [1, 2], -1)
    for options in {"lockstep": True}, {"expects": True}:
        with pytest.raises(ValueError, match="start=1, but each process reads its own"):
            one_pass(world, [1, 2], 1, "own", **options)


def arrive(folder, number):
    (folder / f"{os.getpid()}-{number}").touch()
    return number


class Announced:
    """It leaves a file wherever it is unpickled."""

    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return arrive, self.arguments


@distributed(3)
def test_main_sends_each_rank_only_its_own_batches(world, tmp_path):
    loader = [Announced(tmp_path, number) for number in range(8)] if world.is_main else None
    steps = paceline.Steps(world, loader, batches_per_step=6, reading="main")
    mine = [batch for step in steps for batch in step.batches]
    arrived = sorted(int(path.name[-1]) for path in tmp_path.glob(f"{os.getpid()}-*"))
    assert mine == world.split(loader if world.is_main else list(range(8)))
    assert arrived == ([] if world.is_main else mine)
