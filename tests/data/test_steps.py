import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import paceline
from paceline import Steps
from tests.data.loaders import (
    Counted,
    Noisy,
    NoisyStream,
    Resumable,
    Rows,
    ShuffleBuffer,
    global_batches,
    whole_steps,
)
from tests.harness import distributed, run


@pytest.mark.parametrize("reading", ["all", "main"])
@pytest.mark.parametrize("stream", [False, True])
@distributed(1, 2, 3)
def test_steps_are_consecutive_batches(world, stream, reading):
    loader = Rows(range(8)) if stream else list(range(8))
    steps = Steps(world, loader, batches_per_step=6, epochs=2, reading=reading)
    seen = [(s.index, s.epoch, s.ends_epoch, world.gather(s.batches)) for s in steps]
    first, second = [0, 1, 2, 3, 4, 5], [6, 7]
    assert seen == [
        (0, 0, False, first),
        (1, 0, True, second),
        (2, 1, False, first),
        (3, 1, True, second),
    ]


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({}, 3),
        ({"epochs": 2}, 6),
        ({"max_steps": 7}, 7),
        ({"epochs": 2, "max_steps": 4}, 4),
        ({"epochs": 1, "max_steps": 9}, 3),
        ({"epochs": 0}, 0),
    ],
)
@distributed(2)
def test_the_length_is_the_number_of_updates(world, limits, count):
    steps = Steps(world, DataLoader(range(9), 2), batches_per_step=2, **limits)
    assert len(list(steps)) == len(steps) == count


@distributed(2)
def test_endless_loaders(world):
    assert global_batches(world, itertools.count(), 2, max_steps=2) == [[0, 1], [2, 3]]
    loader = DataLoader(range(3), 2, sampler=itertools.cycle(range(3)))
    assert global_batches(world, loader, 2, max_steps=2) == [[[0, 1], [2, 0]], [[1, 2], [0, 1]]]
    with pytest.raises(TypeError, match="no length"):
        len(Steps(world, itertools.count(), batches_per_step=2))


@pytest.mark.parametrize("lengths", [(5, 3), (5, 0), (0, 1), (4, 4)])
@pytest.mark.parametrize("per_step", [1, 2, 4])
@distributed(2)
def test_own_streams_of_unequal_length_count_every_batch_once(world, lengths, per_step):
    mine = Rows([(world.rank, number) for number in range(lengths[world.rank])])
    with warnings.catch_warnings(action="ignore"):
        steps = list(Steps(world, mine, batches_per_step=per_step, reading="own"))
    found = whole_steps(world, steps)
    everything = [(rank, number) for rank in (0, 1) for number in range(lengths[rank])]
    assert sorted(itertools.chain(*found)) == everything
    assert {len(step) for step in found[:-1]} <= {per_step}
    assert [step.ends_epoch for step in steps] == [False] * (len(steps) - 1) + [True]


@distributed(2)
def test_a_distributed_sampler_is_told_the_epoch_and_counted(world):
    loader = DataLoader(range(16), 2, sampler=DistributedSampler(range(16)))
    steps = Steps(world, loader, batches_per_step=8, epochs=2)
    first, second = whole_steps(world, steps)
    assert len(steps) == 2
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(16))


@distributed(2)
def test_own_readers_draw_differently(world):
    ((first, second), *_) = global_batches(world, DataLoader(NoisyStream(), 2), 2, reading="own")
    assert first != second


RANDOM_LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(), 2, sampler=RandomSampler(range(10), True, generator=torch.Generator())
    ),
    "persistent": lambda: DataLoader(Noisy(), 2, True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(NoisyStream(), 2),
    "stream with workers": lambda: DataLoader(NoisyStream(), 2, num_workers=2),
    "persistent stream": lambda: DataLoader(
        NoisyStream(), 2, num_workers=2, persistent_workers=True
    ),
}


@pytest.mark.parametrize("kind", RANDOM_LOADERS)
@distributed(2)
def test_randomness_follows_the_position_through_a_resume(world, kind):
    def steps(group, seed):
        return Steps(group, RANDOM_LOADERS[kind](), batches_per_step=2, epochs=2, seed=seed)

    want = whole_steps(world.alone, steps(world.alone, 1))
    rows = [row for step in want for batch in step for row in batch]
    assert [row[1] for row in rows] == [0] * 10 + [1] * 10, "set_epoch reaches the dataset"
    assert len({value for row in rows for value in row[2:]}) == 60
    broken, resumed = steps(world, 1), steps(world, 2)
    got = whole_steps(world, itertools.islice(broken, 4))
    resumed.load_state_dict(broken.state_dict())
    assert got + whole_steps(world, resumed) == want


@distributed(2)
def test_the_seed_follows_paceline_seed(world):
    def order(seed):
        paceline.seed(world, seed)
        return global_batches(world, DataLoader(range(20), 5, shuffle=True), 4)

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("reading", ["all", "main"])
@distributed(2)
def test_a_stream_with_a_shuffle_buffer_resumes_by_reading_again(world, reading):
    def steps():
        loader = DataLoader(ShuffleBuffer(), 2)
        return Steps(world, loader, batches_per_step=2, seed=0, reading=reading)

    broken, resumed = steps(), steps()
    list(itertools.islice(broken, 3))
    resumed.load_state_dict(broken.state_dict())
    assert whole_steps(world, resumed) == whole_steps(world, steps())[3:]


@pytest.mark.parametrize("stop", [1, 2, 3, 4])
@pytest.mark.parametrize("reading", ["all", "main", "own"])
@distributed(2)
def test_a_stream_with_its_own_state_is_not_read_again(world, reading, stop, tmp_path):
    def start():
        batches = list(range(10))[world.rank * 7 :][:7] if reading == "own" else list(range(10))
        loader = Resumable(batches)
        steps = Steps(world, loader, batches_per_step=4, epochs=2, reading=reading)
        return loader, steps, paceline.Checkpoints(world, tmp_path, {"steps": steps})

    _, whole, checkpoints = start()
    whole_steps(world, itertools.islice(whole, stop))
    checkpoints.save(stop)
    checkpoints.wait()
    want = whole_steps(world, start()[1])[stop:]
    loader, resumed, checkpoints = start()
    checkpoints.load()
    assert whole_steps(world, resumed) == want
    readers = 2 if reading == "all" else 1
    assert world.reduce(loader.reads) == readers * sum(map(len, want))


def test_own_readers_resume_on_another_count_only_between_epochs(tmp_path):
    def start(world):
        steps = Steps(world, Rows(range(4)), batches_per_step=6, epochs=2, reading="own")
        return steps, paceline.Checkpoints(world, tmp_path, {"steps": steps})

    def save(world):
        steps, checkpoints = start(world)
        for step in itertools.islice(steps, 2):
            checkpoints.save(step.index)
        checkpoints.wait()

    def load(world):
        steps, checkpoints = start(world)
        with pytest.raises(ValueError, match="own share: saved 2, now 3"):
            checkpoints.load(0)
        checkpoints.load(1)
        return [(step.index, step.epoch) for step in steps]

    run(2, save)
    assert run(3, load) == [[(2, 1), (3, 1)]] * 3


@distributed(2)
def test_resuming_far_into_an_indexed_dataset_loads_nothing_earlier(world):
    dataset = Counted(200_000)
    steps = Steps(world, DataLoader(dataset, 1), batches_per_step=2)
    state = steps.state_dict()
    steps.load_state_dict(state | {"place": state["place"] | {"taken": 100_000}})
    next(iter(steps))
    assert dataset.loaded == [100_000 + world.rank]


@distributed(2)
def test_loading_inside_the_loop_goes_back(world):
    steps, seen = Steps(world, list(range(8)), batches_per_step=2), []
    for step in steps:
        seen.append((step.index, world.gather(step.batches)[0]))
        if len(seen) == 1:
            saved = steps.state_dict()
        if len(seen) == 3:
            steps.load_state_dict(saved)
    assert seen == [(0, 0), (1, 2), (2, 4), (1, 2), (2, 4), (3, 6)]


@distributed(1)
def test_a_position_that_does_not_fit_shows_both_sides(world):
    saved = Steps(world, DataLoader(range(8), 2), batches_per_step=2).state_dict()
    steps = Steps(world, DataLoader(range(9), 3), batches_per_step=1)
    words = (
        "per_step: saved 2, now 1\n  dataset length: saved 8, now 9\n  batch size: saved 2, now 3"
    )
    with pytest.raises(ValueError, match=words):
        steps.load_state_dict(saved)


@distributed(2)
def test_idle_processes_are_warned_of(world):
    with pytest.warns(UserWarning, match="batches_per_step=3 is not a multiple of the 2"):
        Steps(world, [1], batches_per_step=3)


@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        (list, {}, "loader is empty"),
        (lambda: Rows([]), {}, "loader is empty"),
        (lambda: Rows([]), {"reading": "own"}, "loader is empty"),
        (lambda: Rows([]), {"reading": "main", "max_steps": 3}, "loader is empty"),
        (lambda: DataLoader(range(3), 4, drop_last=True), {}, "drop_last"),
        (lambda: [1], {"batches_per_step": 0}, "batches_per_step=0: give a whole number, 1 or"),
        (lambda: [1], {"epochs": 1.5}, "epochs=1.5"),
        (lambda: [1], {"max_steps": -1}, "max_steps=-1"),
        (lambda: [1], {"seed": "x"}, "seed='x'"),
        (lambda: iter([1]), {"epochs": 2}, "only once"),
        (lambda: iter([1]), {"max_steps": 2}, "Epoch 1 has no batches"),
    ],
)
@distributed(2)
def test_bad_input(world, loader, options, words):
    with pytest.raises(ValueError, match=words):
        list(Steps(world, loader(), **{"batches_per_step": 2} | options))


@distributed(2)
def test_settings_that_differ_between_processes_are_refused(world):
    with pytest.raises(ValueError, match="epochs is 1 on process 0 but 2 on process 1"):
        Steps(world, [1], batches_per_step=2, epochs=1 + world.rank)
