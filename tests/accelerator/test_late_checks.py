"""The host reads a step's numbers during the next one, and the last step's when the run ends."""

import math
import subprocess
import sys
import warnings

import pytest
import torch

import paceline
from paceline import DDP, FSDP
from paceline.optim.update import MOST_SKIPS
from tests.conformance import Run, Subject, batches_of, reference
from tests.engine.test_exactness import features
from tests.engine.test_habits import Centred, start
from tests.harness import distributed
from tests.reference import assert_same, windows

both = pytest.mark.parametrize("strategy", [DDP(), FSDP()], ids=["ddp", "fsdp"])
READERS = {
    "weights": lambda engine: engine.weights(),
    "state_dict": lambda engine: engine.state_dict(),
    "predict": lambda engine: engine.predict(len, ["a"]),
}


@pytest.mark.parametrize("ending", ["the loop", "a reader"])
@both
@distributed(1, 2)
def test_a_skip_in_the_last_step_is_warned_of_once(world, strategy, ending):
    run, batches = Run(Subject(world, strategy), clip_norm=1.0), batches_of(18)
    batches[-1].append(math.inf)
    steps = iter(run.steps(batches, 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        run.train([next(steps) for _ in range(3)])
        assert not caught
        next(steps, None) if ending == "the loop" else run.engine.weights()
        assert len(caught) == 1
        run.engine.state_dict()
    assert [("skipped" in str(one.message), one.filename) for one in caught] == [(True, __file__)]
    run.assert_weights(reference(run.subject, windows(batches, 2), 1.0, {2})[0].state_dict())


@distributed(1)
def test_skips_in_a_row_are_counted_across_saves(world):
    run, (batch,) = Run(Subject(world, DDP())), batches_of(3)
    with pytest.warns(RuntimeWarning), pytest.raises(FloatingPointError):
        for _ in range(MOST_SKIPS):
            run.train([[[*batch, math.inf]]])
            run.engine.state_dict()


@pytest.mark.parametrize("reader", READERS)
@distributed(2)
def test_a_last_step_that_is_out_of_step_is_refused_and_changes_nothing(world, reader):
    run = Run(Subject(world, DDP()))
    steps = list(run.steps(batches_of(18), 2))
    run.train(steps[:1])
    before = [parameter.detach().clone() for parameter in run.model.parameters()]
    run.train([steps[1 + world.rank]])
    with pytest.raises(paceline.OutOfStepError, match=r"(?s)step 1.*step 2"):
        READERS[reader](run.engine)
    assert_same(list(run.model.parameters()), before, 0)


@pytest.mark.parametrize("bad", [-1.0, math.inf, math.nan])
@both
@distributed(1, 2)
def test_a_bad_weight_on_the_device_is_refused_everywhere_and_changes_nothing(world, strategy, bad):
    run, batches = Run(Subject(world, strategy)), batches_of(6)
    run.train([world.split(batches)])
    before = run.engine.weights()
    weighed = list(zip(batches, torch.tensor([5.0, bad]), strict=True))
    with pytest.raises(ValueError, match=r"Loss.weight in backward.* was negative or not finite"):
        run.engine.backward(
            lambda pair: paceline.Loss(run.loss(pair[0]).value, pair[1]), world.split(weighed)
        )
        run.engine.step()
        run.engine.state_dict()
    run.assert_weights(before, limit=0)


@pytest.mark.parametrize("calls", [2, 17])
@distributed(1, 2)
def test_a_bad_weight_in_the_first_of_several_calls_is_not_forgotten(world, calls):
    run, batches = Run(Subject(world, DDP())), batches_of(6)
    run.train([world.split(batches)])
    before, done = run.engine.weights(), []
    weighed = list(zip(batches, torch.tensor([5.0, -1.0]), strict=True))
    with pytest.raises(ValueError, match="was negative or not finite"):
        run.engine.backward(
            lambda pair: paceline.Loss(run.loss(pair[0]).value, pair[1]), world.split(weighed)
        )
        for _ in range(1, calls):
            done.append(run.engine.backward(run.loss, world.split(batches)))
        run.engine.step()
        run.train([world.split(batches)])
    assert len(done) == min(calls, 16) - 1
    run.assert_weights(before, limit=0)


@distributed(2)
def test_buffers_of_different_shapes_are_never_sent(world):
    model, _, engine = start(world, Centred)
    with pytest.raises(paceline.OutOfStepError, match="buffer first"):
        engine.backward(lambda batch: model(batch).mean(), features(2 + world.rank))


ENDS_AT_ONCE = """
import torch, paceline
model = torch.nn.Linear(1, 1)
engine = paceline.Engine(paceline.init(), model, torch.optim.AdamW(model.parameters()))
for weight in torch.tensor([1.0, -1.0]):
    engine.backward(lambda batch: paceline.Loss(model(batch[None]), batch), [weight])
    engine.step()
del engine
print("The script has ended.")
"""


def test_a_script_that_reads_nothing_fails_as_it_exits():
    done = subprocess.run(
        [sys.executable, "-c", ENDS_AT_ONCE], capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout) == (1, "The script has ended.\n")
    assert "ValueError: A Loss.weight" in done.stderr
