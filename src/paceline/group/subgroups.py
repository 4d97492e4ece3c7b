"""Making groups: the world, its machines, and other divisions of it."""

from collections.abc import Sequence
from typing import cast

import torch.distributed as dist

from paceline.group.communicator import Link
from paceline.group.context import Connection
from paceline.group.group import Group, link_of
from paceline.group.monitor.flight_recorder import Guard
from paceline.group.transport.base import TorchChannel


def build_world(connection: Connection, machines: list[list[int]]) -> Group:
    """Every process calls it, with the ranks on each machine."""
    here = next(ranks for ranks in machines if connection.rank in ranks)
    everyone = list(range(connection.size))
    default = dist.group.WORLD if connection.launched else None
    link = _connect(connection, "world", everyone, default, here)
    local_rank = here.index(connection.rank)
    if connection.size == 1:
        return Group(link, default, local_rank)
    own = dist.new_group([connection.rank], use_local_synchronization=True)
    alone = Group(Link(connection, "alone", [connection.rank]), own, local_rank)
    if len(machines) == 1:
        return Group(link, default, local_rank, alone=alone)
    node = _divide(connection, "node", machines, here, alone)
    return Group(link, default, local_rank, alone=alone, node=node)


def partition(world: Group, parts: Sequence[Sequence[int]]) -> Group:
    """This process's group, of those into which `parts` divides the whole job's ranks.

    Every process of the job calls it, with the same parts, each in ascending order.
    """
    link, ranks = link_of(world), [list(part) for part in parts]
    connection, here = link.connection, link_of(world.node).ranks
    if world.size != connection.size:
        raise ValueError(
            f"A group of {world.size} of the job's {connection.size} processes cannot be divided "
            "further. Divide the group that paceline.init() returned."
        )
    link.barrier(f"the making of groups {ranks}")
    if len(ranks) == 1:
        return world
    if len(ranks) == world.size:
        return world.alone
    link.children += 1
    name = f"{link.name}.{link.children}"
    node = None
    machines = link.all_gather("the making of groups", here[0])
    by_machine = [
        [rank for rank in part if machines[rank] == machine]
        for part in ranks
        for machine in sorted({machines[rank] for rank in part})
    ]
    if len(by_machine) > len(ranks):
        node = _divide(connection, f"{name}.node", by_machine, here, world.alone)
    return _divide(connection, name, ranks, here, world.alone, node)


def side_group(group: Group) -> Group:
    """The same processes on a channel of their own, for a background thread. All members call it.

    Only its host-side calls work. The watchdog does not follow them; a lost peer raises
    RuntimeError.
    """
    if group.size == 1:
        return group
    parent = link_of(group)
    parent.barrier("the opening of a background channel")
    parent.children += 1
    name = f"{parent.name}.{parent.children}"
    link = Link(parent.connection, name, parent.ranks, Guard(parent.connection.rank))
    link.host = parent.connection.open_gloo(name, parent.ranks)
    return Group(link, group.process_group, group.local_rank, alone=group.alone)


def _divide(
    connection: Connection,
    name: str,
    parts: list[list[int]],
    here: list[int],
    alone: Group,
    node: Group | None = None,
) -> Group:
    # torch wants every process to name every part, in one order.
    made = [dist.new_group(part, timeout=connection.transport_timeout) for part in parts]
    index = next(index for index, part in enumerate(parts) if connection.rank in part)
    process_group = cast(dist.ProcessGroup, made[index])
    link = _connect(connection, f"{name} {index}", parts[index], process_group, here)
    return Group(link, process_group, alone.local_rank, alone=alone, node=node)


def _connect(
    connection: Connection,
    name: str,
    ranks: list[int],
    process_group: dist.ProcessGroup | None,
    here: list[int],
) -> Link:
    link = Link(connection, name, ranks)
    if link.size > 1:
        one_machine = set(ranks) <= set(here)
        gloo = connection.open_gloo(name, ranks)
        devices = connection.keep(TorchChannel(process_group, connection.device))
        link.host = connection.fastest(gloo, setup=gloo, one_machine=one_machine)
        link.tensors = connection.fastest(devices, setup=gloo, one_machine=one_machine)
    return link
