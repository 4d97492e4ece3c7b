"""How to step a prepared scheduler, so that it gives the rates that it does on one process.

Accelerate steps it once for each process. Some scripts allow for that, by multiplying its length by
`num_processes` or by counting the batches before they are sharded. Others count updates. Nothing
in a scheduler says which, so this goes by what the script has done before it prepares one.
A context axis needs the same knowledge without `exact`, since it raises `num_processes`.
"""

import ast
import contextlib
import functools
import linecache
import math
import re
import warnings
from collections.abc import Iterator
from inspect import getframeinfo
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from paceline.group.late_checks import user_level

_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps")
_CAN_BE_SET = ("T_max", "total_iters", "num_training_steps")  # Nothing is computed from these.
_OF_A_SCHEDULE = re.compile("step|iter|length|total|sched|t_max|milestone|warm|lr$", re.IGNORECASE)
_OF_THE_DATA = re.compile("batch|sample|token|accum|per_step", re.IGNORECASE)
_DEPTH = 6

_counted: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class _Number(NamedTuple):
    name: str
    value: int
    holder: dict[str, Any] | None  # In which it can be changed.


class Schedules:
    """Of one `Accelerator`."""

    def __init__(self) -> None:
        self._scaled: set[str] = set()  # What the script calls its products of `num_processes`.
        self._unsharded: list[int] = []
        _notice_counting()

    def note_count_read(self, frame: FrameType) -> None:
        name = _name_of_product(frame)
        if _OF_A_SCHEDULE.search(name) and not _OF_THE_DATA.search(name):
            self._scaled.add(name)

    def note_loader(self, loader: DataLoader[Any]) -> None:
        """As it is being prepared."""
        if batches := _counted.get(loader):
            self._unsharded.append(batches)

    def steps_per_update(self, scheduler: Any, count: int, data: int, rounds: int) -> int:
        """For `count` processes, of which `data` run that many `rounds` of their own in a step."""
        lengths, warmups = _lengths_and_warmups(scheduler)
        if count == 1 or self._has_scaled(lengths, count):
            return count
        for length in lengths if data > 1 else ():
            if updates := self._in_updates(length.value, data, rounds):
                can_set = length.holder is not None and length.name in _CAN_BE_SET
                _warn_of_unsharded(length.value, updates if can_set else None)
                if length.holder is None or not can_set:
                    return data * self.factor_for_context(scheduler, count, count // data)
                length.holder[length.name] = updates
                break
        return 1 if self._unscale(scheduler, warmups, count) else count

    def factor_for_context(self, scheduler: Any, count: int, context: int) -> int:
        """How many times as often to step it as on the `count // context` processes of that job."""
        lengths, warmups = _lengths_and_warmups(scheduler)
        if context == 1 or self._has_scaled(lengths, count):
            return context
        return 1 if self._unscale(scheduler, warmups, context) else context

    def _has_scaled(self, lengths: list[_Number], count: int) -> bool:
        scales = any("warm" not in name for name in self._scaled)
        return scales and any(one.value % count == 0 for one in lengths)

    def _unscale(self, scheduler: Any, warmups: list[_Number], factor: int) -> bool:
        """Divide a warm-up that the script has multiplied. False if it cannot be set."""
        for warmup in warmups if any("warm" in name for name in self._scaled) else ():
            if warmup.holder is None:
                return False
            warmup.holder[warmup.name] = warmup.value // factor
            _first_rates_again(scheduler)
        return True

    def _in_updates(self, length: int, count: int, rounds: int) -> int | None:
        """What one process would have for it, if it is some epochs of an unsharded loader."""
        for batches in self._unsharded:
            if length % (up := math.ceil(batches / rounds)) == 0 and batches % rounds:
                return length // up * math.ceil(batches / (rounds * count))
            if length == round(length * rounds / batches) * batches // rounds:
                is_whole = batches % rounds == 0  # Then the script may have rounded either way.
                epochs = length * rounds // batches
                return epochs * math.ceil(up / count) if is_whole else length // count
        return None


def _lengths_and_warmups(scheduler: Any) -> tuple[list[_Number], list[_Number]]:
    numbers = [one for one in _numbers(scheduler, "", None, _DEPTH) if one.value > 1]
    warmups = [one for one in numbers if "warm" in one.name]
    lengths = [one for one in numbers if one.name in _LENGTHS]
    return lengths or [one for one in numbers if one not in warmups], warmups


def _first_rates_again(scheduler: Any) -> None:
    for index, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
        rate = scheduler.base_lrs[index] * function(scheduler.last_epoch)
        scheduler.optimizer.param_groups[index]["lr"] = scheduler._last_lr[index] = rate


def _warn_of_unsharded(length: int, updates: int | None) -> None:
    outcome = f"It is taken as {updates} updates"
    if updates is None:
        outcome = "It steps once for each process, so its rates may differ from one process's"
    warnings.warn(
        f"exact=True: this schedule's length, {length}, seems to count the batches of a loader "
        f"before it was prepared. {outcome}. To be sure of the rates, count the updates after "
        "prepare(), from the prepared loader's length.",
        stacklevel=user_level(),
    )


@functools.cache
def _notice_counting() -> None:
    plain = DataLoader.__len__

    @functools.wraps(plain)
    def noting(loader: DataLoader[Any]) -> int:
        _counted[loader] = length = plain(loader)
        return length

    DataLoader.__len__ = noting  # type: ignore[method-assign]


def _name_of_product(frame: FrameType) -> str:
    """The variable, argument or callee that gets a product of the attribute which is being read."""
    place = getframeinfo(frame, 0).positions
    end = place and (place.end_lineno, place.end_col_offset)
    path = _paths_to_attributes(frame.f_code.co_filename).get(end, [])
    is_product = False
    for node in reversed(path):
        is_product |= isinstance(getattr(node, "op", None), ast.Mult)
        if isinstance(node, ast.keyword):
            return (node.arg or "") * is_product
        if isinstance(node, ast.Call) and _OF_A_SCHEDULE.search(ast.unparse(node.func)):
            return ast.unparse(node.func) * is_product
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            return ast.unparse(target) * is_product
    return ""


@functools.lru_cache(maxsize=8)
def _paths_to_attributes(file: str) -> dict[Any, list[ast.AST]]:
    """The nodes above each `.num_processes` in a file, by where it ends."""
    found: dict[Any, list[ast.AST]] = {}

    def visit(node: ast.AST, above: list[ast.AST]) -> None:
        if isinstance(node, ast.Attribute) and node.attr == "num_processes":
            found[node.end_lineno, node.end_col_offset] = above
        for child in ast.iter_child_nodes(node):
            visit(child, [*above, node])

    with contextlib.suppress(SyntaxError):  # A notebook's cell may hold magics.
        visit(ast.parse("".join(linecache.getlines(file))), [])
    return found


def _numbers(value: Any, name: str, holder: Any, depth: int) -> Iterator[_Number]:
    """The whole numbers that a scheduler and its functions hold."""
    if isinstance(value, int):
        yield _Number(name, value, holder)
    for key, inner, within in _parts(value, name) if depth else ():
        yield from _numbers(inner, key, within, depth - 1)


def _parts(value: Any, name: str) -> list[tuple[str, Any, Any]]:
    if isinstance(value, list | tuple | dict):  # Of a dict, its keys: MultiStepLR's milestones.
        return [(name, one, None) for one in value]
    if isinstance(value, functools.partial):
        keywords = [(key, one, value.keywords) for key, one in value.keywords.items()]
        return [(name, value.func, None), (name, value.args, None), *keywords]
    if code := getattr(value, "__code__", None):
        own = [(key, value.__globals__[key]) for key in code.co_names if key in value.__globals__]
        for key, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is yet to be assigned.
                own.append((key, cell.cell_contents))
        # Of an object such as `args`, only the attributes that the function reads.
        read = [getattr(one, "__dict__", {}) for _, one in own]
        own += [(key, one[key]) for one in read for key in code.co_names if key in one]
        return [(key, one, None) for key, one in own if isinstance(one, int)]
    if callable(value) or hasattr(value, "optimizer"):
        held = getattr(value, "__dict__", {})
        return [(key, one, held) for key, one in held.items() if key != "optimizer"]
    return []
