"""A steady step never makes the host wait, and is still the plain loop's."""

import copy
import itertools
import math
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import paceline
from paceline import DDP, FSDP
from paceline.metrics import Max, Mean, Min, Sum, compute
from tests.accelerator.waits import host_waits
from tests.decoder import ragged_batches
from tests.harness import distributed
from tests.layouts import OnGrid
from tests.reference import WIDTH, Block, assert_same, seeded, windows

STRATEGIES = {"ddp": DDP(bucket_mb=0.001), "sharded": DDP(shard_optimizer=True), "fsdp": FSDP()}
every = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
STEADY = range(3, 7)  # The first and the third step look for writes to weights.


class Net(nn.Module):
    def __init__(self, has_buffers=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm = nn.BatchNorm1d(WIDTH) if has_buffers else nn.Identity()
        self.heads = nn.ParameterList(torch.randn(WIDTH) for _ in range(3))
        if has_buffers:
            self.register_buffer("offset", torch.ones(WIDTH))

    def forward(self, hidden, heads):
        for block in self.blocks:
            hidden = block(self.norm(hidden))
        hidden = hidden + getattr(self, "offset", 0)
        return sum(hidden @ self.heads[head] for head in heads).square()


@dataclass
class Case:
    extra: int = 0  # Batches in a step, beyond one for each process.
    weighs_on_device: bool = False
    leaves_unused: bool = False
    has_buffers: bool = False

    def batches(self, count):
        generator = torch.Generator().manual_seed(0)
        for number in range(count):
            rows = torch.randn(4, WIDTH, generator=generator, dtype=torch.float64)
            scored = torch.arange(4) < (number % 5 if self.weighs_on_device else 4)
            heads = [number // 3 % 2] if self.leaves_unused else [0, 1, 2]
            yield {"rows": rows, "scored": scored, "heads": heads}

    def loss(self, model, batch):
        """With nothing scored, the value and the gradient are NaN."""
        count = batch["scored"].sum()
        value = (model(batch["rows"], batch["heads"]) * batch["scored"]).sum() / count
        return paceline.Loss(value, count if self.weighs_on_device else 4)

    def start(self):
        model = seeded(lambda: Net(self.has_buffers))
        return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2)

    def run_plainly(self, batches, per_step):
        model, optimizer = self.start()
        losses = []
        for window in windows(batches, per_step):
            found = [self.loss(model, batch) for batch in window]
            total = sum(one.weight for one in found)
            parts = [one.value * one.weight / total for one in found if one.weight]
            if parts:
                sum(parts).backward()
            losses.append(float(sum(part.detach() for part in parts)))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), losses


CASES = {
    "plain": Case(),
    "accumulated": Case(extra=2),
    "weight on the device": Case(weighs_on_device=True),
    "uneven": Case(extra=1),
    "an idle rank": Case(extra=-1),
    "unused parameters": Case(leaves_unused=True),
    "buffers": Case(has_buffers=True, extra=1),
    "uneven, weighed and with buffers": Case(extra=1, weighs_on_device=True, has_buffers=True),
}


def waits_in_steady_steps(steps, work):
    found, steps = [], iter(steps)
    for index in range(STEADY.stop):
        with host_waits() as waits:
            work(next(steps))
        found += waits * (index in STEADY)
    return found


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@every
@distributed(1, 2)
def test_a_steady_step_has_none(world, strategy, case):
    per_step = max(1, world.size + case.extra)
    batches = list(case.batches(per_step * STEADY.stop))
    model, optimizer = case.start()
    engine = paceline.Engine(world, model, optimizer, strategy=strategy, clip_norm=1.0)
    with warnings.catch_warnings(action="ignore"):
        steps = paceline.Steps(world, batches, batches_per_step=per_step)
    losses, mean = [], Mean()

    def work(step):
        losses.append(engine.backward(lambda batch: case.loss(model, batch), step).loss)
        engine.step()
        mean.update(losses[-1])
        mean.update(torch.zeros(2, device=world.device), weight=torch.zeros(2))

    assert waits_in_steady_steps(steps, work) == []
    want, want_losses = case.run_plainly(batches, per_step)
    assert [float(loss) for loss in losses] == pytest.approx(want_losses, abs=1e-9)
    assert compute(world, {"mean": mean})["mean"] == pytest.approx(
        sum(want_losses) / len(want_losses)
    )
    got = engine.weights()
    if world.is_main:
        assert_same(got, want, 1e-9)


@every
@distributed(1, 2)
def test_the_same_bits_cost_none(world, strategy):
    case = Case(extra=1, weighs_on_device=True, has_buffers=True)
    batches = list(case.batches(3 * STEADY.stop))
    model, optimizer = case.start()
    engine = paceline.Engine(
        world, model, optimizer, strategy=strategy, clip_norm=1.0, bitwise=True
    )
    with warnings.catch_warnings(action="ignore"):
        steps = paceline.Steps(world, batches, batches_per_step=3)

    def work(step):
        engine.backward(lambda batch: case.loss(model, batch), step)
        engine.step()

    assert waits_in_steady_steps(steps, work) == []
    got = engine.weights()
    if world.is_main:
        assert_same(got, case.run_plainly(batches, 3)[0], 1e-9)


@every
@distributed(1, 2)
def test_side_metrics_and_a_loss_over_the_whole_step_have_none(world, strategy):
    case = Case(weighs_on_device=True)
    model, optimizer = case.start()
    engine = paceline.Engine(world, model, optimizer, strategy=strategy)
    with warnings.catch_warnings(action="ignore"):
        steps = paceline.Steps(world, list(case.batches(3 * 9)), batches_per_step=3)

    def measured(batch):
        loss = case.loss(model, batch)
        return paceline.Loss(loss.value, loss.weight, metrics={"again": loss.value})

    def work(step):
        results.append(engine.backward(measured, step))
        engine.backward(
            lambda batch: model(batch["rows"], [0]),
            step,
            step_loss=lambda all: torch.cat(all).std(),
        )
        engine.step()

    results, steps = [], iter(steps)
    for step in itertools.islice(steps, 2):  # The tenth backward looks for writes too.
        work(step)
    assert waits_in_steady_steps(steps, work) == []
    assert all(result.metrics["again"] == result.loss for result in results)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@every
@distributed(1, 2)
def test_mixed_precision_has_none(world, strategy, precision):
    case, model = Case(weighs_on_device=True), seeded(Net, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = paceline.Engine(
        world, model, optimizer, strategy=strategy, precision=precision, clip_norm=1.0
    )
    batches = [one | {"rows": one["rows"].float() / 10} for one in case.batches(2 * STEADY.stop)]

    def work(step):
        engine.backward(lambda batch: case.loss(model, batch), step)
        engine.step()

    steps = paceline.Steps(world, batches, batches_per_step=2)
    assert waits_in_steady_steps(steps, work) == []


@distributed(1, 2)
def test_an_optimizer_that_cannot_skip_on_the_device_has_one(world):
    case, model = Case(), seeded(Net)
    engine = paceline.Engine(world, model, torch.optim.RMSprop(model.parameters(), 1e-4))

    def work(step):
        engine.backward(lambda batch: case.loss(model, batch), step)
        engine.step()

    steps = paceline.Steps(world, list(case.batches(2 * STEADY.stop)), batches_per_step=2)
    assert len(waits_in_steady_steps(steps, work)) == len(STEADY)


@every
@distributed(1, 2)
def test_a_penalty_on_weights_in_a_batch_without_weight_adds_nothing(world, strategy):
    def start():
        model = seeded(Net)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def loss(model, count):
        total = (
            model(count.new_ones(1, WIDTH), [0]).sum() + model.blocks[0].up.weight.square().sum()
        )
        return total / count

    (model, optimizer), (plain, plain_optimizer) = start(), start()
    engine = paceline.Engine(world, model, optimizer, strategy=strategy)
    counts = list(torch.tensor([2.0, 0.0], dtype=torch.float64))
    engine.backward(lambda count: paceline.Loss(loss(model, count), count), world.split(counts))
    assert math.isfinite(engine.step().grad_norm)
    loss(plain, counts[0]).backward()
    plain_optimizer.step()
    got = engine.weights()
    if world.is_main:
        assert_same(got, dict(plain.state_dict()))


@distributed(1)
def test_updating_a_metric_has_none_and_keeps_no_graph(world):
    one = torch.ones((), device=world.device, requires_grad=True)
    many = torch.ones(3, device=world.device)
    updates = [(1.5,), (one,), (many, one), (2, one), (many, torch.ones(3)), (many.long(), 2), (3,)]
    metrics = {kind.__name__: kind() for kind in (Sum, Mean, Min, Max)}
    with host_waits() as waits:
        for metric, update in itertools.product(metrics.values(), updates):
            metric.update(*update)
        for _ in range(600):  # Enough for those held back to be counted.
            metrics["Sum"].update(one - 1)
    assert not waits
    assert compute(world, copy.deepcopy(metrics))  # A tensor with a graph cannot be copied.
    assert compute(world, metrics) == {"Sum": 19.5, "Mean": 19.5 / 16, "Min": 1, "Max": 3}


@pytest.mark.parametrize("layout", ["context=2", "pipeline=2"])
@distributed(2)
def test_a_split_model_adds_no_wait(world, layout):
    run = OnGrid(world, layout)

    def work(step):
        run.engine.backward(run.loss, step)
        run.engine.step()

    assert waits_in_steady_steps(run.steps(ragged_batches()[:2] * STEADY.stop, 2), work) == []
