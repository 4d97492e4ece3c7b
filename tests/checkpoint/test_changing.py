"""A run resumes with other settings where `skip` says so, and warns where it does not."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import paceline
from tests.checkpoint.states import Holder
from tests.checkpoint.test_unfinished_steps import STRATEGIES
from tests.harness import distributed
from tests.reference import assert_same

pytestmark = pytest.mark.filterwarnings("error")


class Halving:
    """A scheduler that is none of torch's."""

    def __init__(self, optimizer, every):
        self.optimizer, self.state = optimizer, {"every": every, "count": 0}

    def step(self):
        self.state["count"] += 1
        if self.state["count"] % self.state["every"] == 0:
            self.optimizer.param_groups[0]["lr"] /= 2

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


def cosine(length):
    return lambda optimizer: [schedules.CosineAnnealingLR(optimizer, length)]


def linear(length):
    return lambda optimizer: [schedules.LambdaLR(optimizer, lambda step: 1 - step / length)]


def warmed(length):
    def build(optimizer):
        parts = [schedules.LinearLR(optimizer, 0.5, total_iters=2), *cosine(length)(optimizer)]
        return [schedules.SequentialLR(optimizer, parts, [2])]

    return build


def several(optimizer):
    return [schedules.ExponentialLR(optimizer, 0.9), Halving(optimizer, 2)]


def one_cycle(length):
    return lambda optimizer: [schedules.OneCycleLR(optimizer, 0.2, length)]


def milestones(*steps):
    return lambda optimizer: [schedules.MultiStepLR(optimizer, steps)]


class Script:
    def __init__(self, schedule=lambda _: [], lr=0.1, halves_at=None, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).double()
        self.batches = list(torch.randn(18, 4, 8, dtype=torch.float64))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr, **settings)
        self.schedulers, self.halves_at = schedule(self.optimizer), halves_at

    def loss(self, batch):
        return self.model(batch).square().mean()

    def plain(self, start, stop, earlier=None, moments=True):
        """Plain PyTorch, which goes on from the weights of `earlier`."""
        if earlier is not None:
            self.model.load_state_dict(earlier.model.state_dict())
        if earlier is not None and moments:
            self.optimizer.step()
            for _ in range(start):
                [one.step() for one in self.schedulers]
            for ours, theirs in zip(
                self.model.parameters(), earlier.model.parameters(), strict=True
            ):
                self.optimizer.state[ours] = copy.deepcopy(earlier.optimizer.state[theirs])
        for index in range(start, stop):
            self.loss(torch.cat(self.batches[2 * index :][:2])).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            [one.step() for one in self.schedulers]
        return self

    def start(self, world, folder, strategy="DDP", per_step=2, **others):
        self.engine = paceline.Engine(
            world, self.model, self.optimizer, self.schedulers, strategy=STRATEGIES[strategy]
        )
        self.steps = paceline.Steps(world, self.batches, batches_per_step=per_step)
        state = {"net": self.engine, "data": self.steps} | others
        self.checkpoints = paceline.Checkpoints(world, folder, state)
        return self

    def load(self, *skip, step=None):
        self.checkpoints.load(step, skip=skip)
        return self

    def train(self, stop):
        for step in self.steps:
            if step.index == self.halves_at:
                self.optimizer.param_groups[0]["lr"] /= 2
            self.engine.backward(self.loss, step)
            self.engine.step()
            if step.index + 1 == stop:
                self.checkpoints.save(stop)
                self.checkpoints.wait()
                break
        return self.engine.weights()


CHANGES = {
    "rate": ({}, {"lr": 0.02, "betas": (0.8, 0.9)}, "group 0 lr: saved 0.1, script 0.02"),
    "tensor": ({"lr": torch.tensor(0.5)}, {"lr": torch.tensor(0.25)}, "saved 0.5, script 0.25"),
    "peak": ({"schedule": cosine(9)}, {"schedule": cosine(9), "lr": 0.02}, "initial_lr: saved 0.1"),
    "longer": ({"schedule": cosine(4)}, {"schedule": cosine(9)}, "T_max: saved 4, script 9"),
    "nested": ({"schedule": warmed(4)}, {"schedule": warmed(9)}, "T_max: saved 4, script 9"),
    "function": ({"schedule": linear(6)}, {"schedule": linear(12)}, "saved 0.05, script 0.075"),
    "cycle": ({"schedule": one_cycle(9)}, {"schedule": one_cycle(12)}, "saved 9, script 12"),
    "steps": ({"schedule": milestones(1)}, {"schedule": milestones(2, 5)}, "milestones: saved"),
    "swapped": ({"schedule": cosine(9)}, {"schedule": linear(10)}, None),
    "added": ({}, {"schedule": several}, None),
    "removed": ({"schedule": several}, {}, None),
}


def changed_run(world, folder, change, strategy):
    old, new, _ = copy.deepcopy(CHANGES[change])
    with warnings.catch_warnings(action="error"):
        Script(**old).start(world, folder).train(3)
        Script(**new).start(world, folder, strategy).load("net.settings").train(5)
        old, new, _ = copy.deepcopy(CHANGES[change])
        Script(**new).start(world, folder, strategy).load().train(7)
        weights = Script(**new).start(world, folder, strategy).load("net.settings").train(9)
    old, new, _ = copy.deepcopy(CHANGES[change])
    if world.is_main:
        expected = Script(**new).plain(3, 9, Script(**old).plain(0, 3))
        assert_same(weights, expected.model.state_dict(), 1e-6 if change == "tensor" else 1e-10)


@pytest.mark.parametrize("change", CHANGES)
def test_the_scripts_settings_go_on_from_the_saved_moments(alone, tmp_path, change):
    changed_run(alone, tmp_path, change, "DDP")


@pytest.mark.parametrize("strategy", STRATEGIES)
@distributed(2)
def test_they_do_so_under_every_strategy(world, tmp_path, strategy):
    changed_run(world, tmp_path, "nested", strategy)


@pytest.mark.parametrize("change", CHANGES)
def test_a_plain_load_names_what_it_replaces_and_the_skip(alone, tmp_path, change):
    old, new, shown = copy.deepcopy(CHANGES[change])
    Script(**old).start(alone, tmp_path).train(3)
    told = pytest.warns(UserWarning) if shown else pytest.raises(ValueError)
    with told as caught:
        script = Script(**new).start(alone, tmp_path).load()
    text = str(caught[0].message if shown else caught.value)
    assert "skip=['net.settings']" in text and (shown or "does not fit") in text
    if change == "longer":  # The saved length is still the one in force.
        script.train(4)
        with pytest.warns(UserWarning, match=shown):
            Script(**new).start(alone, tmp_path).load()


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("schedule", [lambda _: [], warmed(9), linear(9), one_cycle(9), several])
def test_an_unchanged_script_hears_nothing(alone, tmp_path, schedule, is_released):
    build = partial(Script, schedule, halves_at=1)
    first = build().start(alone, tmp_path / "a")
    first.train(3)
    if is_released:
        as_released(alone, tmp_path / "a", first)
    build().start(alone, tmp_path / "a").load().train(5)
    weights = build().start(alone, tmp_path / "a").load().train(7)
    assert_same(weights, build().start(alone, tmp_path / "b").train(7), 0)


def as_released(world, folder, script):
    state = script.engine.state_dict()
    del state["settings"], state["thawing"]
    checkpoints = paceline.Checkpoints(world, folder, {"net": Holder(state), "data": script.steps})
    checkpoints.save(3)
    checkpoints.wait()


def test_a_released_checkpoint_warns_and_changes_too(alone, tmp_path):
    first = Script(cosine(4)).start(alone, tmp_path)
    first.train(3)
    as_released(alone, tmp_path, first)
    with pytest.warns(UserWarning, match="T_max: saved 4, script 9"):
        Script(cosine(9)).start(alone, tmp_path).load()
    weights = Script(cosine(9)).start(alone, tmp_path).load("net.settings").train(6)
    expected = Script(cosine(9)).plain(3, 6, Script(cosine(4)).plain(0, 3))
    assert_same(weights, expected.model.state_dict())


@pytest.mark.parametrize("strategy", STRATEGIES)
@distributed(2)
def test_without_the_optimizer_only_the_weights_load(world, tmp_path, strategy):
    Script(several).start(world, tmp_path).train(3)
    with warnings.catch_warnings(action="error"):
        Script(cosine(9), 0.02).start(world, tmp_path, strategy).load("net.optimizer").train(5)
        weights = Script(cosine(9), 0.02).start(world, tmp_path).load("net.settings").train(7)
    if world.is_main:
        expected = Script(cosine(9), 0.02).plain(3, 7, Script(several).plain(0, 3), moments=False)
        assert_same(weights, expected.model.state_dict())


def test_a_new_global_batch_goes_on_from_the_position(alone, tmp_path):
    Script().start(alone, tmp_path).train(3)
    with pytest.raises(ValueError, match=r"skip=\['data.settings'\]"):
        Script().start(alone, tmp_path, per_step=4).load()
    Script().start(alone, tmp_path, per_step=4).load("data.settings").train(4)
    weights = Script().start(alone, tmp_path, per_step=4).load().train(5)
    expected = Script().plain(0, 3)
    for start in (6, 10):
        expected.loss(torch.cat(expected.batches[start : start + 4])).backward()
        expected.optimizer.step(), expected.optimizer.zero_grad()
    assert_same(weights, expected.model.state_dict())


def test_going_back_in_one_process(alone, tmp_path):
    script = Script().start(alone, tmp_path / "a")
    script.train(3), script.train(5)
    script.optimizer.param_groups[0]["lr"] = 0.02
    expected = Script(lr=0.02).plain(3, 6, Script().plain(0, 3))
    assert_same(script.load("net.settings", step=3).train(6), expected.model.state_dict())

    script = Script(cosine(9)).start(alone, tmp_path / "b")
    script.train(3), script.train(5)
    expected = Script(cosine(9)).plain(0, 6)
    assert_same(script.load("net.settings", step=3).train(6), expected.model.state_dict())
    script.optimizer.param_groups[0]["lr"] = 0.02
    with pytest.raises(ValueError, match="cannot be wound back"):
        script.load("net.settings")
    assert script.optimizer.param_groups[0]["lr"] == 0.02


def test_a_scheduler_that_the_script_steps_is_compared_too(alone, tmp_path):
    def start(length):
        script = Script()
        return script.start(alone, tmp_path, decay=cosine(length)(script.optimizer)[0])

    start(4).train(3)
    start(4).load()
    with pytest.warns(UserWarning, match=r"(?s)decay, T_max: saved 4, script 9.*skip=\['decay'\]"):
        start(9).load()


def test_a_skipped_name_stays_and_need_not_be_saved(alone, tmp_path):
    expected = Script().start(alone, tmp_path).train(3)
    script = Script().start(alone, tmp_path, per_step=3, new=(new := Holder(7))).load("data", "new")
    assert (next(iter(script.steps)).index, new.state) == (0, 7)
    assert_same(script.engine.weights(), expected, 0)


@pytest.mark.parametrize(
    ("options", "skip", "message"),
    [
        ({}, ["engine.settings"], r"'engine.settings', which is not one of \['net', 'net.sett"),
        ({}, "net", r"give a list of names, as in skip=\['net'\]"),
        ({"schedule": one_cycle(2)}, ["net.settings"], "made 3 updates.*OneCycleLR fails"),
        ({"amsgrad": True}, ["net.settings"], r"(?s)amsgrad=True needs.*'net.optimizer'"),
    ],
)
def test_a_refusal_changes_nothing(alone, tmp_path, options, skip, message):
    Script().start(alone, tmp_path).train(3)
    script = Script(**options).start(alone, tmp_path)
    before = copy.deepcopy(script.engine.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        script.checkpoints.load(skip=skip)
    after = script.engine.state_dict()
    assert_same(after.pop("model"), before.pop("model"), 0)
    assert after == before


def test_added_groups_must_be_the_scripts_too(alone, tmp_path):
    def build(added):
        script = Script()
        script.optimizer = torch.optim.AdamW(script.model[0].parameters(), 0.1)
        script.start(alone, tmp_path).load(*[] if added is None else ["net"])
        if added:
            script.optimizer.add_param_group({"params": script.model[1].parameters(), "lr": added})
        return script

    build(0.3).train(3)
    with pytest.raises(ValueError, match="must add the run's groups before"):
        build(0).load("net.settings")
    groups = build(0.05).load("net.settings").optimizer.param_groups
    assert [group["lr"] for group in groups] == [0.1, 0.05]


@distributed(2)
def test_every_process_must_skip_the_same(world, tmp_path):
    with pytest.raises(ValueError, match=r"skip=\[\], and process 1 skip=\['net'\]"):
        Script().start(world, tmp_path).load(*["net"] * world.rank)


def test_what_an_optimizer_counts_in_its_groups_is_no_setting(alone, tmp_path):
    class Counting(torch.optim.Optimizer):
        def __init__(self, parameters, lr, decay):
            super().__init__(parameters, {"lr": lr, "decay": decay, "k": 0})

        def step(self):
            [group] = self.param_groups
            group.update(k=group["k"] + 1, step=group.get("step", 0) + 1)

    for lr, decay in (0.1, 0.5), (0.2, 0.6):
        optimizer = Counting((model := nn.Linear(1, 1)).parameters(), lr, decay)
        engine = paceline.Engine(alone, model, optimizer)
        checkpoints = paceline.Checkpoints(alone, tmp_path, {"engine": engine})
        step = checkpoints.load(skip=["engine.settings"]) or 0
        engine.backward(lambda batch, model=model: model(batch).sum(), [torch.ones(1, 1)])
        engine.step()
        checkpoints.save(step + 1)
        checkpoints.wait()
        del checkpoints
    assert optimizer.param_groups[0].items() >= {"lr": 0.2, "decay": 0.6, "k": 2, "step": 2}.items()
