"""The conformance suite, on the real DeepSpeed."""

import pytest
import torch

import paceline
from tests.conformance import CHECKS, Subject
from tests.harness import distributed

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# Small enough that the tiny models fill several buckets, and that stage 3 frees their weights.
SMALL = {"reduce_bucket_size": 150, "stage3_param_persistence_threshold": 10, "sub_group_size": 100}
ZEROS = {
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "1-offload": {"stage": 1, **OFFLOAD, **SMALL},
    "2-offload": {"stage": 2, "round_robin_gradients": True, **OFFLOAD, **SMALL},
    "3-offload": {"stage": 3, "offload_param": {"device": "cpu"}, **OFFLOAD, **SMALL},
    "2-overlap": {"stage": 2, "overlap_comm": True, **SMALL, "reduce_bucket_size": 100},
    "3-small": {"stage": 3, "stage3_max_reuse_distance": 0, **SMALL},
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("zero", ZEROS)
@distributed(1, 2, 3)
def test_conformance(world, zero, check, tmp_path):
    strategy = paceline.DeepSpeed({"zero_optimization": ZEROS[zero]})
    check(Subject(world, strategy, torch.float32), tmp_path)
