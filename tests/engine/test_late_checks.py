"""On a GPU the host reads a step's numbers one step late. These take that path on any device."""

import math
import sys
import time
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import paceline
from paceline import DDP, FSDP
from paceline.group.group import comm_of
from paceline.optim.update import MOST_SKIPS
from tests.conformance import Run, Subject, batches_of, reference
from tests.engine.test_exactness import features
from tests.engine.test_habits import Centred, start
from tests.harness import attempt, distributed
from tests.reference import windows

READERS = {
    "weights": lambda engine: engine.weights(),
    "state_dict": lambda engine: engine.state_dict(),
    "predict": lambda engine: engine.predict(len, ["a"]),
}


def read_late(engine):
    """Gives a context, inside which the optimizer's kernel decides whether to skip."""
    norm = engine._backend.grad_norm
    engine._backend.grad_norm = lambda: torch.as_tensor(norm(), dtype=torch.float64)
    engine._train_step.stats._reads_late = True
    return mock.patch("paceline.optim.step.skips_on_device", return_value=True)


@pytest.mark.parametrize("strategy", [DDP(), FSDP()], ids=["ddp", "fsdp"])
@distributed(2)
def test_a_skip_in_the_last_step_is_warned_of_once(world, strategy):
    run, batches = Run(Subject(world, strategy), clip_norm=1.0), batches_of(18)
    batches[-1].append(math.inf)
    with read_late(run.engine), warnings.catch_warnings(record=True, action="always") as caught:
        run.train(run.steps(batches, 2))
        assert not caught
        run.engine.weights()
        run.engine.state_dict()
    assert [("skipped" in str(one.message), one.filename) for one in caught] == [(True, __file__)]
    run.assert_weights(reference(run.subject, windows(batches, 2), 1.0, {2})[0].state_dict())


@distributed(1)
def test_skips_in_a_row_are_counted_across_saves(world):
    run, (batch,) = Run(Subject(world, DDP())), batches_of(3)
    with read_late(run.engine), pytest.warns(RuntimeWarning), pytest.raises(FloatingPointError):
        for _ in range(MOST_SKIPS):
            run.train([[[*batch, math.inf]]])
            run.engine.state_dict()


@pytest.mark.parametrize("reader", READERS)
@distributed(2)
def test_a_last_step_that_is_out_of_step_is_refused(world, reader):
    run = Run(Subject(world, DDP()))
    steps = list(run.steps(batches_of(18), 2))
    with read_late(run.engine):
        run.train([steps[0], steps[1 + world.rank]])
    with pytest.raises(paceline.OutOfStepError, match=r"(?s)step 1.*step 2"):
        READERS[reader](run.engine)


@distributed(2)
def test_buffers_of_different_shapes_are_never_sent(world):
    model, _, engine = start(world, Centred)
    with read_late(engine), pytest.raises(paceline.OutOfStepError, match="buffer first"):
        engine.backward(lambda batch: model(batch).mean(), features(2 + world.rank))


def test_a_wait_for_the_device_ends_when_the_other_process_has_left():
    def train(world):
        run = Run(Subject(world, DDP()))
        run.train(run.steps(batches_of(6), 2))
        if not world.is_main:
            sys.exit()
        comm = comm_of(world)
        with comm.tracked("step"):  # As on a GPU, where the call returns before its sum is made.
            pass

        def read():
            while comm.recorder.failure is None:
                time.sleep(0.05)
            raise comm.recorder.failure

        run.engine._updater._unread = SimpleNamespace(read=read)
        run.engine.state_dict()

    error, _ = attempt(2, train, fresh=True, timeout=30)
    assert "Process 1 exited while others still wait" in str(error)
