"""What every strategy must do, each check against a plain one-process loop.

    @pytest.mark.parametrize("check", CHECKS)
    @distributed(2, 3)
    def test_mine(world, check, tmp_path):
        check(Subject(world, MyStrategy()), tmp_path)

A strategy that needs a model of its own subclasses `Subject`.
"""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline
from tests.reference import (
    IGNORED,
    Tagger,
    assert_same,
    joined,
    seeded,
    sentences,
    token_loss,
    windows,
)


@dataclass
class Subject:
    layout: Any  # A Group, or a grid.
    strategy: Any
    dtype: torch.dtype = torch.float64
    options: dict = field(default_factory=dict)  # For the Engine.

    @property
    def data(self):
        return getattr(self.layout, "data", self.layout)

    @property
    def world(self):
        return getattr(self.layout, "world", self.layout)

    @property
    def limit(self):
        return 1e-10 if self.dtype == torch.float64 else 1e-5

    def model(self, seed=0):
        return seeded(Tagger, self.dtype, seed)

    def plain_model(self):
        """With the weights of `model()`, for the reference."""
        return self.model()

    def logits(self, model, tokens):
        return model(tokens)

    def optimizer(self, model):
        # A large eps keeps Adam from blowing up the rounding in gradients that are nearly zero.
        return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-2)


class Run:
    """One model under the strategy."""

    def __init__(self, subject, seed=0, **options):
        self.subject = subject
        self.model = subject.model(seed)
        self.optimizer = subject.optimizer(self.model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.engine = paceline.Engine(
            subject.layout,
            self.model,
            self.optimizer,
            scheduler,
            strategy=subject.strategy,
            **subject.options | options,
        )

    def loss(self, batch):
        tokens, labels, *factor = batch
        value = token_loss(self.subject.logits(self.model, tokens), labels) * math.prod(factor)
        return paceline.Loss(value, weight=(labels != IGNORED).sum())

    def steps(self, batches, per_step, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "batches_per_step")
            return paceline.Steps(self.subject.data, batches, batches_per_step=per_step, **options)

    def train(self, steps):
        return [(self.engine.backward(self.loss, step), self.engine.step()) for step in steps]

    def assert_weights(self, want, limit=None):
        got = self.engine.weights()
        if self.subject.world.is_main:
            assert list(got) == list(want)
            assert_same(got, dict(want), self.subject.limit if limit is None else limit)
        else:
            assert got == {}


def reference(subject, steps, clip_norm=math.inf, skip=()):
    """The trained model, and each step's loss and gradient norm."""
    model = subject.plain_model()
    optimizer = subject.optimizer(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    history = []
    for index, window in enumerate(steps):
        tokens, labels = joined([batch[:2] for batch in window])
        loss = token_loss(subject.logits(model, tokens), labels)
        loss.backward()
        history.append(
            (loss.item(), nn.utils.clip_grad_norm_(model.parameters(), clip_norm).item())
        )
        if index in skip:
            optimizer.zero_grad()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, history


def batches_of(count, size=3):
    return list(DataLoader(sentences(count), size))


def uneven_data(subject, folder):
    """A short last batch, a short last step, and a step that is no multiple of the processes."""
    batches, run = batches_of(31), Run(subject)
    found = run.train(run.steps(batches, 5))
    model, history = reference(subject, windows(batches, 5))
    run.assert_weights(model.state_dict())
    losses = [result.loss.item() for result, _ in found]
    assert losses == pytest.approx([loss for loss, _ in history], abs=10 * subject.limit)


def token_weights(subject, folder):
    batches = batches_of(8, size=2)
    for (_, labels), scored in zip(batches, (1, 7, 3, 0), strict=True):
        labels.clamp_(min=0).view(-1)[scored:] = IGNORED
    batches[3].append(math.nan)  # So that its gradient is NaN, as well as its mean.
    run = Run(subject)
    ((result, update),) = run.train(run.steps(batches, 4))
    assert (result.weight, update.skipped) == (11, False)
    run.assert_weights(reference(subject, [batches])[0].state_dict())


def clipping(subject, folder):
    batches, run = batches_of(18), Run(subject, clip_norm=0.1)
    found = run.train(run.steps(batches, 2))
    model, history = reference(subject, windows(batches, 2), clip_norm=0.1)
    norms = [update.grad_norm.item() for _, update in found]
    assert min(norms) > 0.1
    assert norms == pytest.approx([norm for _, norm in history], rel=subject.limit)
    run.assert_weights(model.state_dict())


def skipping(subject, folder):
    """One batch of the second step has an infinite gradient."""
    batches, run = batches_of(18), Run(subject, clip_norm=1.0)
    batches[3].append(math.inf)
    with pytest.warns(RuntimeWarning, match="skipped"):
        found = run.train(run.steps(batches, 2))
    assert [update.skipped for _, update in found] == [False, True, False]
    model, _ = reference(subject, windows(batches, 2), clip_norm=1.0, skip={1})
    run.assert_weights(model.state_dict())


def predicting(subject, folder):
    batches, run = batches_of(14), Run(subject)
    run.train(run.steps(batches[:2], 2))
    mine = run.engine.predict(lambda batch: subject.logits(run.model, batch[0]), batches)
    got = subject.data.gather(mine)
    model, _ = reference(subject, [batches[:2]])
    with torch.no_grad():
        want = [subject.logits(model, tokens) for tokens, _ in batches]
    assert_same(got, want, 10 * subject.limit)
    assert run.model.training
    run.train(run.steps(batches[2:4], 2))
    run.assert_weights(reference(subject, windows(batches[:4], 2))[0].state_dict())


def weights_are_a_copy(subject, folder):
    batches, run = batches_of(6), Run(subject)
    before = run.engine.weights()
    run.train(run.steps(batches, 2))
    if subject.world.is_main:
        assert all(type(value) is torch.Tensor and value.is_cpu for value in before.values())
        assert_same(before, dict(subject.plain_model().state_dict()), 0)


def resuming(subject, folder):
    """Bit for bit, inside a shuffled second epoch, into a run that began from other weights."""

    def start(seed):
        run = Run(subject, seed, clip_norm=1.0)
        steps = run.steps(DataLoader(sentences(19), 3, shuffle=True), 3, epochs=2, seed=seed)
        state = {"engine": run.engine, "steps": steps}
        return run, steps, paceline.Checkpoints(subject.world, folder / "resuming", state)

    whole, steps, checkpoints = start(seed=0)
    for step in steps:
        whole.train([step])
        if step.index == 3:
            checkpoints.save(step.index)
    checkpoints.wait()
    resumed, steps, checkpoints = start(seed=1)
    assert checkpoints.load() == 3
    assert len(resumed.train(steps)) == 2
    resumed.assert_weights(whole.engine.weights(), limit=0)


CHECKS = [uneven_data, token_weights, clipping, skipping, predicting, weights_are_a_copy, resuming]
