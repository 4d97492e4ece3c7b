"""Sums whose bits do not depend on the number of ranks.

An all-reduce adds in an order of its own. Here each rank is in charge of one slice of the sum. It
receives that slice of every rank's term by an all-to-all, and adds them from left to right.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.group.communicator import Communicator
from paceline.group.transport import Wait

_WHAT = "a sum in the order of the microbatches"


def count_positions(counts: Sequence[int]) -> int:
    """Up to the last microbatch, given each rank's number. Rank r has r, r + size, and so on."""
    return max((count - 1) * len(counts) + rank + 1 for rank, count in enumerate(counts))


def padded(count: int, parts: int) -> int:
    return -(-count // parts) * parts


class _Round(NamedTuple):
    key: Hashable
    term: Tensor
    received: Callable[[], Tensor]
    gather: bool


class OrderedSums:
    """Running sums by key. In each round, every member adds one term to one of them.

    A sum starts from +0, so that a term of zeros changes no bit of it, not even a zero's sign. One
    round and one gather are under way at a time, which bounds the memory. All make the same calls.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._slices: dict[Hashable, Tensor] = {}
        self._round: _Round | None = None
        self._gather: Wait | None = None

    def add(self, key: Hashable, term: Tensor, *, gather: bool = False) -> None:
        """`term` is flat, the members divide its length, and it must stay as it is until `wait`.

        With `gather` the sum ends here, and after `wait` all of it is in `term`.
        """
        with self._comm.tracked(_WHAT):
            self._end_round()
            self._round = _Round(key, term, self._comm.tensors.start_all_to_all(term), gather)

    def wait(self) -> None:
        with self._comm.tracked(_WHAT):
            self._end_round()
            self._end_gather()

    def take(self) -> dict[Hashable, Tensor]:
        """End the sums that were not gathered, and return this rank's slice of each."""
        if self._round is not None or self._gather is not None:
            self.wait()
        slices, self._slices = self._slices, {}
        return slices

    def _end_round(self) -> None:
        ended, self._round = self._round, None
        if ended is None:
            return
        first, *others = ended.received()
        rows, earlier = ended.term.view(self._comm.size, -1), self._slices.pop(ended.key, None)
        place = rows[self._comm.rank] if ended.gather else earlier  # The term has been sent.
        total = torch.add(first, 0 if earlier is None else earlier, out=place)
        for row in others:
            total.add_(row)
        if ended.gather:
            self._end_gather()
            self._gather = self._comm.tensors.start_all_gather(total, rows)
        else:
            self._slices[ended.key] = total

    def _end_gather(self) -> None:
        wait, self._gather = self._gather, None
        if wait is not None:
            wait()
