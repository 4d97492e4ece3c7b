"""The arithmetic of dealing. Nothing here communicates."""

from collections.abc import Sequence


def holder(number: int, per_hand: int, size: int) -> int:
    """The rank that gets an epoch's batch `number`. Every hand starts again at rank 0."""
    return number % per_hand % size


def deal_in_turn(count: int, limits: Sequence[float], first: int) -> tuple[list[int], int]:
    """Deal `count` round a table from seat `first`, passing over seats that reach their limit.

    Returns each seat's number, and the seat whose turn comes next.
    """
    dealt = [0] * len(limits)
    seats = [*range(first, len(limits)), *range(first)]
    while count and (seats := [seat for seat in seats if dealt[seat] < limits[seat]][:count]):
        for seat in seats:
            dealt[seat] += 1
        count -= len(seats)
        first = (seats[-1] + 1) % len(limits)
    return dealt, first
