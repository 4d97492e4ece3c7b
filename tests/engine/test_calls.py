"""What the engine's calls return, and how they handle precision, skips and bad input."""

import math
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import paceline
from paceline import DDP, FSDP, Engine, Loss
from paceline.engine.loss import count_samples
from paceline.model.precision import check_precision
from paceline.optim.update import MOST_SKIPS
from tests.engine.test_exactness import both, energy, features, generator, steps_of
from tests.harness import distributed
from tests.reference import WIDTH, Block, assert_same, seeded


def trained(world, strategy=DDP(), dtype=torch.float64, build=Block, **options):  # noqa: B008
    model = seeded(build, dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return model, Engine(world, model, optimizer, strategy=strategy, **options)


@both
@distributed(1, 2)
def test_the_result_describes_the_whole_step(world, strategy):
    batches, plain = features(2, 3, 4), seeded(Block)
    model, engine = trained(world, strategy)

    def loss(batch):
        return Loss(energy(model, batch), output={"hidden": model(batch)})

    result = engine.backward(loss, next(iter(steps_of(world, batches, 3))))
    assert result.weight == 9
    assert_same(result.loss, energy(plain, torch.cat(batches)).detach())
    assert_same(world.gather(result.outputs), [{"hidden": plain(batch)} for batch in batches])


@both
@distributed(1, 2)
def test_a_step_without_weight_changes_nothing(world, strategy):
    model, engine = trained(world, strategy)
    result = engine.backward(lambda _: Loss(torch.tensor(math.nan), 0), world.split(features(2, 2)))
    assert all(parameter.grad is None for parameter in model.parameters())
    update = engine.step()
    assert (result.loss, result.weight, update.grad_norm, update.skipped) == (0, 0, 0, False)


@both
@distributed(1, 2)
def test_bf16_keeps_float32_master_weights(world, strategy):
    model = nn.Linear(1, 2, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    engine = Engine(world, model, optimizer, strategy=strategy, precision="bf16")
    for step in paceline.Steps(world, [torch.ones(1, 1)] * 200, batches_per_step=2):
        result = engine.backward(lambda x: Loss(model(x).sum(), output=model(x).dtype), step)
        engine.step()
    assert result.outputs[0] == torch.bfloat16
    if weights := engine.weights():
        assert_same(weights["weight"], torch.full((2, 1), 0.99), 1e-5)


def test_a_gpu_that_only_emulates_bf16_is_warned_of():
    emulates = mock.patch(
        "torch.cuda.is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    with emulates, pytest.warns(UserWarning, match="only emulates bfloat16") as caught:
        for precision in ("bf16", "fp16", "fp8-emulated"):
            check_precision(precision, torch.device("cuda"))
    assert len(caught) == 1


@distributed(2)
def test_each_engine_keeps_its_own_settings(world):
    batches = [batch.float() for batch in features(2, 3)]
    teacher = seeded(Block, torch.float32, seed=3).requires_grad_(False)
    Engine(world, teacher)
    pairs = [trained(world, dtype=torch.float32, precision=kind) for kind in ("bf16", None)]
    for (model, engine), mixed in zip(pairs, (True, False), strict=True):
        plain = seeded(Block, torch.float32).to(world.device)
        for batch in batches:
            with torch.autocast(world.device.type, torch.bfloat16, enabled=mixed):
                loss = energy(plain, teacher(batch.to(world.device)))
            (loss * len(batch) / 5).backward()
        engine.backward(lambda x, model=model: energy(model, teacher(x)), world.split(batches))
        assert_same(model.up.weight.grad, plain.up.weight.grad, 2e-3 if mixed else 1e-6)
    assert not torch.allclose(*(model.up.weight.grad for model, _ in pairs), rtol=0, atol=1e-5)


@both
@distributed(1, 2)
def test_fp16_skips_an_infinite_gradient_everywhere_and_lowers_the_scale(world, strategy):
    model, engine = trained(world, strategy, torch.float32, precision="fp16", clip_norm=0.1)
    plain, batches = seeded(Block, torch.float32), [x.float() / 4 for x in features(2, 3, 2, 3)]
    before = engine.weights()

    def step(factors):
        mine = world.split(list(zip(batches, factors, strict=True)))
        engine.backward(lambda pair: energy(model, pair[0]) * pair[1], mine)
        return engine.step()

    with pytest.warns(RuntimeWarning, match="skipped"):
        assert step([1, 1, 1, math.inf]).skipped
    assert engine.state_dict()["loss_scale"]["scale"] == 2**15
    assert_same(engine.weights(), before, 0)
    update = step([1, 1, 1, 1])
    energy(plain, torch.cat(batches)).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    torch.optim.SGD(plain.parameters(), 0.01).step()
    assert update.grad_norm.item() == pytest.approx(norm.item(), rel=1e-2)
    assert_same(engine.weights(), dict(plain.state_dict()) if world.is_main else {}, 1e-5)


@both
@distributed(2)
def test_a_gradient_spoilt_on_one_process_skips_all_and_many_skips_raise(world, strategy):
    model, engine = trained(world, strategy)
    skips = 0
    with pytest.warns(RuntimeWarning), pytest.raises(FloatingPointError, match="all skipped"):
        for _ in range(MOST_SKIPS):
            engine.backward(lambda batch: energy(model, batch), features(2))
            if not world.is_main:
                model.up.bias.grad.mul_(math.nan)
            skips += engine.step().skipped
    assert skips == MOST_SKIPS - 1


@distributed(2)
def test_only_an_optimizer_left_unset_is_made_faster(world):
    for options, fused in ({}, True), ({"foreach": True}, None), ({"fused": False}, False):
        model = Block()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        Engine(world, model, optimizer)
        assert optimizer.param_groups[0]["fused"] is fused


@distributed(2)
def test_reduction_begins_before_the_backward_pass_ends(world):
    model, engine = trained(world, DDP(bucket_mb=0.0005), build=generator)
    started = []

    def loss(batch):
        hidden = model[0](batch)
        hidden.register_hook(lambda _: started.append(engine._backend._reducer._started))
        return energy(model[1:], hidden)

    engine.backward(loss, features(2, 2))
    assert started[0] == 0 < started[1], "only the step's last batch sends"


@both
@distributed(2, 3)
def test_sampling_in_predict_follows_the_batch(world, strategy):
    def sampled(group):
        paceline.seed(group, 2)
        model, engine = trained(group, strategy)

        def sample(batch):
            return (
                model(batch).sum().item(),
                torch.rand(()).item(),
                np.random.rand(),
                random.random(),
            )

        return [group.gather(engine.predict(sample, features(2) * 5)) for _ in range(2)]

    first, second = found = sampled(world)
    assert found == sampled(world.alone)
    assert len({draw for row in first + second for draw in row[1:]}) == 30


@pytest.mark.parametrize("lengths", [(3, 1), (0, 2)])
@both
@distributed(2)
def test_predicting_on_own_streams_of_unequal_length(world, strategy, lengths):
    model, engine = trained(world, strategy, build=generator)
    mine, plain = features(*[2 + world.rank] * lengths[world.rank]), seeded(generator).eval()
    assert_same(list(engine.predict(model, iter(mine), reading="own")), [plain(x) for x in mine])


@distributed(1)
def test_modes_come_back_however_predict_ends(world):
    class Merging(Block):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    for last in (Block, Merging):
        model = nn.Sequential(Block().eval(), last()).double()
        engine, modes = Engine(world, model), [module.training for module in model.modules()]

        def look(_, model=model):
            return torch.is_grad_enabled(), model[1].up.training, getattr(model[1], "merged", True)

        abandoned = engine.predict(look, [1, 2])
        assert next(abandoned) == (False, False, True)
        with pytest.raises(ZeroDivisionError):
            list(engine.predict(lambda _: 1 / 0, [1]))
        assert [module.training for module in model.modules()] == modes
        assert torch.is_grad_enabled() and not getattr(model[1], "merged", False)


@both
@distributed(2)
def test_an_error_on_all_processes_leaves_the_engine_usable(world, strategy):
    (model, engine), plain = trained(world, strategy, build=generator), seeded(generator)

    def failing(batch):
        return energy(model, batch) if len(batch) == 2 else (model(batch), 1 / 0)

    with pytest.raises(ZeroDivisionError):
        engine.backward(failing, features(2, 3))
    engine.backward(lambda batch: energy(model, batch), features(4))
    energy(plain, *features(4)).backward()
    gradient = model[0].up.weight.grad
    assert_same(getattr(gradient, "full_tensor", gradient.clone)(), plain[0].up.weight.grad)


@dataclass
class Pairs:
    inputs: torch.Tensor
    names: list


FOUR = torch.zeros(4, 3)


@pytest.mark.parametrize(
    "batch",
    [
        FOUR,
        [FOUR, torch.zeros(4)],
        {"x": FOUR, "text": list("abcd"), "epoch": 3, "scale": torch.tensor(1.0)},
        ([FOUR, FOUR], np.zeros(4)),
        ((FOUR,) * 4, tuple({"boxes": torch.zeros(n, 4)} for n in range(4))),
        [{"boxes": torch.zeros(n, 4)} for n in range(4)],
        ["a", "b", "c", "d"],
        Pairs(FOUR, [1, 2, 3, 4]),
    ],
)
def test_counting_samples(batch):
    assert count_samples(batch) == 4


@pytest.mark.parametrize("batch", [7, [FOUR, torch.zeros(5)], {"views": [FOUR, FOUR]}, {}])
def test_an_unclear_count_is_refused(batch):
    with pytest.raises(ValueError, match=r"unclear. Return paceline.Loss"):
        count_samples(batch)


@pytest.mark.parametrize(
    ("loss", "error", "words"),
    [
        (lambda y: y.mean(1), ValueError, r"shape \(2,\).*mean"),
        (lambda y: 0.5, TypeError, "is a float"),
        (lambda y: y.mean().detach(), ValueError, "does not depend"),
        (lambda y: Loss(y.mean(), -1), ValueError, "weight=-1"),
        (lambda y: Loss(y.mean(), math.nan), ValueError, "weight=nan"),
        (lambda y: Loss(y.mean(), torch.ones(2)), ValueError, "weight=tensor"),
    ],
)
@distributed(2)
def test_bad_losses(world, loss, error, words):
    model, engine = trained(world)
    with pytest.raises(error, match=words):
        engine.backward(lambda batch: loss(model(batch)), features(2))


@distributed(2)
def test_bad_calls(world):
    model, engine = trained(world)
    with pytest.raises(RuntimeError, match=r"step\(\) came before backward\(\)"):
        engine.step()
    with pytest.raises(RuntimeError, match="needs an optimizer"):
        Engine(world, Block()).step()
    with pytest.raises(ValueError, match=r"dealt over processes \[\d\].*\[0, 1\]"):
        engine.backward(model, next(iter(steps_of(world.alone, features(2), 1))))
    with pytest.raises(TypeError, match="function of a batch, not a Tensor"):
        engine.backward(torch.ones(()), features(2))
    with pytest.raises(TypeError, match=r"pass \[batch\]"):
        engine.backward(model, *features(2))
    with pytest.raises(ValueError, match="no batch on any process"):
        engine.backward(model, [])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def plateau(model):
    optimizer = sgd(model)
    return {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda _: {"optimizer": sgd(Block())}, r"shape \(16, 8\) that is not the model's"),
        (lambda m: {"optimizer": [sgd(m), sgd(m)]}, "up.weight would be updated twice"),
        (lambda _: {"optimizer": "adam"}, "optimizer is a str"),
        (lambda m: {"scheduler": torch.optim.lr_scheduler.StepLR(sgd(m), 1)}, "was not given"),
        (plateau, "step it yourself"),
        (lambda _: {"precision": "float16"}, "precision='float16': use 'bf16', 'fp16'"),
        (lambda m: {"optimizer": sgd(m.bfloat16()), "precision": "bf16"}, r"model.float\(\)"),
        (lambda m: {"optimizer": sgd(m), "clip_norm": 0}, "clip_norm=0"),
        (lambda _: {"strategy": FSDP}, r"paceline.FSDP\(...\)"),
    ],
)
@distributed(1)
def test_bad_settings(world, options, words):
    model = Block()
    with pytest.raises((TypeError, ValueError), match=words):
        Engine(world, model, **options(model))


@distributed(3)
def test_models_that_differ_between_processes_are_refused(world):
    with pytest.raises(ValueError, match=r"process 2.\n  weight: \(8, 8\) .* and \(9, 8\)"):
        Engine(world, nn.Linear(WIDTH, WIDTH + (world.rank == 2)))
