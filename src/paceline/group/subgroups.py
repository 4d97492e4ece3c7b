"""Making communicators: for the world, its machines, and the axes of a grid."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist

from paceline.group.communicator import Communicator
from paceline.group.context import DistributedContext
from paceline.group.transport.shared_memory import SharedMemoryTransport

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def build_world(context: DistributedContext, machines: list[list[int]]) -> Communicator:
    """Every rank calls it, with the ranks on each machine."""
    here = next(ranks for ranks in machines if context.rank in ranks)
    context.local_rank = here.index(context.rank)
    default = dist.group.WORLD if context.launched else None
    alone = node = None
    if context.size > 1:
        own = dist.new_group([context.rank], use_local_synchronization=True)
        alone = Communicator(context, "alone", [context.rank], own)
        node = _divide("node", machines, here, alone) if len(machines) > 1 else None
    everyone = list(range(context.size))
    world = Communicator(context, "world", everyone, default, alone=alone, node=node)
    return _connect(world, [everyone], here)


def partition(world: Communicator, parts: Sequence[Sequence[int]]) -> Communicator:
    """This rank's part, of those into which `parts` divides the whole job's ranks.

    Every rank of the job calls it, with the same parts, each in ascending order.
    """
    ranks, here = [list(part) for part in parts], world.node.ranks
    if world.size != world.context.size:
        raise ValueError(
            f"A group of {world.size} of the job's {world.context.size} processes cannot be "
            "divided further. Divide the group that paceline.init() returned."
        )
    world.barrier(f"the making of groups {ranks}")
    if len(ranks) == 1:
        return world
    if len(ranks) == world.size:
        return world.alone
    name, node = world.child_name(), None
    machines = world.all_gather("the making of groups", here[0])
    by_machine = [
        [rank for rank in part if machines[rank] == machine]
        for part in ranks
        for machine in sorted({machines[rank] for rank in part})
    ]
    if len(by_machine) > len(ranks):
        node = _divide(f"{name}.node", by_machine, here, world.alone)
    return _divide(name, ranks, here, world.alone, node)


def shared_partition(world: Communicator, parts: Sequence[Sequence[int]]) -> Communicator:
    """Asking again gives the same one, since each costs sockets and, under NCCL, device memory."""
    made = world.context.attachment(dict[tuple[Communicator, object], Communicator])
    key = world, tuple(sorted(map(tuple, parts)))
    if key not in made:
        made[key] = partition(world, key[1])
    return made[key]


def along(world: Communicator, shape: Sequence[int], *axes: int) -> Communicator:
    """The ranks that differ from this one only on `axes`, with the ranks in rows of `shape`.

    Every rank of the job calls it.
    """
    size = math.prod(shape[axis] for axis in axes)
    if size in (1, world.size):
        return world if size == world.size else world.alone
    ranks = torch.arange(world.size, device="cpu").view(*shape)
    last = tuple(range(-len(axes), 0))
    return shared_partition(world, ranks.movedim(axes, last).reshape(-1, size).tolist())


def mesh_of(**axes: Communicator) -> "DeviceMesh":
    """Of any one communicator, or of several `along` other axes. It does not communicate."""
    from torch.distributed.device_mesh import DeviceMesh

    first, *others = comms = list(axes.values())
    kind, names = first.device.type, tuple(axes)
    if not others:
        return DeviceMesh.from_group(first.process_group, kind, mesh_dim_names=names)
    own = first.context.rank
    ranks = torch.tensor(own, device="cpu")
    for comm in comms:
        ranks = ranks[..., None] + torch.tensor(comm.ranks, device="cpu") - own
    process_groups = [comm.process_group for comm in comms]
    return DeviceMesh.from_group(process_groups, kind, ranks, mesh_dim_names=names)


def background_comm(parent: Communicator) -> Communicator:
    """The same ranks on a transport of their own, for a background thread. All of them call it.

    Only its host-side calls work. They raise the job's failure, as when one of them outlasts the
    timeout, and RuntimeError for a lost peer.
    """
    if parent.size == 1:
        return parent
    parent.barrier("the opening of a background transport")
    context, name = parent.context, parent.child_name()
    comm = Communicator(context, name, parent.ranks, recorder=context.recorder.for_background())
    comm.host = context.open_gloo(name, parent.ranks)
    return comm


def _divide(
    name: str,
    parts: list[list[int]],
    here: list[int],
    alone: Communicator,
    node: Communicator | None = None,
) -> Communicator:
    context = alone.context
    # torch wants every rank to name every part, in one order.
    made = [dist.new_group(part, timeout=context.transport_timeout) for part in parts]
    index = next(index for index, part in enumerate(parts) if context.rank in part)
    group = cast(dist.ProcessGroup, made[index])
    comm = Communicator(context, f"{name} {index}", parts[index], group, alone=alone, node=node)
    return _connect(comm, parts, here)


def _connect(comm: Communicator, parts: list[list[int]], here: list[int]) -> Communicator:
    """Every rank of the job calls it, with the one of `parts` that it is in."""
    context, one_machine = comm.context, set(comm.ranks) <= set(here)
    # Not `comm.process_group`: NCCL would pair a collective of the script's with a gradient bucket.
    private = {part[0]: context.private_group(part) for part in parts if len(part) > 1}
    if comm.size > 1:
        gloo = context.open_gloo(comm.name, comm.ranks)
        devices = context.open_devices(private[comm.ranks[0]])
        comm.host = context.fastest(gloo, setup=gloo, one_machine=one_machine)
        comm.tensors = context.fastest(devices, setup=gloo, one_machine=one_machine)
        if isinstance(comm.tensors, SharedMemoryTransport):
            context.recorder.collectives.counting[f"{comm.name}'s memory"] = comm.tensors
    return comm
