import pytest
import torch

from paceline import DDP, FSDP
from tests.conformance import CHECKS, Subject
from tests.harness import distributed

STRATEGIES = [DDP(), DDP(sync_each_batch=True), FSDP(), FSDP(sync_each_batch=True)]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("strategy", STRATEGIES, ids=["ddp", "ddp each", "fsdp", "fsdp each"])
@distributed(1, 2, 3)
def test_in_float64(world, strategy, check, tmp_path):
    check(Subject(world, strategy), tmp_path)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("strategy", [DDP(bucket_mb=0.0005), FSDP()], ids=["ddp", "fsdp"])
@distributed(3, machines=2)
def test_in_float32_across_machines(world, strategy, check, tmp_path):
    check(Subject(world, strategy, torch.float32), tmp_path)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("each", [False, True])
@distributed(3)
def test_with_many_buckets(world, each, check, tmp_path):
    check(Subject(world, DDP(bucket_mb=0.0005, sync_each_batch=each)), tmp_path)
