"""`batches_per_step`, which is a number or a function of the step's index."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from paceline.data.source import checked_count

Changes = Sequence[tuple[int, int]]  # Each step at which the size changes, and the size from there.


class StepSizes:
    """A function's values are remembered, since workers need them ahead of their steps.

    Attributes:
        fixed: the size of every step, or None for a function.
    """

    def __init__(self, batches_per_step: int | Callable[[int], int]) -> None:
        self._function = batches_per_step if callable(batches_per_step) else None
        self.fixed = None if self._function else checked_count("batches_per_step", batches_per_step)
        self._changes = [] if self.fixed is None else [(0, self.fixed)]
        self._known = 0  # The function has been asked about the steps before this one.

    def at(self, index: int) -> int:
        return self._changes[self._find(index)][1]

    def between(self, start: int, end: int | None) -> Iterator[int]:
        return map(self.at, itertools.count(start) if end is None else range(start, end))

    def changes(self, start: int, end: int) -> list[tuple[int, int]]:
        """Among these steps, with the first of them."""
        if end <= start:
            return []
        first, last = self._find(start), self._find(end - 1)
        return [(start, self.at(start)), *self._changes[first + 1 : last + 1]]

    def after(self, index: int, epochs: int, batches: int, most: int | None) -> int:
        """The index after so many epochs of so many batches, or `most` if that comes first."""
        end = math.inf if most is None else most
        if self.fixed is not None:
            return int(min(end, index + epochs * -(-batches // self.fixed)))
        while epochs and index < end:
            epochs, left = epochs - 1, batches
            while left > 0 and index < end:
                index, left = index + 1, left - self.at(index)
        return int(min(end, index))

    def confirm(self, index: int) -> None:
        """At that step: the function must still say what it said ahead of it."""
        if self._function is not None and (then := self.at(index)) != (now := self._ask(index)):
            raise ValueError(
                f"batches_per_step({index}) was {then}, and is now {now}. It is called ahead of "
                "the steps and again on resume, so it must depend on the step's index alone."
            )

    def _find(self, index: int) -> int:
        while self._function is not None and self._known <= index:
            size = self._ask(self._known)
            if not self._changes or size != self._changes[-1][1]:
                self._changes.append((self._known, size))
            self._known += 1
        return bisect.bisect_right(self._changes, index, key=operator.itemgetter(0)) - 1

    def _ask(self, index: int) -> int:
        assert self._function is not None
        return checked_count(f"batches_per_step({index})", self._function(index))


def first_difference(ours: Changes, theirs: Changes) -> tuple[int, int, int] | None:
    """Of two lists that start at one step: where they first differ, and the size there in each."""
    lists = dict(ours), dict(theirs)
    one = other = 0
    for index in sorted(lists[0].keys() | lists[1].keys()):
        one, other = lists[0].get(index, one), lists[1].get(index, other)
        if one != other:
            return index, one, other
    return None


def within_run(index: int, max_steps: int | None) -> int:
    """A function need not have a size for the steps after `max_steps`."""
    return index if max_steps is None else min(index, max_steps)
