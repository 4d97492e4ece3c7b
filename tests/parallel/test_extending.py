"""A back end may bring a schedule of its own."""

import pytest
import torch

import paceline
from paceline import DDP
from tests.conformance import CHECKS, Subject
from tests.harness import distributed
from tests.reference import assert_same, seeded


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
