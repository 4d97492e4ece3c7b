"""The experts' weights: DTensors, split by expert."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from paceline._torch.dtensor import wrap
from paceline.group import Communicator
from paceline.group.subgroups import along
from paceline.parallel.axes import Axes

_COUNTS = ("num_experts", "num_local_experts", "n_experts")


def expert_axes(axes: Axes, shard_over: int) -> dict[str, Communicator]:
    """As FSDP's, for the ranks of `axes.gradient` that have the same experts."""
    stages, _, context, tensor = axes.shape
    group = axes.expert.size * context
    if shard_over % group:
        raise ValueError(
            f"shard_over={shard_over}: it must be a multiple of {group}, the processes of the "
            "expert and context axes. Use one that is, or leave it out."
        )
    copies = axes.gradient.size // shard_over
    shape = stages, copies, shard_over // group, axes.expert.size, context, tensor
    replicate = {"replicate": along(axes.grid, shape, 1)} if copies > 1 else {}
    return replicate | {"shard": along(axes.grid, shape, 2, 4), "expert": axes.expert}


def split_experts(module: nn.Module, mesh: DeviceMesh, comm: Communicator) -> None:
    """Every process has the same weights already, so nothing is sent."""
    for name, whole in list(module.named_parameters(recurse=False)):
        share = whole.detach().chunk(comm.size)[comm.rank]
        share = share.to("meta" if share.is_meta else comm.device, copy=True).contiguous()
        split = wrap(DTensor, share, mesh, (Shard(0),), whole.shape)
        module._parameters[name] = nn.Parameter(split, whole.requires_grad)


@contextlib.contextmanager
def own_experts(module: nn.Module) -> Iterator[list[Tensor]]:
    """Meanwhile the module is one with only this rank's experts. Gives their weights."""
    split: dict[str, Any] = {key: one for key, one in module._parameters.items() if one is not None}
    own = {key: one.to_local() for key, one in split.items()}
    counts = {name: vars(module)[name] for name in _COUNTS if name in vars(module)}
    module._parameters.update(own)
    vars(module).update(dict.fromkeys(counts, len(next(iter(own.values())))))
    try:
        yield list(own.values())
    finally:
        module._parameters.update(split)
        vars(module).update(counts)
