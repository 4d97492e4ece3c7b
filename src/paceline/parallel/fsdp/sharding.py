"""Sharding a model a unit at a time, so that no device ever holds the whole."""

import math
import warnings
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from paceline._torch.compile import eager
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.group.subgroups import along, mesh_of
from paceline.model.meta_init import allocate, allocate_shards
from paceline.parallel.backend import Setup
from paceline.parallel.expert.weights import split_experts
from paceline.parallel.fsdp import collectives
from paceline.parallel.fsdp.root import own_outputs
from paceline.parallel.fsdp.units import unshardable
from paceline.parallel.registry import ModelRegistry, registry_of
from paceline.parallel.tensor.styles import split_layers
from paceline.tensors.device import has_own_memory
from paceline.tensors.sharded import is_dtensor, is_expert

if TYPE_CHECKING:
    from paceline.parallel.fsdp import FSDP


def axes_for(setup: Setup, shard_over: int | str | None) -> dict[str, Communicator]:
    """The groups that hold copies of a shard, the shards of a copy, and the parts of a layer."""
    data, tensor = setup.axes.gradient, setup.axes.tensor.size
    count = shard_over if isinstance(shard_over, int) else data.size
    if shard_over == "node":
        machines = setup.axes.grid.all_gather("Engine", setup.axes.grid.node.ranks)
        width, ranks = len(machines[0]), setup.axes.grid.ranks
        rows = [ranks[at - at % width :][:width] for at in range(len(ranks))]
        if machines != rows or len(ranks) % width or width % tensor:
            raise ValueError(
                "shard_over='node' needs equally many processes on each machine, numbered one "
                "machine after another, and no tensor group across two. Give a number instead."
            )
        count = math.gcd(width // tensor, data.size)  # A pipeline's stage may be smaller.
    axes = {"shard": data}
    if count < data.size:
        grid, shape = setup.axes.grid, (setup.axes.pipeline.size, data.size // count, count, tensor)
        axes = {"replicate": along(grid, shape, 1), "shard": along(grid, shape, 2)}
    if tensor > 1:
        axes["tensor"] = setup.axes.tensor
    return axes


def shard(
    modules: list[nn.Module],
    layers: dict[nn.Module, Any],
    axes: dict[str, Communicator],
    strategy: "FSDP",
    experts: Collection[nn.Module],
    by_expert: dict[str, Communicator],
) -> list[nn.Parameter]:
    """`modules` are the units, inner ones first, and last the root. Gives what stays unsharded."""
    mesh, device, root = mesh_of(**axes), axes["shard"].device, modules[-1]
    data = mesh[tuple(name for name in axes if name != "tensor")] if layers else mesh
    offload = OffloadPolicy()
    if strategy.cpu_offload:
        offload = CPUOffloadPolicy(pin_memory=has_own_memory(device))
    _leave_unflattened(root)
    kept: set[nn.Parameter] = set()
    expert_mesh = mesh_of(**by_expert) if experts else mesh
    for module in experts:
        split_experts(module, expert_mesh["expert"], by_expert["expert"])
        kept.update(() if module in modules else module.parameters())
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
        over = expert_mesh[tuple(by_expert)[:-1]] if module in experts else data
        _shard_one(module, over, offload, kept, reshard)
        collectives.use_direct_collectives(
            module, (by_expert if module in experts else axes)["shard"]
        )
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
        shard_placement_fn=partial(_placement, mesh.shape[-1]),
    )
    # A plain sum: the step's weight divides it later.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def _placement(ranks: int, parameter: Any) -> Shard | None:
    """A rank may have fewer experts than there are ranks to shard them over."""
    if not is_expert(parameter) or parameter.dim() < 2 or not len(local(parameter)) % ranks:
        return None
    return None if parameter.shape[1] % ranks else Shard(1)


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
    output = own_outputs(registry, output)
    if registry.current is not None:
        registry.current.note_output(output)
    return output
