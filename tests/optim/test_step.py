"""Hooks, wrappers and the profiler see the engine's call of an optimizer's step."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
from torch.optim import AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline import Engine
from tests.engine.test_exactness import energy, features
from tests.harness import distributed
from tests.reference import Block, seeded


def noting(step, note):
    @functools.wraps(step)
    def wrapper(*args):
        note()
        return step(*args)

    return wrapper


def on_the_class(_, note):
    return mock.patch.object(AdamW, "step", noting(AdamW.step, note))


def on_the_instance(optimizer, note):
    optimizer.step = types.MethodType(noting(AdamW.step, note), optimizer)
    return contextlib.nullcontext()


WATCHERS = {
    "before": lambda optimizer, note: optimizer.register_step_pre_hook(note),
    "after": lambda optimizer, note: optimizer.register_step_post_hook(note),
    "global": lambda _, note: register_optimizer_step_post_hook(note),
    "instance": on_the_instance,
    "class": on_the_class,
}


def stepper(world, model, optimizer, scheduler=None):
    engine = Engine(world, model, optimizer, scheduler)
    engine.backward(lambda batch: energy(model, batch), features(2))
    return engine.step


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("watcher", WATCHERS)
@distributed(1)
def test_whoever_watches_the_step_sees_it(world, watcher, scheduled):
    model, seen = seeded(Block), []
    optimizer = AdamW(model.parameters())
    with WATCHERS[watcher](optimizer, lambda *_: seen.append(1)):
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer) if scheduled else None
        stepper(world, model, optimizer, scheduler)()
    assert len(seen) == 1


@distributed(1)
def test_the_profiler_sees_the_step(world):
    model = seeded(Block)
    step = stepper(world, model, AdamW(model.parameters()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}
