"""The variables that a script's function or dataset can reach, by which a cause is named.

Nothing here runs the script's code: it reads closures, globals and `__dict__`s.
"""

import functools
import inspect
import itertools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from paceline._torch.modules import BatchNorm
from paceline.data.checks import fingerprint_batch
from paceline.data.source import parts_of
from paceline.group import Group
from paceline.group.monitor.flight_recorder import is_library

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (list, tuple, deque, dict)
_MOST_OBJECTS, _MOST_ITEMS, _MOST_ELEMENTS = 5000, 16, 1 << 12


def digests_from(function: Any) -> dict[str, int]:
    found = ((name, _digest(value)) for name, value in _reach([("the loss", function)]))
    return {name: digest for name, digest in found if digest is not None}


def own_generators(loader: Any) -> list[str]:
    """Those that Paceline does not seed."""
    parts = parts_of(loader)
    seeded = {id(getattr(part, "__dict__", {}).get("generator")) for part in parts}
    parts += [part.collate_fn for part in parts if isinstance(part, DataLoader)]
    return [
        name
        for name, value in _reach([(type(part).__name__, part) for part in parts])
        if isinstance(value, _GENERATORS)
        if not (isinstance(value, torch.Generator) and id(value) in seeded)
    ]


def _reach(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Nearest first, so that each has its shortest name."""
    pending = deque(roots)
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        name, value = pending.popleft()
        if isinstance(value, int | float | str) or id(value) not in seen:
            seen[id(value)] = value  # Holding it keeps its id in use.
            yield name, value
            pending.extend(_members(name, value))


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield name, value.func
        yield from ((f"argument {at} of {name}", one) for at, one in enumerate(value.args))
        yield from value.keywords.items()
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value)
    elif isinstance(value, _CONTAINERS):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{at!r}]", one) for at, one in itertools.islice(items, _MOST_ITEMS))
    elif isinstance(value, types.SimpleNamespace | nn.Module) or _is_scripts(type(value)):
        yield from _attributes(name, value)


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    own = vars(function).items()  # With the `__wrapped__` of a library's decorator.
    yield from ((f"{function.__name__}.{name}", value) for name, value in own)
    if is_library(code.co_filename):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # It may be empty.
            yield name, cell.cell_contents
    defaults = reversed(function.__defaults__ or ())
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    names = [name for name in _global_names(code) if name in function.__globals__]
    yield from ((name, function.__globals__[name]) for name in names)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    found = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):  # Paceline keeps its weights and BatchNorm's statistics alike.
        own = {key: found[key] for key in found.keys() - _module_fields()}
        buffers = {} if isinstance(value, BatchNorm) else dict(value.named_buffers(recurse=False))
        found = dict(value.named_children()) | buffers | dict(sorted(own.items()))
    yield from ((f"{name}.{key}", one) for key, one in found.items())
    for kind in filter(_is_scripts, type(value).__mro__):
        yield from ((f"{kind.__name__}.{key}", one) for key, one in vars(kind).items())


@functools.cache
def _module_fields() -> set[str]:
    return vars(nn.Module()).keys() - {"training"}


def _is_scripts(kind: type) -> bool:
    try:
        return not is_library(inspect.getfile(kind))
    except (TypeError, OSError):  # It is built in.
        return False


def _digest(value: Any) -> int | None:
    """None for what is not compared, or only by its members."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState):
        value = value.get_state(legacy=False)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        value = hash(value.getstate()[1])
    elif isinstance(value, _CONTAINERS):
        value = len(value)
    elif isinstance(value, Group | itertools.count):
        value = repr(value)
    elif type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        value = value.detach().reshape(-1)[:: value.numel() // _MOST_ELEMENTS + 1]
    elif isinstance(value, np.ndarray):
        value = value.flat[:: value.size // _MOST_ELEMENTS + 1]
    elif not isinstance(value, int | float | str | np.generic | None):
        return None
    return fingerprint_batch(value)
