"""The real DeepSpeed, in float32, against plain PyTorch on one process."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from tests.conformance import CHECKS, Run, batches_of, uneven_data
from tests.engine import test_step_loss
from tests.harness import distributed
from tests.integration.large.deepspeed_cases import (
    LIMIT,
    OFFLOAD,
    assert_weights,
    every,
    rows,
    sgd,
    stages,
    subject,
    trained_alike,
    zero,
)
from tests.model.test_initialization import initialized
from tests.reference import Block, Tagger, assert_same, seeded, token_loss, windows


@pytest.mark.parametrize("check", CHECKS)
@every
@distributed(2)
def test_conformance(world, strategy, check, tmp_path):
    check(subject(world, strategy), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1},
        {"stage": 1, **OFFLOAD},
        {"stage": 2, "contiguous_gradients": False, "reduce_scatter": False},
        {"stage": 2, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "none"}},
        {"stage": 3},
    ],
    ids=str,
)
@distributed(2, 3)
def test_other_configs_and_three_processes(world, settings):
    uneven_data(subject(world, paceline.DeepSpeed({"zero_optimization": settings})), None)


@stages
@distributed(2)
def test_each_process_holds_its_share(world, stage):
    run = Run(subject(world, zero(stage)))
    run.train(run.steps(batches_of(6), 2))
    whole = sum(parameter.numel() for parameter in Tagger().parameters())
    assert sum(state["exp_avg"].numel() for state in run.optimizer.state.values()) == whole / 2
    large = run.model.blocks[0].up.weight
    assert large.numel() == (0 if stage == 3 else 128)


@distributed(2)
def test_stage_3_keeps_no_gathered_weight_for_the_backward_pass(world):
    run, kept = Run(subject(world, zero(3))), []

    def loss(batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            value = run.loss(batch)
        assert kept
        assert not [t for t in kept if t.shape in [(8, 16), (16, 8)]]
        return value

    run.engine.backward(loss, batches_of(3))
    assert F.linear is torch._C._nn.linear  # Other models keep torch's.


@every
@distributed(2)
def test_each_backward_adds_its_own_mean_and_one_that_fails_adds_nothing(world, strategy):
    batches, run = batches_of(18), Run(subject(world, strategy))

    def fails_second(batch):
        loss = run.loss(batch)
        if next(calls):
            loss.value.register_hook(lambda _: 1 / 0)
        return loss

    calls = iter([0, 1])
    run.engine.backward(run.loss, world.split(batches[:3]))
    with pytest.raises(ZeroDivisionError):
        run.engine.backward(fails_second, world.split(batches[:4]))
    run.engine.backward(run.loss, world.split(batches[3:4]))
    run.engine.step()
    plain = run.subject.plain_model()
    for step in (batches[:3], batches[3:4]):
        tokens, labels = (torch.cat(column) for column in zip(*step, strict=True))
        token_loss(plain(tokens), labels).backward()
    run.subject.optimizer(plain).step()
    run.assert_weights(plain.state_dict())


@pytest.mark.parametrize("strategy", [zero(1), zero(2), zero(2, **OFFLOAD)], ids=["1", "2", "cpu"])
@distributed(2)
def test_batches_may_reach_different_parameters(world, strategy):
    """And a head that no batch of a step reaches gets neither momentum nor decay."""

    def loss(heads, batch):
        return heads[len(batch) - 1](batch).square().mean()

    def step(*lengths):
        return [batch[:length] for batch, length in zip(rows(3), lengths, strict=False)]

    steps = [step(1, 2, 3), step(2, 1), step(3)]
    trained_alike(world, strategy, lambda: nn.ModuleList(Block() for _ in range(3)), loss, steps)


class Awkward(nn.Module):
    """Its method reads weights outside their modules, as attention does, and recomputes."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.shift = nn.Parameter(torch.randn(4, 8))
        self.attention = nn.MultiheadAttention(8, 2)
        self.frozen = Block().requires_grad_(False)
        self.block = Block()
        self.norm = nn.BatchNorm1d(8)
        self.unused = nn.Linear(8, 8)

    def score(self, batch):
        hidden = self.norm(batch * self.shift)
        hidden = self.frozen(self.attention(hidden, hidden, hidden)[0])
        hidden = checkpoint(self.block, hidden, use_reentrant=False)
        return (self.scale * hidden @ self.block.down.weight).square().mean()


@stages
@distributed(2)
def test_any_method_frozen_parts_and_several_optimizers(world, stage):
    def optimizers(model):
        groups = [{"params": model.block.parameters(), "lr": 0.01}, {"params": [model.scale]}]
        rest = nn.ModuleList([model.attention, model.frozen, model.norm, model.unused])
        adagrad = torch.optim.Adagrad([model.shift], initial_accumulator_value=0.1)
        return [torch.optim.NAdam(groups, eps=1e-2), sgd(rest), adagrad]

    trained_alike(world, zero(stage), Awkward, Awkward.score, windows(rows(8), 3), optimizers)


@pytest.mark.parametrize(
    ("first", "second"),
    [(zero(2), zero(2)), (zero(3), zero(3)), (zero(2), paceline.FSDP()), (paceline.DDP(), zero(3))],
    ids=["2-2", "3-3", "2-fsdp", "ddp-3"],
)
@distributed(2)
def test_each_loss_of_a_gan_passes_through_the_other_model(world, first, second):
    def build():
        return nn.ModuleList(nn.Sequential(Block(), Block()) for _ in range(2))

    def loss(pair, sign):
        return lambda batch: sign * pair[1](pair[0](batch)).tanh().mean()

    plain, pair = seeded(build, torch.float32), seeded(build, torch.float32)
    engines = [
        paceline.Engine(world, model, sgd(model), strategy=strategy)
        for model, strategy in zip(pair, (first, second), strict=True)
    ]
    optimizers = [sgd(model) for model in plain]
    for step in windows(rows(6), 3):
        for engine, optimizer, sign in zip(engines, optimizers, (1, -1), strict=True):
            engine.backward(loss(pair, sign), world.split(step))
            engine.step()
            plain.zero_grad()
            loss(plain, sign)(torch.cat(step)).backward()
            optimizer.step()
    for engine, model in zip(engines, plain, strict=True):
        assert_weights(world, engine, model)


@pytest.mark.parametrize("stage", [2, 3])
@distributed(2)
def test_a_teacher_needs_no_optimizer(world, stage):
    def build():
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    teacher, plain_teacher = seeded(build, torch.float32, 1), seeded(build, torch.float32, 1)
    engine = paceline.Engine(world, teacher, strategy=zero(stage))

    def loss(student, batch, teacher):
        with torch.no_grad():
            target = teacher(batch)
        return F.mse_loss(student(batch), target)

    student, plain = seeded(Block, torch.float32), seeded(Block, torch.float32)
    learning = paceline.Engine(world, student, sgd(student))
    learning.backward(lambda batch: loss(student, batch, teacher), world.split(rows(3)))
    learning.step()
    sum(loss(plain, batch, plain_teacher) / 3 for batch in rows(3)).backward()
    sgd(plain).step()
    assert_weights(world, learning, plain)
    with torch.no_grad():
        assert_same(
            world.gather(engine.predict(teacher, rows(3))), list(map(plain_teacher, rows(3))), LIMIT
        )
    assert_weights(world, engine, plain_teacher)


@stages
@distributed(2)
def test_a_group_may_be_added_and_a_parameter_frozen_later(world, stage):
    plain, model = seeded(Block, torch.float32), seeded(Block, torch.float32)
    theirs, optimizer = sgd(plain.up), sgd(model.up)
    engine = paceline.Engine(world, model, optimizer, strategy=zero(stage))
    for one, its in [(plain, theirs), (model, optimizer)]:
        its.add_param_group({"params": one.down.parameters(), "lr": 0.5})
        one.up.bias.requires_grad_(False)
    engine.backward(lambda batch: model(batch).square().mean(), world.split(rows(2)))
    engine.step()
    plain(torch.cat(rows(2))).square().mean().backward()
    theirs.step()
    assert_weights(world, engine, plain)


@distributed(2)
def test_dropout_draws_as_under_ddp(world):
    def weights(strategy):
        model = seeded(lambda: nn.Sequential(Block(), nn.Dropout(), Block()), torch.float32)
        engine = paceline.Engine(world, model, sgd(model), strategy=strategy)
        engine.backward(lambda batch: model(batch).square().mean(), world.split(rows(3)))
        engine.step()
        return engine.weights()

    assert_same(weights(zero(3)), weights(paceline.DDP()), LIMIT)


@stages
@distributed(2)
def test_reentrant_checkpoints(world, stage):
    def build():
        return nn.Sequential(Block(), Block(), Block())

    def loss(model, batch):
        hidden = checkpoint(model[1], model[0](batch), use_reentrant=True)
        return checkpoint(model[2], hidden, use_reentrant=True).square().mean()

    trained_alike(world, zero(stage), build, loss, windows(rows(8), 3))


class FlatteningLSTM(nn.LSTM):
    def flatten_parameters(self):
        """What cuDNN does: all weights move to one new buffer. It leaves freed ones alone."""
        weights = list(self.parameters())
        if all(weight.numel() for weight in weights):
            with torch.no_grad():
                flat = torch.cat([weight.reshape(-1) for weight in weights])
                for weight, part in zip(
                    weights, flat.split([w.numel() for w in weights]), strict=True
                ):
                    weight.data = part.view_as(weight)


@every
@distributed(2)
def test_an_lstm_that_flattens_its_weights(world, strategy):
    def loss(model, batch):
        model.flatten_parameters()
        return (model(batch)[0] - 1).square().mean()

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        trained_alike(
            world, strategy, lambda: FlatteningLSTM(8, 8), loss, list(windows(rows(6), 2))
        )


@stages
@distributed(2)
def test_init_weights_gives_the_values_of_ddp(world, stage):
    want, got = initialized(world.alone, paceline.DDP()), initialized(world, zero(stage))
    if world.is_main:
        assert_same(got, want, 0)


@stages
@distributed(2)
def test_a_loss_over_the_whole_step(world, stage):
    for with_head in (False, True):
        test_step_loss.assert_as_plain(world, zero(stage), with_head, torch.float32)
