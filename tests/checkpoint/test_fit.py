"""A checkpoint that does not fit is refused, with both sides shown and nothing changed."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as schedulers

from paceline import Checkpoints, Engine
from tests.checkpoint.states import (
    Holder,
    Tied,
    assert_same,
    load,
    save,
    train,
    training_state,
    whole,
)
from tests.harness import distributed


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def renamed():
    model = Tied()
    model.valve = model._modules.pop("gate")
    return model


def stepped(kind, *arguments):
    return kind(adamw(Tied()), *arguments)


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("model", lambda: Tied(6), r"\['embed.weight'\] is .* \(7, 5\) in the .* \(7, 6\) in this"),
        ("model", renamed, r"checkpoint: 'gate.weight', 'gate.bias'\n.* run: 'valve.weight'"),
        ("model", lambda: Tied().to("meta"), "on the meta device"),
        ("optimizer", lambda: adamw(Tied(6)), r"'exp_avg'\] has shape \(7, 5\) .* has \(7, 6\)"),
        ("optimizer", lambda: adamw(Tied().gate), r"\[5\] parameters in the checkpoint.* \[2\]"),
        (
            "optimizer",
            lambda: torch.optim.SGD(Tied().parameters()),
            r"(?s)SGD.*'betas'.*'momentum'",
        ),
        ("scheduler", lambda: stepped(torch.optim.lr_scheduler.StepLR, 3), r"(?s)'milest.*'step_s"),
        ("ema", Holder, "holds 'model', 'optimizer', 'scheduler', 'first', but not 'ema'"),
    ],
)
def test_refusal_comes_before_any_change(alone, tmp_path, name, make, words):
    save(alone, tmp_path, **training_state(alone, 1, updates=1), first=nn.Linear(2, 2))
    state = {"first": nn.Linear(2, 2), name: make()}
    watched = {"first": state["first"]} if "meta" in words else state
    before = whole(watched), random.random() and random.getstate()
    with pytest.raises(ValueError, match=words) as refusal:
        load(alone, tmp_path, **state)
    assert "step-00000000 does not fit" in str(refusal.value)
    assert_same((whole(watched), random.getstate()), before)


@distributed(2)
def test_one_process_s_misfit_stops_all(world, tmp_path):
    save(world, tmp_path, model=Tied())
    before = whole({"model": (model := Tied(5 + world.rank))})
    with pytest.raises(ValueError, match="does not fit"):
        load(world, tmp_path, model=model)
    assert_same(whole({"model": model}), before)


def test_two_tensors_do_not_load_into_one(alone, tmp_path):
    untied = Tied()
    untied.head.weight = nn.Parameter(torch.ones(7, 5))
    save(alone, tmp_path, model=untied)
    with pytest.raises(ValueError, match=r"embed.weight.* and .*head.weight.* tied in this run"):
        load(alone, tmp_path, model=Tied())


def test_weights_alone_load_into_an_untied_model_of_another_precision(alone, tmp_path):
    save(alone, tmp_path, **(state := training_state(alone, 1, updates=1)))
    model = Tied().bfloat16()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    load(alone, tmp_path, model=model)
    assert_same(model.state_dict(), state["model"].cpu().bfloat16().state_dict())


@distributed(2)
def test_wrappers_do_not_change_the_keys(world, tmp_path):
    def compiled(model):
        return torch.compile(model, backend="eager")

    def in_part(model):
        model.gate = compiled(model.gate)
        return model

    def nested(model):
        holder = Holder()
        holder.state_dict, holder.load_state_dict = model.state_dict, model.load_state_dict
        return holder

    wrappers = [
        lambda model: model,
        compiled,
        in_part,
        lambda model: compiled(DistributedDataParallel(model)),
        lambda model: nested(compiled(model)),
    ]
    for saving, loading in zip(wrappers, wrappers[1:] + wrappers[:1], strict=True):
        torch.manual_seed(0)
        old, new = Tied().to(world.device), Tied().to(world.device)
        save(world, tmp_path, model=saving(old))
        load(world, tmp_path, model=loading(new))
        assert_same(list(new.state_dict().values()), list(old.state_dict().values()))


def test_modules_that_read_versions_have_extra_state_or_are_lazy(alone, tmp_path):
    class Noting(nn.Module):
        notes = torch.ones(0)

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, notes):
            self.notes = notes

    def build():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), nn.LazyLinear(3), Noting())

    old, new = build(), build()
    old[1](torch.ones(2))
    old[2].notes = torch.arange(4)
    save(alone, tmp_path, model=old)
    load(alone, tmp_path, model=new)
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("kind", ["Adafactor", "LBFGS", "NAdam", "RMSprop", "SGD"])
def test_torch_s_optimizers_resume(alone, tmp_path, kind):
    def update(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.ones(3)).cos().sum()).backward()
            return loss

        optimizer.step(closure)

    old, new = (
        {"model": model, "optimizer": getattr(torch.optim, kind)(model.parameters(), lr=0.01)}
        for model in (nn.Linear(3, 2), nn.Linear(3, 2))
    )
    update(**old)
    save(alone, tmp_path, **old)
    load(alone, tmp_path, **new)
    update(**old)
    update(**new)
    assert_same(whole(new), whole(old))


@pytest.mark.parametrize("sharded", [False, True])
@distributed(2)
def test_going_back_fills_an_optimizer_s_moments_where_they_are(world, tmp_path, sharded):
    state = training_state(world, 1, sharded=sharded, updates=1)
    save(world, tmp_path, **state)
    saved, weight = whole(state), state["model"].gate.weight
    train(world, state, 1)
    moment = state["optimizer"].state[weight]["exp_avg"]
    load(world, tmp_path, **state)
    assert_same(whole(state), saved)
    assert state["optimizer"].state[weight]["exp_avg"] is moment


def test_an_object_s_own_tensors_are_replaced_and_not_overwritten(alone, tmp_path):
    save(alone, tmp_path, it=Holder({"grown": torch.ones(3), "best": torch.ones(2)}))
    borrowed = torch.zeros(2)
    load(alone, tmp_path, it=(holder := Holder({"grown": torch.ones(0), "best": borrowed})))
    assert_same(holder.state, {"grown": torch.ones(3), "best": torch.ones(2)})
    assert not borrowed.any()


def test_an_object_may_plan_its_own_load(alone, tmp_path):
    live = torch.zeros(2, 3).T

    class Planning(Holder):
        def _plan_load(self, saved):
            assert saved["new"].is_meta
            del saved["dropped"]
            saved["filled"], saved["moved"] = live, saved.pop("new")
            return saved

    filled = torch.arange(6.0).view(3, 2)
    stored = {"filled": filled, "new": torch.ones(1), "dropped": torch.ones(1), "count": 4}
    save(alone, tmp_path, it=Holder(stored))
    load(alone, tmp_path, it=(planning := Planning()))
    assert_same(planning.state, {"filled": filled, "count": 4, "moved": torch.ones(1)})
    assert planning.state["filled"] is live


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"keep": 0}, ValueError, "keep=0"),
        ({"keep": 1.5}, TypeError, "keep=1.5"),
        ({"state": [Holder()]}, TypeError, "must map names to objects"),
        ({"state": {"model": {"weight": 1}}}, TypeError, r"state\['model'\] is a dict"),
        ({"folder": ""}, ValueError, "give the path of a folder"),
        ({"folder": "s4://bucket/run"}, ValueError, "the protocol 's4'"),
        ({"folder": "s3://"}, ValueError, "names no place"),
        ({"folder": "simplecache::s3://bucket/run"}, ValueError, "a cache would hide"),
        ({"folder": Path("s3://bucket/run")}, ValueError, "as text: 's3://bucket/run'"),
        ({"world": None}, TypeError, "must be a Group"),
    ],
)
def test_bad_arguments(alone, tmp_path, arguments, error, words):
    with pytest.raises(error, match=words):
        Checkpoints(**{"world": alone, "folder": tmp_path, "state": {}} | arguments)


@pytest.mark.parametrize("step", [-1, 1.0, True, "3", None])
def test_bad_steps(alone, tmp_path, step):
    with pytest.raises((TypeError, ValueError), match=f"step={step!r}: give a whole number"):
        Checkpoints(alone, tmp_path, {}).save(step)


SCHEDULES = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "steps": lambda o: schedulers.MultiStepLR(o, [2, 5, 5]),
    "cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=9),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "sequence": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=4), schedulers.CosineAnnealingLR(o, 9)], [4]
    ),
}


def scheduled(world, kind):
    optimizer = adamw(model := nn.Linear(1, 1))
    engine = Engine(world, model, optimizer, SCHEDULES[kind](optimizer))

    def rates(count):
        for _ in range(count):
            engine.backward(lambda batch: model(batch).mean(), [torch.ones(1, 1)])
            engine.step()
            yield optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]

    return engine, rates


@pytest.mark.parametrize("kind", SCHEDULES)
def test_schedules_resume_and_refuse_one_another(alone, tmp_path, kind):
    (old, old_rates), (new, new_rates) = scheduled(alone, kind), scheduled(alone, kind)
    list(old_rates(3))
    save(alone, tmp_path, engine=old)
    load(alone, tmp_path, engine=new)
    assert list(new_rates(5)) == list(old_rates(5))
    other, _ = scheduled(alone, "steps" if kind == "lambda" else "lambda")
    with pytest.raises(ValueError, match=r"scheduler 0: saved one with .*, now one with"):
        load(alone, tmp_path, engine=other)
