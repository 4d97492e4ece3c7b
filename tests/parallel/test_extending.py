"""The two places where a new kind of parallelism comes in: the schedule, and the axes."""

import dataclasses

import pytest
import torch

import paceline
from paceline import DDP, FSDP
from paceline.group import comm_of
from tests.conformance import CHECKS, Run, Subject, batches_of, reference
from tests.harness import distributed
from tests.reference import IGNORED, assert_same, seeded, windows


class AllForwardsFirst(DDP):
    """GPipe's order, with the backward passes in reverse."""

    def _backend(self, setup):
        backend = super()._backend(setup)

        def forward_backward(microbatches):
            for microbatch in microbatches:
                microbatch.forward()
            for microbatch in reversed(microbatches):
                microbatch.backward(sync=microbatch is microbatches[0])

        backend.forward_backward = forward_backward
        return backend


@pytest.mark.parametrize("check", CHECKS)
@distributed(2)
def test_another_schedule_gives_the_same_result(world, check, tmp_path):
    check(Subject(world, AllForwardsFirst()), tmp_path)


@distributed(2)
def test_another_schedule_leaves_batch_norm_as_one_process_would(world):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    model, plain = seeded(build), seeded(build)
    batches = list(torch.randn(5, 4, 3, dtype=torch.float64))
    engine = paceline.Engine(world, model, strategy=AllForwardsFirst())
    engine.backward(lambda batch: model(batch).square().mean(), world.split(batches))
    for batch in batches:
        plain(batch)
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", [DDP, FSDP])
@distributed(2)
def test_ranks_that_split_each_batch_sum_gradients_and_count_it_once(world, kind):
    """As under context parallelism: both get every batch, and differentiate a part of it."""

    class Splitting(kind):
        def _backend(self, setup):
            axes = setup.axes._replace(world=comm_of(world), gradient=comm_of(world))
            return super()._backend(dataclasses.replace(setup, axes=axes))

    run, batches = Run(Subject(world.alone, Splitting()), clip_norm=0.1), batches_of(17)

    def loss(batch):
        tokens, labels = batch
        each = torch.nn.functional.cross_entropy(run.model(tokens).mT, labels, reduction="none")
        mine = world.split(each.T).sum()
        weight = (labels != IGNORED).sum()
        return paceline.Loss((mine + (each.sum() - mine).detach()) / weight, weight)

    found = [(run.engine.backward(loss, s), run.engine.step()) for s in run.steps(batches, 4)]
    model, history = reference(run.subject, windows(batches, 4), clip_norm=0.1)
    measured = [(result.loss.item(), update.grad_norm.item()) for result, update in found]
    torch.testing.assert_close(measured, history, rtol=0, atol=1e-10)
    assert found[0][0].weight == sum((labels != IGNORED).sum() for _, labels in batches[:4])
    weights = run.engine.weights()
    if world.is_main:
        torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-10)
