"""Tensor parallelism on one axis. Two axes take four processes, and are integration tests."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import paceline
from paceline import DDP, FSDP, Engine
from tests.conformance import CHECKS, Run, Subject, batches_of, clipping, predicting, uneven_data
from tests.harness import distributed
from tests.reference import Tagger, seeded

BLOCKS = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
PLAN = BLOCKS | {"embed": "embedding_rowwise", "head": "colwise_gather_output"}


@pytest.mark.parametrize("check", CHECKS)
@distributed(2)
def test_conformance(world, check, tmp_path):
    check(Subject(world.grid(tensor=2), DDP(tensor_plan=PLAN)), tmp_path)


@distributed(2)
def test_each_process_holds_only_its_part(world):
    model = Tagger()
    model.blocks[1].requires_grad_(False)
    Engine(world.grid(tensor=2), model, strategy=FSDP(tensor_plan=PLAN))
    assert model.head.weight is model.embed.weight
    assert [block.up.weight.requires_grad for block in model.blocks] == [True, False]
    for layer in (model.embed, model.blocks[0].up, model.blocks[0].down):
        assert layer.weight.to_local().untyped_storage().nbytes() == layer.weight.numel() * 4 // 2


@pytest.mark.parametrize("kernel", [{"foreach": True}, {"fused": True}], ids=str)
@distributed(2)
def test_split_and_whole_parameters_share_an_optimizer(world, kernel, tmp_path):
    subject = Subject(world.grid(tensor=2), DDP(tensor_plan=BLOCKS), torch.float32)
    subject.optimizer = lambda model: torch.optim.AdamW(model.parameters(), eps=1e-2, **kernel)
    clipping(subject, tmp_path)


@distributed(3)
def test_self_contained_styles_split_unevenly(world, tmp_path):
    plan = PLAN | {"blocks.*.up": "colwise_gather_output", "blocks.*.down": "rowwise_split_input"}
    subject = Subject(world.grid(tensor=3), DDP(tensor_plan=plan))

    def padded(seed=0):
        model = seeded(Tagger, seed=seed)
        model.embed.padding_idx = 7
        return model

    subject.model = padded
    clipping(subject, tmp_path)


@distributed(2)
def test_torch_s_own_styles(world, tmp_path):
    plan = {
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    predicting(Subject(world.grid(tensor=2), DDP(tensor_plan=plan)), tmp_path)


@distributed(1, 2)
def test_a_grid_without_a_tensor_axis_splits_nothing(world, tmp_path):
    uneven_data(Subject(world.grid(), DDP(tensor_plan=PLAN)), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Tagger has no plan of its own"),
        ({"tensor_plan": "colwise"}, "pass 'auto', or a mapping"),
        ({"tensor_plan": {"head": "columns"}}, "Use one of colwise"),
        ({"tensor_plan": {"*.up": "colwise"}}, "matches no module.*blocks.0.up"),
        ({"tensor_plan": {"blocks.0": "colwise"}}, "is a Block, but colwise splits a plain Linear"),
        ({"tensor_plan": {"blocks.*.*": "colwise", "*.0.up": "rowwise"}}, "two styles"),
        ({"tensor_plan": {"head": "colwise_gather_output"}}, "embed and head share a weight"),
        ({"tensor_plan": PLAN | {"head": "rowwise_split_input"}}, "share a weight"),
        ({"tensor_plan": BLOCKS}, "16 outputs, which 3 processes cannot share evenly"),
        (
            {"tensor_plan": {"blocks.0.up": "colwise_gather_output"}, "compression": "bf16"},
            "does not go with a tensor axis",
        ),
    ],
)
@distributed(3)
def test_plans_that_cannot_work_are_refused(world, settings, message):
    model = Tagger()
    with pytest.raises(ValueError, match=message):
        Engine(world.grid(tensor=3), model, strategy=DDP(**settings))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


@distributed(2)
def test_processes_that_split_a_model_must_get_the_same_batches(world):
    with pytest.raises(ValueError, match="needs a grid"):
        Engine(world, Tagger(), strategy=DDP(tensor_plan=PLAN))
    grid, batches = world.grid(tensor=2), batches_of(6)
    run = Run(Subject(grid, DDP(tensor_plan=PLAN)))
    other_seeds = paceline.Steps(grid.data, batches, batches_per_step=1, seed=world.rank)
    for step in (world.split(batches), next(iter(other_seeds))):
        with pytest.raises(ValueError, match=r"got different batches or seeds.*grid\.data"):
            run.engine.backward(run.loss, step)
