"""`Grid`: the job's processes laid out on axes, for a model that several of them run together."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from paceline.group.group import Group, comm_of
from paceline.group.subgroups import partition

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, kw_only=True, eq=False)
class Grid:
    """What `world.grid` returns. Give it to `Engine` in place of the world.

    Attributes:
        world: all of its processes. Checkpoints and trackers take this.
        data: this process and those that hold the same part of the model, but get other batches.
            Shard batches, gather and compute metrics over this.
        tensor: this process and those that get the same batches, and split each layer with it.
    """

    world: Group
    data: Group
    tensor: Group

    @functools.cached_property
    def mesh(self) -> "DeviceMesh":
        """torch's view of it, with the dimensions "data" and "tensor"."""
        return mesh_of(data=self.data, tensor=self.tensor)

    def __repr__(self) -> str:
        return f"Grid(data={self.data.size}, tensor={self.tensor.size})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grid":
        return self


def build_grid(world: Group, tensor: int) -> Grid:
    comm_of(world).barrier(f"grid(tensor={tensor!r})")
    if isinstance(tensor, bool) or not isinstance(tensor, int) or tensor < 1 or world.size % tensor:
        fitting = [size for size in range(1, world.size + 1) if world.size % size == 0]
        raise ValueError(
            f"tensor={tensor!r}: it must divide the number of processes, which is {world.size}. "
            f"Use one of {fitting}, or start another number of processes."
        )
    if tensor in (1, world.size):
        data, together = (world, world.alone) if tensor == 1 else (world.alone, world)
        return Grid(world=world, data=data, tensor=together)
    # Neighbours share a machine, and the tensor axis talks the most.
    data, together = axes_of(world, world.size // tensor, tensor)
    return Grid(world=world, data=data, tensor=together)


def axes_of(world: Group, *shape: int) -> list[Group]:
    """This process's group along each axis, with the job's ranks laid out in rows of `shape`.

    Every process of the job calls it. Asking again gives the same groups.
    """
    made = comm_of(world).context.attachment(_Partitions)
    ranks = torch.arange(world.size, device="cpu").view(shape)
    groups = []
    for axis, size in enumerate(shape):
        parts = tuple(map(tuple, ranks.movedim(axis, -1).reshape(-1, size).tolist()))
        if (world, parts) not in made:
            made[world, parts] = partition(world, parts)
        groups.append(made[world, parts])
    return groups


def mesh_of(**axes: Group) -> "DeviceMesh":
    """Of any one group, or of several as `axes_of` gives them. It does not communicate."""
    from torch.distributed.device_mesh import DeviceMesh

    first, *others = groups = list(axes.values())
    kind, names = first.device.type, tuple(axes)
    if not others:
        return DeviceMesh.from_group(first.process_group, kind, mesh_dim_names=names)
    shape = [group.size for group in groups]
    ranks = torch.arange(math.prod(shape), device="cpu").view(shape)
    process_groups = [group.process_group for group in groups]
    if ranks.numel() == 1:  # It may be one process of a larger job.
        ranks += comm_of(first).ranks[0]
    return DeviceMesh.from_group(process_groups, kind, ranks, mesh_dim_names=names)


class _Partitions(dict[tuple[Group, tuple[tuple[int, ...], ...]], Group]):
    """Each costs sockets and, under NCCL, device memory, so none is made twice."""
