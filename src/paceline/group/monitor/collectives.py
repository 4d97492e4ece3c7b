"""torch's own counts of collectives, which include FSDP's, DeepSpeed's and the script's.

They show what the flight recorder cannot: a collective that a device still waits in, although the
call that issued it has returned, and one that the script makes without some ranks.
"""

import contextlib
from collections.abc import Collection, Iterator

import torch.distributed as dist

from paceline._torch.distributed import GroupBackend, backends
from paceline.group.transport import Transport, is_asynchronous


class CollectiveCounts:
    """Each count has a name that is the same on all members of its group. Any thread may read.

    Attributes:
        private: the process groups that the script's own code does not use.
        counting: by name, the transports that torch does not know, and that count by themselves.
    """

    def __init__(self) -> None:
        self.private: set[dist.ProcessGroup] = set()
        self.counting: dict[str, Transport] = {}
        self._idle: tuple[Collection[int], dict[str, int]] | None = None

    def all(self) -> dict[str, int]:
        own = {name: one.issued for name, one in self.counting.copy().items()}
        return own | {name: one.issued() for name, one in _named()}

    def on_devices(self, with_any: frozenset[int] | None = None) -> dict[str, int]:
        """Of the back ends whose collectives return before they are done."""
        return {
            name: one.issued()
            for name, one in _named()
            if is_asynchronous(one) and (with_any is None or with_any & _members(one))
        }

    def set_idle(self, ranks: Collection[int]) -> None:
        """From now on, these ranks join none of the script's collectives."""
        self._idle = (ranks, self.all()) if ranks else None

    def left_out(self, *, is_blocked: bool = False) -> list[int]:
        """The idle ranks that a collective since `set_idle` has needed.

        One of gloo's counts only while the script `is_blocked`: another thread may have made it.
        """
        if (idle := self._idle) is None:
            return []
        ranks, before = idle
        needed = {
            rank
            for name, one in _named()
            if one.group not in self.private and one.issued() > before.get(name, 0)
            if is_blocked or is_asynchronous(one)
            for rank in _members(one)
        }
        # The function may have ended meanwhile, and later collectives are not its.
        return sorted(needed.intersection(ranks)) if self._idle is idle else []


def _members(one: GroupBackend) -> set[int]:
    try:
        return set(dist.get_process_group_ranks(one.group))
    except KeyError:  # Another thread has destroyed it.
        return set()


def _named() -> Iterator[tuple[str, GroupBackend]]:
    for one in backends():
        with contextlib.suppress(ValueError):  # Another thread is making or destroying it.
            first = dist.get_global_rank(one.group, 0)
            yield f"{one.device_type} group {one.group.group_name} of {first}", one
