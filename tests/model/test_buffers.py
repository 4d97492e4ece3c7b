"""Buffers that a loss function or `predict` writes to, against a plain loop."""

import copy
import itertools
import warnings

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.optim.swa_utils import update_bn

from paceline import DDP, Checkpoints, Engine, Loss
from tests.engine.test_exactness import assert_weights, both, compare, energy, features, steps_of
from tests.harness import distributed, run
from tests.reference import WIDTH, Block, assert_same, seeded, windows


def normed():
    return nn.Sequential(Block(), nn.BatchNorm1d(WIDTH), Block(), nn.BatchNorm1d(WIDTH))


def assert_buffers(model, plain):
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


def twice_with_momentum_zero(model, batch):
    first = model(batch)
    model[1].momentum = 0.0
    second = model(batch + 1)
    model[1].momentum = 0.1
    return (first.tanh() + second.sin()).mean()


@both
@distributed(2)
def test_a_second_pass_with_momentum_zero(world, strategy):
    compare(world, strategy, normed, twice_with_momentum_zero, features(4, 3, 5, 6, 3, 4), 5)


@pytest.mark.parametrize("bitwise", [False, True])
@distributed(3, fresh=True)  # The runs travel with the totals only for a group's first model.
def test_steps_that_grow_and_shrink(world, bitwise):
    plain, model = seeded(normed), seeded(normed)
    plain[3].momentum = model[3].momentum = None
    engine = Engine(world, model, bitwise=bitwise)
    for count in 2, 2, 1, 7, 4, 7, 8:
        window = features(*range(3, 3 + count))
        for batch in window:
            twice_with_momentum_zero(plain, batch)
        step = next(iter(steps_of(world, window, count)))
        engine.backward(lambda batch: twice_with_momentum_zero(model, batch), step)
        assert_buffers(model, plain)


ACTIONS = st.tuples(st.integers(0, 1), st.sampled_from([0.0, 0.1, 0.6, 1.0, None, None, "reset"]))


@settings(max_examples=25)
@given(
    scripts=st.lists(st.lists(ACTIONS, max_size=5), min_size=1, max_size=8),
    per_step=st.integers(1, 7),
    processes=st.integers(2, 3),
    in_predict=st.booleans(),
)
def test_any_order_of_momenta_and_resets(scripts, per_step, processes, in_predict):
    batches = list(zip(features(*[3] * len(scripts)), scripts, strict=True))

    def act(model, batch):
        values, script = batch
        for number, action in script:
            layer = model[1 + 2 * number].train()
            if action == "reset":
                layer.reset_running_stats()
                continue
            layer.momentum = action
            with torch.no_grad():
                values = layer(values).exp()
        return model[0](values).mean()

    def check(world):
        plain, model = seeded(normed), seeded(normed)
        engine = Engine(world, model)
        for window in windows(batches, per_step):
            for batch in window:
                act(plain, batch)
            if in_predict:
                list(engine.predict(lambda batch: act(model, batch), window))
                assert_weights(world, engine, plain)
            else:
                engine.backward(lambda batch: Loss(act(model, batch), 1), world.split(window))
            assert_buffers(model, plain)

    run(processes, check)


@both
@pytest.mark.parametrize("count", [1, 7])
@distributed(2, 3)
def test_recalibrating_in_predict_is_update_bn(world, strategy, count):
    plain, model, batches = seeded(normed), seeded(normed), features(*range(2, 2 + count))
    engine = Engine(world, model, strategy=strategy)
    list(engine.predict(lambda batch: model.train()(batch), features(3)))
    update_bn(batches, plain)
    for layer in model[1::2]:
        layer.reset_running_stats()
        layer.momentum = None
    list(engine.predict(lambda batch: model.train()(batch), batches))
    if count >= world.size:
        assert_buffers(model, plain)
    assert_weights(world, engine, plain)


@distributed(2)
def test_a_save_has_the_statistics_of_a_loop_that_never_ran_out(world, tmp_path):
    plain, model, batches = seeded(normed), seeded(normed), features(3, 4, 5, 6)
    engine = Engine(world, model)
    loop = engine.predict(lambda batch: model.train()(batch), batches)
    list(itertools.islice(loop, 2))
    checkpoints = Checkpoints(world, tmp_path, {"engine": engine})
    checkpoints.save(0), checkpoints.load()
    for batch in batches:
        plain(batch)
    assert_buffers(model, plain)


@distributed(2)
def test_a_predict_that_outlives_another_call_warns_of_its_writes(world):
    model = seeded(normed)
    engine = Engine(world, model)
    loop = engine.predict(lambda batch: model.train()(batch), features(3, 4))
    engine.weights()
    with pytest.warns(UserWarning, match="1.num_batches_tracked.*Run the loop to its end"):
        list(loop)


@distributed(2)
def test_layers_keep_no_trace_and_may_be_copied_in_a_step(world):
    model, copies = seeded(normed), []
    before = set(vars(model[1]))

    def loss(batch):
        copies.append(copy.deepcopy(model[1]))
        copies[-1].momentum = 0.5
        copies[-1](batch), copies[-1].reset_running_stats()
        return energy(model, batch)

    Engine(world, model).backward(loss, features(3))
    assert set(vars(model[1])) == before and not model[1]._forward_pre_hooks
    assert model[1].num_batches_tracked == 2


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("state", torch.zeros(()))
        self.register_buffer("mask", torch.ones(40, 40).tril())

    def forward(self, batch):
        with torch.no_grad():
            self.write(self, batch)
        return super().forward(batch)


DIFFERENT = {
    "counter": lambda self, batch: self.state.add_(1),
    "counter through data": lambda self, batch: self.state.data.add_(1),
    "replaced counter": lambda self, batch: setattr(self, "state", self.state + 1),
    "moving average": lambda self, batch: self.state.data.lerp_(batch.mean(), 0.1),
    "last batch": lambda self, batch: self.state.copy_(batch.mean()),
}
ALIKE = {
    "constant": lambda self, batch: None,
    "flag": lambda self, batch: self.state or self.state.fill_(1),
    "from the weights": lambda self, batch: self.state.copy_(self.up.weight.abs().max()),
    "through data": lambda self, batch: self.state.data.copy_(self.up.weight.sum()),
    "replaced": lambda self, batch: setattr(
        self, "state", self.up.weight.sum().to(self.state.dtype)
    ),
    "one batch of a step": lambda self, batch: len(batch) == 3 and self.state.add_(batch.sum()),
}


def warnings_of(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    return [str(one.message) for one in caught if "buffers" in str(one.message)]


def train(world, build, per_step, strategy=DDP()):  # noqa: B008
    model = seeded(build)
    engine = Engine(world, model, torch.optim.SGD(model.parameters(), 0.1), strategy=strategy)
    for step in steps_of(world, features(*[2] * 3 * per_step), per_step):
        engine.backward(lambda batch: energy(model, batch), step)
        engine.step()
    engine.weights()


@pytest.mark.parametrize("per_step", [2, 4])
@distributed(2)
def test_a_buffer_that_differs_from_one_processes_is_named_once(world, per_step):
    for name, write in DIFFERENT.items():
        found = warnings_of(lambda: train(world, lambda: Writing(write), per_step))  # noqa: B023
        assert len(found) == world.is_main, name
        assert all("buffers state." in one and "outside the function" in one for one in found)
        assert not warnings_of(lambda: train(world, lambda: Writing(write), 1)), name  # noqa: B023


@pytest.mark.parametrize("per_step", [2, 4])
@distributed(2)
def test_a_buffer_that_comes_out_as_on_one_process_is_not(world, per_step):
    batches = features(*[2, 3, 2, 2][:per_step] * 4)
    for name, write in ALIKE.items():
        if name == "one batch of a step" and world.device.type != "cpu":
            continue  # A GPU's evidence comes too late to choose the rank, so it warns.
        with warnings.catch_warnings(action="error", category=UserWarning):
            compare(world, DDP(), lambda: Writing(write), energy, batches, per_step)  # noqa: B023


@both
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@distributed(2)
def test_spectral_norm_warns_although_the_ranks_agree(world, strategy, norm):
    def build():
        return nn.Sequential(Block(), Block(), norm(nn.Linear(WIDTH, WIDTH)))

    found = warnings_of(lambda: train(world, build, 2, strategy))
    assert ["_u" in one and "spectral norm" in one for one in found] == [True] * world.is_main


@distributed(2)
def test_the_cure_for_spectral_norm_is_exact(world):
    def weights(group):
        model = seeded(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))
        engine = Engine(group, model, torch.optim.SGD(model.parameters(), 0.1))
        for step in steps_of(group, features(*[2] * 8), 4):
            model.train()(features(1)[0].to(group.device))
            engine.backward(lambda batch: energy(model.eval(), batch), step)
            engine.step()
        return model.state_dict()

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same(weights(world), weights(world.alone))


@both
@distributed(2)
def test_buffers_that_predict_writes(world, strategy):
    batches = features(2, 3, 2, 2, 2)

    def predict(write):
        model = seeded(lambda: Writing(write))
        engine = Engine(world, model, strategy=strategy)
        list(engine.predict(model, batches))
        engine.weights()
        assert len(set(world.gather([model.state.item()]))) == 1
        return model.state

    for name, write in DIFFERENT.items():
        found = warnings_of(lambda: predict(write))  # noqa: B023
        assert ["predict changes the buffers state." in one for one in found] == [True] * len(found)
        assert len(found) == world.is_main, name
    for write in ALIKE.values():
        plain = seeded(lambda: Writing(write))  # noqa: B023
        for batch in batches:
            plain(batch)
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert_same(predict(write), plain.state)
