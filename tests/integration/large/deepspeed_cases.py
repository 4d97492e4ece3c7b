"""What the DeepSpeed tests share."""

import pytest
import torch

import paceline
from tests.conformance import Subject
from tests.reference import assert_same, seeded

LIMIT = 1e-5
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# So that tiny models fill several buckets, and stage 3 frees their weights as it would large ones.
SMALL = {
    "reduce_bucket_size": 100,
    "sub_group_size": 100,
    "stage3_param_persistence_threshold": 10,
    "stage3_max_reuse_distance": 0,
}


def zero(stage, config=(), **settings):
    return paceline.DeepSpeed(
        {"zero_optimization": {"stage": stage} | SMALL | settings, **dict(config)}
    )


def subject(world, strategy, **options):
    return Subject(world, strategy, torch.float32, options)


STRATEGIES = {
    "1": zero(1),
    "2": zero(2, overlap_comm=True),
    "3": zero(3),
    "2-offload": zero(2, round_robin_gradients=True, **OFFLOAD),
    "3-offload": zero(3, offload_param={"device": "cpu"}, **OFFLOAD),
}
every = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
stages = pytest.mark.parametrize("stage", [1, 2, 3])


def rows(count, width=8):
    return list(torch.randn(count, 4, width, generator=torch.Generator().manual_seed(count)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def trained_alike(world, strategy, build, loss, steps, optimizers=lambda model: [sgd(model)]):
    """Every batch weighs the same."""
    plain, model = seeded(build, torch.float32), seeded(build, torch.float32)
    theirs = optimizers(plain)
    engine = paceline.Engine(world, model, optimizers(model), strategy=strategy)
    for step in steps:
        engine.backward(lambda batch: paceline.Loss(loss(model, batch), 1), world.split(step))
        engine.step()
        plain.zero_grad()
        sum(loss(plain, batch) / len(step) for batch in step).backward()
        for optimizer in theirs:
            optimizer.step()
    assert_weights(world, engine, plain)
    return engine, model, plain


def assert_weights(world, engine, plain):
    assert_same(engine.weights(), dict(plain.state_dict()) if world.is_main else {}, LIMIT)
