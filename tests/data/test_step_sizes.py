"""A `batches_per_step` that ramps, or changes on resume."""

import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import paceline
from paceline import Shards, Steps
from tests.bits import Trial, assert_as_alone
from tests.data.loaders import Counted, Resumable, Rows, whole_steps
from tests.harness import distributed, run

SETTINGS = frozenset({"settings"})
ROWS = range(13)
LOADERS = {
    "list": lambda world: (list(ROWS), "all"),
    "workers": lambda world: (DataLoader(ROWS, None, num_workers=1), "all"),
    "stream": lambda world: (Rows(ROWS), "all"),
    "with a state": lambda world: (Resumable(ROWS), "all"),
    "main": lambda world: (Resumable(ROWS) if world.is_main else None, "main"),
    "own": lambda world: (Resumable(world.split(ROWS)), "own"),
    "own list": lambda world: (list(world.split(ROWS)), "own"),
    "shards": lambda world: (Shards(lambda index: Resumable(ROWS[index::4]), 4), "all"),
}
WITH_LENGTH = ("list", "workers", "own list")


def ramp(index):
    return min(index + 1, 5)


def start(world, kind, per_step, **options):
    loader, reading = LOADERS[kind](world)
    with warnings.catch_warnings(action="ignore"):
        return Steps(world, loader, batches_per_step=per_step, reading=reading, **options)


def read(world, kind, steps):
    found = whole_steps(world, steps)
    return list(map(sorted, found)) if "own" in kind else found


def plain_steps(sizes, epochs, first=0):
    found, sizes = [], iter(sizes)
    for epoch in range(epochs):
        rows = list(ROWS[0 if epoch else first :])
        while rows:
            size = next(sizes)
            found.append(rows[:size])
            del rows[:size]
    return found


@pytest.mark.parametrize("kind", LOADERS)
@distributed(1, 3)
def test_a_ramp_and_its_resume(world, kind):
    want = plain_steps(map(ramp, itertools.count()), 2)
    broken, resumed = start(world, kind, ramp, epochs=2), start(world, kind, ramp, epochs=2)
    got = read(world, kind, itertools.islice(broken, 3))
    resumed.load_state_dict(broken.state_dict())
    assert got + read(world, kind, resumed) == want
    if kind in WITH_LENGTH:
        assert len(broken) == len(resumed) == len(want)


@pytest.mark.parametrize("kind", ["workers", "stream", "own", "shards"])
@distributed(2)
def test_a_ramp_is_not_asked_about_steps_beyond_the_run(world, kind):
    for sizes, limit in ([2, 4, 1], {"max_steps": 3}), ([2, 4, 1, 6], {"epochs": 1}):
        steps = start(world, kind, sizes.__getitem__, **limit)
        assert list(map(len, whole_steps(world, steps))) == sizes
        steps.load_state_dict(steps.state_dict())


@distributed(2)
def test_under_a_ramp_a_process_loads_only_its_own(world):
    dataset = Counted(13)
    with pytest.warns(UserWarning, match=r"batches_per_step\(0\)=1 is not a multiple of the 2"):
        steps = Steps(world, DataLoader(dataset, None), batches_per_step=ramp)
    mine = [batch for step in steps for batch in step.batches]
    assert dataset.loaded == mine == [[0, 1, 3, 5, 6, 8, 10, 12], [2, 4, 7, 9, 11]][world.rank]


@distributed(1)
def test_the_length_of_long_runs(world):
    assert len(start(world, "list", 5, epochs=10**12)) == 3 * 10**12
    assert len(start(world, "list", ramp, epochs=10**12, max_steps=7)) == 7
    assert len(start(world, "list", ramp, epochs=0)) == 0
    assert next(iter(start(world, "list", ramp, epochs=10**12))).batches == [0]


class Ramped(Trial):
    per_step = staticmethod(ramp)


@distributed(2)
def test_a_ramp_keeps_the_same_bits(world):
    assert_as_alone(world, Ramped)


@pytest.mark.parametrize("kind", ["list", "stream"])
@distributed(2)
def test_bad_functions(world, kind):
    for value in (0, 2.0, None, True):
        with pytest.raises(ValueError, match=rf"batches_per_step\(1\)={value}: give a whole"):
            list(start(world, kind, lambda index, value=value: value if index else 2))
    with pytest.raises(ValueError, match=r"step\(2\) is 2 on process 0 but 4 on process 1"):
        list(start(world, kind, lambda index: 4 if index > 1 and world.rank else 2))
    with pytest.raises(ValueError, match="is 2 on process 0 but 'a function' on process 1"):
        start(world, kind, ramp if world.rank else 2)
    calls = itertools.count(1)
    with pytest.raises(ValueError, match="must depend on the step's index alone"):
        list(start(world, kind, lambda _: next(calls)))


@pytest.mark.parametrize("kind", LOADERS)
@distributed(2)
def test_skipping_the_settings_keeps_the_position(world, kind):
    for stop, size in (1, 4), (2, ramp), (5, 2):
        broken, resumed = start(world, kind, 3, epochs=2), start(world, kind, size, epochs=2)
        list(itertools.islice(broken, stop))
        saved = broken.state_dict()
        with pytest.raises(ValueError, match=r'saved 3, now.*\n.*skip=\("steps.settings",\)'):
            resumed._plan_load(saved)
        planned = resumed._plan_load(saved, skip=SETTINGS)
        assert resumed.state_dict()["index"] == 0 and saved["fit"]["batches_per_step"] == 3
        resumed.load_state_dict(planned)
        sizes = map(size, itertools.count(stop)) if callable(size) else itertools.repeat(size)
        want = plain_steps(sizes, 2, 3 * stop) if stop < 5 else plain_steps(sizes, 1)
        got = read(world, kind, itertools.islice(resumed, 1))
        again = start(world, kind, size, epochs=2)  # The next restart needs no skip.
        again.load_state_dict(again._plan_load(resumed.state_dict()))
        assert got + read(world, kind, again) == want
        if kind in WITH_LENGTH:
            assert len(resumed) == len(again) == stop + len(want)


@pytest.mark.parametrize("kind", ["list", "own list"])
@distributed(2)
def test_skipping_the_settings_of_a_state_from_an_earlier_release(world, kind):
    broken, resumed = start(world, kind, 2, epochs=2), start(world, kind, 4, epochs=2)
    list(itertools.islice(broken, 9))
    saved = {key: one for key, one in broken.state_dict().items() if key not in ("given", "origin")}
    resumed.load_state_dict(resumed._plan_load(saved, skip=SETTINGS))
    assert read(world, kind, resumed) == [[4, 5, 6, 7], [8, 9, 10, 11], [12]]
    assert len(resumed) == 12


@distributed(1)
def test_skipping_the_settings_allows_no_other_data(world):
    saved = start(world, "list", 2).state_dict()
    with pytest.raises(ValueError, match="dataset length: saved 13, now 3") as caught:
        Steps(world, torch.ones(3), batches_per_step=4)._plan_load(saved, skip=SETTINGS)
    assert "batches_per_step" not in str(caught.value)


def test_a_ramp_may_change_only_for_the_steps_to_come(tmp_path):
    def load(world, per_step):
        steps = start(world, "list", per_step)
        checkpoints = paceline.Checkpoints(world, tmp_path, {"steps": steps})
        checkpoints.load()
        return steps, checkpoints

    def save(world):
        steps, checkpoints = load(world, ramp)
        list(itertools.islice(steps, 3))
        checkpoints.save(3)
        checkpoints.wait()

    def resume(world):
        for other, words in (1, "1: saved 2, now 1"), (lambda i: 1 + i % 2, "2: saved 3, now 1"):
            with pytest.raises(ValueError, match=f"batches_per_step at step {words}"):
                load(world, other)
        return whole_steps(world, load(world, lambda index: ramp(index) if index < 3 else 6)[0])

    run(2, save)
    assert run(3, resume)[0] == [[6, 7, 8, 9, 10, 11], [12]]
