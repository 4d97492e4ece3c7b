"""Making groups: the world, its machines, and other divisions of it."""

from collections.abc import Sequence
from typing import cast

import torch.distributed as dist

from paceline.group.communicator import Communicator
from paceline.group.context import DistributedContext
from paceline.group.group import Group, comm_of
from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.group.transport.base import TorchTransport


def build_world(context: DistributedContext, machines: list[list[int]]) -> Group:
    """Every process calls it, with the ranks on each machine."""
    here = next(ranks for ranks in machines if context.rank in ranks)
    everyone = list(range(context.size))
    default = dist.group.WORLD if context.launched else None
    comm = _connect(context, "world", everyone, default, here)
    local_rank = here.index(context.rank)
    if context.size == 1:
        return Group(comm, default, local_rank)
    own = dist.new_group([context.rank], use_local_synchronization=True)
    alone = Group(Communicator(context, "alone", [context.rank]), own, local_rank)
    if len(machines) == 1:
        return Group(comm, default, local_rank, alone=alone)
    node = _divide(context, "node", machines, here, alone)
    return Group(comm, default, local_rank, alone=alone, node=node)


def partition(world: Group, parts: Sequence[Sequence[int]]) -> Group:
    """This process's group, of those into which `parts` divides the whole job's ranks.

    Every process of the job calls it, with the same parts, each in ascending order.
    """
    comm, ranks = comm_of(world), [list(part) for part in parts]
    context, here = comm.context, comm_of(world.node).ranks
    if world.size != context.size:
        raise ValueError(
            f"A group of {world.size} of the job's {context.size} processes cannot be divided "
            "further. Divide the group that paceline.init() returned."
        )
    comm.barrier(f"the making of groups {ranks}")
    if len(ranks) == 1:
        return world
    if len(ranks) == world.size:
        return world.alone
    comm.children += 1
    name = f"{comm.name}.{comm.children}"
    node = None
    machines = comm.all_gather("the making of groups", here[0])
    by_machine = [
        [rank for rank in part if machines[rank] == machine]
        for part in ranks
        for machine in sorted({machines[rank] for rank in part})
    ]
    if len(by_machine) > len(ranks):
        node = _divide(context, f"{name}.node", by_machine, here, world.alone)
    return _divide(context, name, ranks, here, world.alone, node)


def background_comm(group: Group) -> Group:
    """The same ranks on a transport of their own, for a background thread. All of them call it.

    Only its host-side calls work. The watchdog does not follow them; a lost peer raises
    RuntimeError.
    """
    if group.size == 1:
        return group
    parent = comm_of(group)
    parent.barrier("the opening of a background transport")
    parent.children += 1
    name = f"{parent.name}.{parent.children}"
    comm = Communicator(parent.context, name, parent.ranks, FlightRecorder(parent.context.rank))
    comm.host = parent.context.open_gloo(name, parent.ranks)
    return Group(comm, group.process_group, group.local_rank, alone=group.alone)


def _divide(
    context: DistributedContext,
    name: str,
    parts: list[list[int]],
    here: list[int],
    alone: Group,
    node: Group | None = None,
) -> Group:
    # torch wants every process to name every part, in one order.
    made = [dist.new_group(part, timeout=context.transport_timeout) for part in parts]
    index = next(index for index, part in enumerate(parts) if context.rank in part)
    process_group = cast(dist.ProcessGroup, made[index])
    comm = _connect(context, f"{name} {index}", parts[index], process_group, here)
    return Group(comm, process_group, alone.local_rank, alone=alone, node=node)


def _connect(
    context: DistributedContext,
    name: str,
    ranks: list[int],
    process_group: dist.ProcessGroup | None,
    here: list[int],
) -> Communicator:
    comm = Communicator(context, name, ranks)
    if comm.size > 1:
        one_machine = set(ranks) <= set(here)
        gloo = context.open_gloo(name, ranks)
        devices = context.keep(TorchTransport(process_group, context.device))
        comm.host = context.fastest(gloo, setup=gloo, one_machine=one_machine)
        comm.tensors = context.fastest(devices, setup=gloo, one_machine=one_machine)
    return comm
