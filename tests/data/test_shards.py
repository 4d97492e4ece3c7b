import itertools
import random
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline import Shards, Steps
from tests.bits import STRATEGIES, Trial, assert_as_alone
from tests.data.loaders import (
    Counted,
    Noisy,
    NoisyStream,
    Resumable,
    Rows,
    global_batches,
    plain,
    whole_steps,
)
from tests.data.test_order import InPlace
from tests.harness import distributed, run

LENGTHS = [(4, 4, 4, 4), (5, 0, 2, 9, 1), (0, 0, 0, 0, 3), (7,), (1, 6), (1,) * 7]


def rows(lengths, index):
    return [(index, number) for number in range(lengths[index])]


def interleaved(lengths):
    found = [row for index in range(len(lengths)) for row in rows(lengths, index)]
    return sorted(found, key=lambda row: row[::-1])


def cut(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def shards_of(lengths, kind=iter):
    return Shards(lambda index: kind(rows(lengths, index)), len(lengths))


@pytest.mark.parametrize("lengths", LENGTHS)
def test_by_itself_it_takes_one_batch_from_each_shard_in_turn(lengths):
    shards = shards_of(lengths)
    assert list(shards) == list(shards) == interleaved(lengths)


def test_by_itself_it_passes_its_epoch_on():
    shards = Shards(lambda _: NoisyStream(), 2)
    shards.set_epoch(3)
    assert {row[1].item() for row in shards} == {3}


@distributed(1, 2, 3)
def test_every_step_holds_the_same_batches_on_any_count(world):
    for lengths, per_step, kind in zip(
        LENGTHS * 3, [1] * 6 + [4] * 6 + [6] * 6, itertools.cycle([iter, list, Rows, Resumable])
    ):
        with warnings.catch_warnings(action="ignore"):
            steps = Steps(world, shards_of(lengths, kind), batches_per_step=per_step, epochs=2)
        want = cut(interleaved(lengths), per_step)
        assert [(step.epoch, step.ends_epoch, step.batches) for step in steps] == [
            (epoch, batches is want[-1], world.split(batches))
            for epoch in (0, 1)
            for batches in want
        ]


@distributed(1, 2, 3)
def test_a_process_opens_and_reads_only_its_own_shards(world):
    opened = {}

    def open_shard(index):
        assert index not in opened
        return opened.setdefault(index, Resumable(range(100)))

    assert len(list(Steps(world, Shards(open_shard, 6), batches_per_step=6, max_steps=5))) == 5
    assert {index: one.reads for index, one in opened.items()} == dict.fromkeys(
        world.split(range(6)), 5 + 1
    )


@distributed(1, 2, 3)
def test_shard_and_predict(world):
    engine = paceline.Engine(world, torch.nn.Linear(1, 1))
    for lengths in [*LENGTHS, (0, 0)]:
        shards, want = shards_of(lengths), interleaved(lengths)
        assert list(paceline.shard(world, shards)) == world.split(want)
        assert world.gather(engine.predict(lambda batch: batch, shards)) == want
        for other in list(range(4)), shards_of((2, 3)):
            passes = paceline.shard(world, shards), paceline.shard(world, other)
            assert world.gather(zip(*passes, strict=False)) == list(zip(want, other, strict=False))


@distributed(2)
def test_predict_under_fsdp(world):
    torch.manual_seed(0)
    model, shards = torch.nn.Linear(2, 1), shards_of((3, 0, 2), torch.Tensor)
    want = [model(batch).item() for batch in shards]
    engine = paceline.Engine(world, model, strategy=paceline.FSDP())
    got = world.gather(engine.predict(lambda batch: model(batch).item(), shards))
    assert got == pytest.approx(want)


def drawing(index):
    offset = random.random()
    return (torch.rand(2, dtype=torch.float64) + offset for _ in range(3 + index))


RANDOM_SHARDS = {
    "generator": drawing,
    "shuffled": lambda _: DataLoader(Noisy(), 2, shuffle=True),
    "workers": lambda index: DataLoader(NoisyStream(), 3, num_workers=2 - index),
}


@pytest.mark.parametrize("kind", RANDOM_SHARDS)
def test_draws_follow_the_shard_through_a_restart_on_another_count(kind, tmp_path):
    def part(world, steps_to_run):
        torch.manual_seed(world.rank)
        shards = Shards(RANDOM_SHARDS[kind], 3)
        steps = Steps(world, shards, batches_per_step=6, epochs=2, seed=1)
        if steps_to_run is None:
            return whole_steps(world, steps)
        checkpoints = paceline.Checkpoints(world, tmp_path, {"steps": steps})
        checkpoints.load()
        found = whole_steps(world, itertools.islice(steps, steps_to_run))
        checkpoints.save(steps.state_dict()["index"])
        checkpoints.wait()
        return found

    want = run(1, part, None)[0]
    batches = [repr(batch) for step in want for batch in step]
    assert len(set(batches)) == len(batches), "each shard and epoch has draws of its own"
    assert run(2, part, 1)[0] + run(3, part, 99)[0] == want


def test_shards_with_a_state_resume_on_any_count_without_reading_again(tmp_path):
    lengths = (9, 1, 0, 7, 12)

    def part(world, steps_to_run):
        opened = []

        def open_shard(index):
            opened.append(Resumable(rows(lengths, index)))
            return opened[-1]

        steps = Steps(world, Shards(open_shard, 5), batches_per_step=6, epochs=2)
        checkpoints = paceline.Checkpoints(world, tmp_path, {"steps": steps})
        checkpoints.load()
        found = whole_steps(world, itertools.islice(steps, steps_to_run))
        checkpoints.save(steps.state_dict()["index"])
        checkpoints.wait()
        assert world.reduce(sum(one.reads for one in opened)) <= sum(map(len, found)) + 3
        return found

    parts = [(2, 2), (3, 1), (1, 2), (3, 1), (2, 9)]
    got = [step for count, length in parts for step in run(count, part, length)[0]]
    assert got == cut(interleaved(lengths), 6) * 2


class Onward(Resumable):
    """Its next epoch follows from its state."""

    passes = 0

    def __iter__(self):
        yield from ((self.passes, batch) for batch in super().__iter__())
        self.passes += 1

    def state_dict(self):
        return {"next": self.next, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("keeps", [False, True])
@distributed(1, 2)
def test_a_shard_that_the_script_keeps_goes_on_from_its_last_epoch(world, keeps):
    def shards():
        kept = [Onward(rows((2, 1, 3, 2), index)) for index in range(4)]
        return Shards(lambda index: kept[index] if keeps else Onward(kept[index].batches), 4)

    def start():
        return Steps(world, shards(), batches_per_step=2, epochs=3)

    alone = shards()
    want = [step for _ in range(3) for step in cut(list(alone), 2)]
    assert want[-1][0][0] == (2 if keeps else 0)
    whole = start()
    states = [whole.state_dict() for _ in whole]
    for done in (1, 4, 5, 7):  # With shards unopened, between epochs, and with one ended.
        for resumed in start(), whole:
            resumed.load_state_dict(states[done - 1])
            assert whole_steps(world, resumed) == want[done:]


@distributed(2)
def test_a_kept_sampler_with_a_memory_resumes(world):
    def start():
        kept = [DataLoader(range(12), 2, sampler=InPlace()) for _ in range(2)]
        return Steps(world, Shards(kept.__getitem__, 2), batches_per_step=4, epochs=3, seed=0)

    want, broken, resumed = whole_steps(world, start()), start(), start()
    stop = len(want) - 1
    list(itertools.islice(broken, stop))
    resumed.load_state_dict(broken.state_dict())
    assert whole_steps(world, resumed) == want[stop:]


@distributed(2)
def test_an_indexed_shard_loads_nothing_again(world):
    def start():
        datasets = [Counted(6), Counted(6)]
        shards = Shards(lambda index: DataLoader(datasets[index]), 2)
        return datasets[world.rank], Steps(world, shards, batches_per_step=4)

    (_, broken), (dataset, resumed) = start(), start()
    list(itertools.islice(broken, 2))
    resumed.load_state_dict(broken.state_dict())
    assert whole_steps(world, resumed) == [[[4], [4], [5], [5]]]
    assert dataset.loaded == [4, 5]


class FromShards(Trial):
    def batches(self):
        every = super().batches()
        parts = every[:6], every[6:7], [], every[7:]
        return Shards(lambda index: iter(parts[index]), 4)


@distributed(3)
def test_the_same_bits(world):
    assert_as_alone(world, FromShards, {name: STRATEGIES[name] for name in ("ddp", "fsdp")})


@distributed(1, 2)
def test_a_batch_has_one_memory_layout_whether_it_travels_or_not(world):
    (step,) = Steps(world, Shards(lambda _: [torch.ones(2, 3).T] * 2, 1), batches_per_step=2)
    assert world.gather(batch.stride() for batch in step.batches) == [(2, 1)] * 2


class Unsendable(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")


@distributed(1, 3)
def test_an_error_in_one_shard_is_raised_on_every_process(world):
    faults = [OSError("damaged"), Unsendable("damaged", 3)]

    def open_shard(index):
        for number in range(4):
            if (index, number) == (1, 2) and faults:
                raise faults.pop(0)
            yield index, number

    steps = Steps(world, Shards(open_shard, 3), batches_per_step=3)
    got = whole_steps(world, itertools.islice(steps, 1))
    with pytest.raises(OSError, match=r"damaged\n.*from shard 1"):
        list(steps)
    with pytest.raises((Unsendable, RuntimeError), match=r"damaged:3\n.*from shard 1"):
        list(steps)
    assert got + whole_steps(world, steps) == cut(interleaved((4, 4, 4)), 3)


@distributed(1, 2)
def test_bad_input(world):
    once, twice = iter(range(9)), [iter(range(2)), iter(range(2))]
    for open_shard, count, options, kind, words in [
        ([[1]], 1, {}, TypeError, "open_shard is a list"),
        (list, 0, {}, ValueError, "count=0: give a whole number, 1 or more"),
        (lambda index: [1] if index else None, 2, {}, TypeError, r"open_shard\(0\) returned a N"),
        (lambda _: [], 3, {}, ValueError, "loader is empty"),
        (lambda _: [1], 2, {"reading": "own"}, ValueError, "Leave reading out"),
        (lambda _: [1], 2, {"reading": "main"}, ValueError, "Leave reading out"),
        (lambda _: [lambda: 1], 2, {}, TypeError, "cannot be sent"),
        (lambda _: once, 4, {}, ValueError, "the same range_iterator for shards"),
        (twice.__getitem__, 2, {"epochs": 2}, ValueError, "Make a new one in each call"),
    ]:
        with pytest.raises(kind, match=words):
            global_batches(world, Shards(open_shard, count), 2, **options)


@distributed(2)
def test_positions_and_counts_that_do_not_fit(world):
    with pytest.raises(ValueError, match="count of Shards is 2 on process 0 but 3 on process 1"):
        Steps(world, Shards(list, 2 + world.rank), batches_per_step=2)
    saved = Steps(world, shards_of((3, 3)), batches_per_step=2)
    next(iter(saved))
    for loader, words in (shards_of((3, 3, 3)), "now 3"), (Rows([1]), "now None"):
        with pytest.raises(ValueError, match=f"count of Shards: saved 2, {words}"):
            Steps(world, loader, batches_per_step=2).load_state_dict(saved.state_dict())
    alone = Steps(world.alone, shards_of((3, 3)), batches_per_step=2)
    with pytest.raises(ValueError, match=f"lacks shard {1 - world.rank}.*Checkpoints"):
        alone.load_state_dict(saved.state_dict())


@distributed(2)
def test_a_shard_may_be_split_by_its_index_but_not_by_rank(world):
    def loader(*share):
        return DataLoader(range(8), None, sampler=DistributedSampler(range(8), *share, False))

    parts = [loader(2, index) for index in range(2)]
    by_index = Shards(lambda index: parts[index], 2)
    with warnings.catch_warnings(action="error"):
        for one in by_index, map(plain, by_index):
            assert global_batches(world, one, 8) == [list(range(8))]
    with pytest.warns(UserWarning, match="Split it by the shard's index"):
        global_batches(world, Shards(lambda _: loader(2, world.rank), 4), 8)
