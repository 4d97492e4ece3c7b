"""Sharding a model a unit at a time, so that no device ever holds the whole."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from paceline._torch.compile import eager
from paceline.group import Communicator
from paceline.group.subgroups import axes_of, mesh_of
from paceline.model.meta_init import allocate, allocate_shards
from paceline.parallel.backend import Setup
from paceline.parallel.fsdp.root import own_outputs
from paceline.parallel.fsdp.units import unshardable
from paceline.parallel.registry import ModelRegistry, registry_of
from paceline.parallel.tensor.styles import split_layers
from paceline.tensors.device import has_own_memory
from paceline.tensors.sharded import is_dtensor

if TYPE_CHECKING:
    from paceline.parallel.fsdp import FSDP


def axes_for(setup: Setup, shard_over: int | str | None) -> dict[str, Communicator]:
    """The groups that hold copies of a shard, the shards of a copy, and the parts of a layer."""
    data, tensor = setup.axes.gradient, setup.axes.tensor.size
    count = shard_over if isinstance(shard_over, int) else data.size
    if shard_over == "node":
        machines = setup.axes.world.all_gather("Engine", setup.axes.world.node.ranks)
        width, ranks = len(machines[0]), setup.axes.world.ranks
        rows = [ranks[at - at % width :][:width] for at in range(len(ranks))]
        if machines != rows or len(ranks) % width or width % tensor:
            raise ValueError(
                "shard_over='node' needs equally many processes on each machine, numbered one "
                "machine after another, and no tensor group across two. Give a number instead."
            )
        count = width // tensor
    axes = {"shard": data}
    if count < data.size:
        copies, shards, _ = axes_of(setup.axes.world, data.size // count, count, tensor)
        axes = {"replicate": copies, "shard": shards}
    if tensor > 1:
        axes["tensor"] = setup.axes.tensor
    return axes


def shard(
    modules: list[nn.Module],
    layers: dict[nn.Module, Any],
    axes: dict[str, Communicator],
    strategy: "FSDP",
) -> list[nn.Parameter]:
    """`modules` are the units, inner ones first, and last the root. Gives what stays unsharded."""
    mesh, device, root = mesh_of(**axes), axes["shard"].device, modules[-1]
    data = mesh[tuple(name for name in axes if name != "tensor")] if layers else mesh
    offload = OffloadPolicy()
    if strategy.cpu_offload:
        offload = CPUOffloadPolicy(pin_memory=has_own_memory(device))
    _leave_unflattened(root)
    kept: set[nn.Parameter] = set()
    for module in modules:
        if layers:
            split_layers(module, layers, mesh["tensor"])
        own = [p for p in module.parameters() if p not in kept and not _is_sharded(p)]
        kept.update(unshardable(own))
        originals = [(p, p.data) for p in own if p not in kept and not is_dtensor(p)]
        for parameter, values in originals:
            parameter.data = values.contiguous()
        if module is not root:
            module.register_forward_hook(partial(_own_outputs, registry_of(axes["shard"])))
        reshard = strategy.reshard_after_forward and module is not root
        _shard_one(module, data, offload, kept, reshard)
        # torch has moved them to the device, where a list of the user's would keep them.
        for parameter, values in originals:
            parameter.data = values
    allocate(root, device)
    allocate_shards(root, torch.device("cpu") if strategy.cpu_offload else device)
    whole = [parameter for parameter in root.parameters() if not _is_sharded(parameter)]
    for parameter in whole:
        if parameter.device != device:
            parameter.data = parameter.data.to(device)
    return whole


def _shard_one(
    module: nn.Module, mesh: DeviceMesh, offload: OffloadPolicy, kept: set[Any], reshard: bool
) -> None:
    unit: Any = fully_shard(
        module,
        mesh=mesh,
        reshard_after_forward=reshard,
        offload_policy=offload,
        ignored_params=kept or None,
    )
    # A plain sum: the step's weight divides it later.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def _leave_unflattened(model: nn.Module) -> None:
    """Flattening moves a recurrent layer's weights out of the memory that FSDP gathers into.

    On a GPU the layer would do so in its first call, and compute with those weights for good.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")


def _is_sharded(tensor: Any) -> bool:
    return is_dtensor(tensor) and "shard" in tensor.device_mesh.mesh_dim_names  # type: ignore[attr-defined]


@eager
def _own_outputs(registry: ModelRegistry, module: nn.Module, args: Any, output: Any) -> Any:
    return own_outputs(registry, output)
