import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paceline import compat
from paceline.compat import Accelerator, FullyShardedDataParallelPlugin as Plugin
from tests.compat.support import assert_weights, loader, loss_of, network, reference, whole
from tests.harness import distributed, run

LINEARS = ("0.0", "1.0", "2")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"units": None, "shard_over": None, "reshard_after_forward": True}),
        ({"reshard_after_forward": "false"}, {"reshard_after_forward": False}),
        ({"reshard_after_forward": "shard_grad_op"}, {"reshard_after_forward": False}),
        ({"sharding_strategy": ShardingStrategy.HYBRID_SHARD}, {"shard_over": "node"}),
        ({"sharding_strategy": "3"}, {"shard_over": 1}),
        ({"cpu_offload": True}, {"cpu_offload": True}),
        ({"transformer_cls_names_to_wrap": "A, B"}, {"units": ("A", "B")}),
        ({"auto_wrap_policy": "no_wrap"}, {"units": ()}),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 20}, {"units": LINEARS[:2]}),
        ({"auto_wrap_policy": ModuleWrapPolicy([nn.Linear])}, {"units": LINEARS}),
        (
            {"auto_wrap_policy": functools.partial(size_based_auto_wrap_policy, min_num_params=5)},
            {"units": LINEARS},
        ),
    ],
)
def test_the_plugin_as_a_strategy(options, expected):
    strategy = Plugin(**options).strategy(network(), "no", None)
    assert {name: getattr(strategy, name) for name in expected} == expected


def test_the_plugin_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="use one of TRANSFORMER_BASED_WRAP"):
        Plugin(auto_wrap_policy="by_magic")
    with pytest.raises(NotImplementedError, match="ignored_modules"):
        Plugin(ignored_modules=[nn.ReLU()])
    with pytest.raises(NotImplementedError, match="Set the precision on the Accelerator"):
        Plugin(mixed_precision_policy={"param_dtype": torch.float16}).strategy(
            network(), "no", None
        )


@pytest.mark.parametrize(
    ("options", "units"),
    [
        ({"auto_wrap_policy": "NO_WRAP"}, 0),
        ({"sharding_strategy": "NO_SHARD"}, 2),
        ({"transformer_cls_names_to_wrap": ["Linear"], "activation_checkpointing": True}, 3),
    ],
)
@distributed(2)
def test_settings_change_the_units_and_not_the_result(world, options, units):
    accelerator, model = Accelerator(fsdp_plugin=Plugin(**options)), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(8))
    for batch in batches:
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    assert sum(isinstance(module, FSDPModule) for module in model.modules()) == units
    assert_weights(model, reference(loader(8), 2))


@pytest.mark.parametrize("each_batch", [False, True])
@distributed(2)
def test_a_scalar_parameter_is_averaged_like_the_shards(world, each_batch):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.weight = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2))

        def forward(self, factor):
            return (self.scale + self.weight.sum()) * factor

    plugin = compat.GradientAccumulationPlugin(2, sync_each_batch=each_batch)
    accelerator = Accelerator(fsdp_plugin=Plugin(), gradient_accumulation_plugin=plugin)
    model, held = accelerator.prepare(Scaled()), []
    for factor in (1.0, 5.0):
        with accelerator.accumulate(model):
            accelerator.backward(model(factor + 2 * world.rank))
        held.append(model.weight.grad is not None)
    assert held == [each_batch, True]
    assert [model.scale.grad.item(), *model.weight.grad.full_tensor().tolist()] == [4, 4, 4]
    assert accelerator.clip_grad_norm_(model.parameters(), 1.0).item() == pytest.approx(48**0.5)


@distributed(2)
def test_large_weights_are_gathered_in_the_computing_precision(world):
    accelerator = Accelerator(fsdp_plugin=Plugin(), mixed_precision="bf16")
    model, seen = accelerator.prepare(nn.Sequential(nn.Linear(256, 256)).bfloat16()), []
    model[0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    accelerator.backward(model(torch.ones(256, device=world.device)).sum())
    assert seen == [torch.bfloat16]
    assert model[0].weight.grad.dtype is torch.float32
    assert not torch.is_autocast_enabled(world.device.type)


@distributed(2)
def test_only_the_main_process_needs_the_weights(world):
    with torch.device("cpu" if world.is_main else "meta"):
        model = network()
        model.register_buffer("table", torch.arange(3), persistent=False)
    model = Accelerator(fsdp_plugin=Plugin(cpu_ram_efficient_loading=True)).prepare(model)
    assert_weights(model, network().state_dict())
    assert model.table.tolist() == [0, 1, 2]


@distributed(2)
def test_sharded_parameters_are_torchs_own_and_can_be_copied(world):
    model = nn.Linear(4, 4)
    early = model.weight
    accelerator = Accelerator(fsdp_plugin=Plugin())
    weight = accelerator.prepare(model).weight
    assert type(weight) is DTensor
    for copied in (copy.deepcopy(weight), copy.deepcopy(early)):
        assert torch.equal(copied.full_tensor(), weight.full_tensor())


@distributed(2)
def test_a_layer_that_no_batch_reaches_is_left_alone(world):
    def train(model, optimizer, backward):
        for name in "abb":
            backward(model[name](torch.ones(2, 4, device=model["a"].bias.device).double()).sum())
            optimizer.step()
            optimizer.zero_grad()
        return model

    def start():
        model = nn.ModuleDict({"a": network()[0][0], "b": network()[1][0]})
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    accelerator = Accelerator(fsdp_plugin=Plugin(fsdp_version=2))
    model = train(*accelerator.prepare(*start()), accelerator.backward)
    assert_weights(model, train(*start(), torch.Tensor.backward).state_dict())


class RunTwice(nn.Sequential):
    def forward(self, x):
        first, block, last = self
        x = first(x)
        for _ in range(2):
            x = checkpoint(block, x, use_reentrant=True)
        return last(x)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("rounds", [1, 2])
@distributed(2)
def test_a_block_that_runs_twice_under_reentrant_checkpoints(world, sharded, rounds):
    accelerator = Accelerator(
        fsdp_plugin=Plugin(fsdp_version=2) if sharded else None,
        gradient_accumulation_steps=rounds,
        kwargs_handlers=[compat.DistributedDataParallelKwargs(bucket_cap_mb=1e-5)],
    )
    plain, model = RunTwice(*network()), RunTwice(*network())
    optimizers = [torch.optim.SGD(one.parameters(), 1) for one in (plain, model)]
    (sum(loss_of(plain, batch) for batch in loader(4 * rounds)) / (2 * rounds)).backward()
    model, _, batches = accelerator.prepare(model, optimizers[1], loader(4 * rounds))
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
    for optimizer in optimizers:
        optimizer.step()
    assert_weights(model, plain.state_dict())


def test_a_meta_model_gets_the_same_first_weights_under_any_strategy():
    def prepared(world, sharded):
        compat.set_seed(world.rank + 5)
        accelerator = Accelerator(fsdp_plugin=Plugin(fsdp_version=2) if sharded else None)
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with pytest.warns(match="got random first") if world.is_main else contextlib.nullcontext():
            model, optimizer, batches = accelerator.prepare(
                model, optimizer, DataLoader([next(iter(loader(2)))] * world.size, None)
            )
        first = whole(model)
        accelerator.backward(loss_of(model, next(iter(batches))))
        optimizer.step()
        return first, whole(model)

    [(first, trained)] = run(1, prepared, False)
    assert first["0.weight"].std() > 0.1 and not torch.equal(first["1.bias"], trained["1.bias"])
    for sharded in (False, True):
        torch.testing.assert_close(run(2, prepared, sharded), [(first, trained)] * 2)
