"""What the DeepSpeed tests share."""

import torch

import paceline
from tests.conformance import Subject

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
