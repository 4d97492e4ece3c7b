"""How often to step a prepared scheduler, so that it gives the rates that it does on one process.

Accelerate steps it once for each process. Some scripts allow for that, by multiplying its length by
`num_processes` or by counting the batches before they are sharded. Others count updates.
"""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.group.late_checks import user_level

_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps")
_DEPTH = 6


class ProcessCount(int):
    """`num_processes` while a script sets itself up. Whole numbers made from it show as much."""

    def __mul__(self, other: Any) -> Any:
        return _marked(int(self) * other)

    def __add__(self, other: Any) -> Any:
        return _marked(int(self) + other)

    def __sub__(self, other: Any) -> Any:
        return _marked(int(self) - other)

    def __floordiv__(self, other: Any) -> Any:
        return (
            int(self) // other if isinstance(other, ProcessCount) else _marked(int(self) // other)
        )

    __rmul__ = __mul__
    __radd__ = __add__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _marked(value: Any) -> Any:
    return ProcessCount(value) if type(value) is int else value


def steps_per_update(scheduler: Any, count: int, unsharded: Sequence[int], rounds: int) -> int:
    """`unsharded` has the lengths of loaders that were not yet prepared when it was built."""
    found = list(_numbers(scheduler, "", _DEPTH))
    is_scaled = any(isinstance(number, ProcessCount) for _, number in found)
    vars(scheduler).update({name: unmarked(one) for name, one in vars(scheduler).items()})
    if is_scaled or count == 1:
        return count
    lengths = [number for name, number in found if name in _LENGTHS]
    for batches in unsharded:
        if any(_counts_epochs(length, batches, rounds) for length in lengths):
            warnings.warn(
                f"exact=True: this schedule's length, {max(lengths)}, seems to count the batches "
                "of a loader before it was prepared, so it steps once for each process, as in "
                "Accelerate. Its rates may differ from those on one process. Build it after "
                "prepare(), from the prepared loader's length, and it steps once an update.",
                stacklevel=user_level(),
            )
            return count
    return 1


def unmarked(value: Any) -> Any:
    """For what is saved, and later loaded with `weights_only`."""
    if type(value) in (list, tuple):
        items = list(map(unmarked, value))
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else type(value)(items)
    return int(value) if isinstance(value, ProcessCount) else value


def _counts_epochs(length: int, batches: int, rounds: int) -> bool:
    epochs = max(1, round(length * rounds / batches))
    in_one = (math.ceil(batches / rounds), batches // rounds)
    return length == epochs * batches // rounds or any(one and not length % one for one in in_one)


def _numbers(value: Any, name: str, depth: int) -> Iterator[tuple[str, int]]:
    """The whole numbers that a scheduler and its functions hold, by name."""
    if isinstance(value, int):
        yield name, value
    for key, inner in _parts(value, name) if depth else ():
        yield from _numbers(inner, key, depth - 1)


def _parts(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        return [(name, one) for one in value]  # Of a dict, its keys: MultiStepLR's milestones.
    if isinstance(value, functools.partial):
        return [(name, value.func), (name, value.args), *value.keywords.items()]
    if code := getattr(value, "__code__", None):
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        own = [(key, cell.cell_contents) for key, cell in cells if _is_filled(cell)]
        own += [(key, value.__globals__[key]) for key in code.co_names if key in value.__globals__]
        # Of an object such as `args`, only the attributes that the function reads.
        read = [getattr(one, "__dict__", {}) for _, one in own]
        own += [(key, one[key]) for one in read for key in code.co_names if key in one]
        return [(key, one) for key, one in own if isinstance(one, int)] + [
            (name, value.__defaults__)
        ]
    if callable(value) or hasattr(value, "optimizer"):
        return [item for item in getattr(value, "__dict__", {}).items() if item[0] != "optimizer"]
    return []


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
