"""Whose turn it is: the rank that gets a batch, and the shard that supplies one."""

from collections.abc import Iterable, Iterator, Sequence


def ranks_of(step_sizes: Iterable[int], size: int) -> Iterator[int]:
    """The rank that gets each batch of these steps. Every step starts again at rank 0."""
    return (position % size for count in step_sizes for position in range(count))


def turns(count: int, limits: Sequence[float], first: int) -> list[int]:
    """The shards that supply `count` batches in turn from `first`, each up to its limit."""
    order: list[int] = []
    shards, lap = [*range(first, len(limits)), *range(first)], 0
    while shards := [shard for shard in shards if lap < limits[shard]][: count - len(order)]:
        order += shards
        lap += 1
    return order


def round_robin(count: int, limits: Sequence[float], first: int) -> tuple[list[int], int]:
    """How many of those `turns` each shard has, and the shard whose turn comes next."""
    given = [0] * len(limits)
    for shard in turns(count, limits, first):
        given[shard] += 1
        first = (shard + 1) % len(limits)
    return given, first
