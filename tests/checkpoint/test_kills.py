"""A process killed at any stage of a save leaves a whole checkpoint to load."""

import itertools
import os
import random
import signal

import pytest

from paceline import Checkpoints
from tests.checkpoint.states import Holder, assert_same, load, numbered, save, visible
from tests.harness import Died, attempt, run

# Every call by which a save changes the disk. A write comes just before its file's fsync.
STAGES = ["mkdir", "fsync", "rename", "unlink", "rmdir"]


def die_at(stage):
    """Kill this process in place of its call number `stage`, with any open file cut short."""
    calls = itertools.count()

    def tracked(name, real):
        def call(*arguments, **options):
            if next(calls) == stage:
                if name == "fsync" and os.path.isfile(arguments[0]):
                    size = os.fstat(arguments[0]).st_size
                    os.ftruncate(arguments[0], random.Random(stage).randrange(size))
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        return call

    for name in STAGES:
        setattr(os, name, tracked(name, getattr(os, name)))


def second_save(world, folder, step, victim, stage):
    checkpoints = Checkpoints(world, folder, {"it": (holder := Holder(numbered(1)))}, keep=1)
    checkpoints.save(1)
    checkpoints.wait()
    holder.state = numbered(2)
    if world.rank == victim:
        die_at(stage)
    checkpoints.save(step)
    checkpoints.wait()


def recover(world, folder):
    """Which save's state is loaded. The next save must then clear everything else away."""
    _, notices = load(world, folder, it=(holder := Holder()))
    assert_same(holder.state, numbered(holder.state["step"]))
    save(world, folder, 3, keep=1)
    assert visible(folder) == ["step-00000003"]
    return holder.state["step"], notices


@pytest.mark.parametrize(
    ("step", "victim"), [(2, 0), (2, 1), (1, 0)], ids=["main", "other", "again"]
)
def test_a_kill_at_every_stage(tmp_path, step, victim):
    loaded = []
    for stage in itertools.count():
        folder = tmp_path / str(stage)
        outcomes = attempt(2, second_save, folder, step, victim, stage, fresh=True)
        if outcomes == [None, None]:
            break
        assert isinstance(outcomes[victim], Died)
        assert isinstance(outcomes[1 - victim], RuntimeError)
        loaded.append(run(1, recover, folder)[0][0])
    assert loaded == sorted(loaded)
    assert set(loaded) == ({1} if victim else {1, 2})


def test_the_first_is_loaded_with_a_message(tmp_path):
    _, survivor = attempt(2, second_save, tmp_path, 2, 0, 2, fresh=True)
    assert "A process was lost, so step 2 may not have been saved" in str(survivor)
    notice = "A save of step 2 was begun but not finished. Loading step 1."
    assert run(2, recover, tmp_path) == [(1, [notice]), (1, [])]
