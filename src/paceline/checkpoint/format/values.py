"""State as JSON, and back. What JSON lacks becomes `{"$tag": contents}`; nothing is pickled.

Enums and named tuples go by their class's name, and loading imports nothing of a user's.
"""

import base64
import enum
import importlib
import math
import sys
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from paceline import moved
from paceline.group import PerProcess
from paceline.tensors.sharded import ShardedValue

Place = tuple[Hashable, ...]  # An object's name, then the keys and indices that lead to a value.

_DEEPEST = 100
_PLAIN = {type(None), bool, int, str}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


def spell(place: Place) -> str:
    return f"{place[0]}{''.join(f'[{key!r}]' for key in place[1:])}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}.")
    return dtype


# Values that hold no others: type -> (tag, to JSON, from JSON).
_LEAVES: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    bytes: ("bytes", lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    range: ("range", lambda span: [span.start, span.stop, span.step], lambda ends: range(*ends)),
    type(Path()): ("path", PurePath.as_posix, Path),
    torch.dtype: ("dtype", dtype_name, dtype_named),
    torch.device: ("device", str, torch.device),
}
_LEAF_READERS = {tag: read for tag, _, read in _LEAVES.values()}


class Encoder(ABC):
    @abstractmethod
    def tensor(self, tensor: Tensor | ShardedValue, place: Place) -> str:
        """Keep a tensor for writing, and return its key."""

    @abstractmethod
    def per_process(self, value: Any, place: Place) -> int:
        """Keep this process's value, and return its number."""

    def encode(self, value: Any, place: Place) -> Any:
        """The result shares nothing with `value`, which may change as soon as this returns."""
        kind = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if len(place) > _DEEPEST:
            raise ValueError(f"{spell(place[:8])}... holds itself, or is over {_DEEPEST} deep.")
        if isinstance(value, Tensor | ShardedValue):
            return {"$tensor": self.tensor(value, place)}
        if kind is list:
            return self._items(value, place)
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: self.encode(item, (*place, key)) for key, item in value.items()}
        tag, contents = self._tagged(value, place)
        return {f"${tag}": contents}

    def _tagged(self, value: Any, place: Place) -> tuple[str, Any]:
        kind = type(value)
        if kind in _LEAVES:
            tag, write, _ = _LEAVES[kind]
            return tag, write(value)
        if kind in _TAGS:
            if isinstance(value, set | frozenset):
                _refuse_tensors(value, place)
                return _TAGS[kind], sorted(self._items(value, place), key=ascii)  # On all alike.
            contents = self._pairs if isinstance(value, dict) else self._items
            return _TAGS[kind], contents(value, place)
        if kind is deque:
            return "deque", [self._items(value, place), value.maxlen]
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            factory = getattr(value.default_factory, "__name__", None)
            return "default_dict", [self._pairs(value, place), factory]
        if isinstance(value, enum.Enum):
            # A combination of flags has no name, and goes by its number.
            member = value.name if value.name in kind.__members__ else value.value
            return "enum", [_class_name(kind, place), member]
        if is_named_tuple(value):
            fields = dict(zip(value._fields, self._items(value, place), strict=True))
            return "named_tuple", [_class_name(kind, place), fields]
        if kind is PerProcess:
            return "per_process", self.per_process(value.value, place)
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            layout = self.encode(dtype_to_descr(value.dtype), place)
            if kind is not np.ndarray:
                return "scalar", [layout, value.tobytes()[: value.itemsize].hex()]
            raw = np.require(value.reshape(-1), requirements=["C", "W"]).view(np.uint8)
            return "array", [layout, list(value.shape), self.tensor(torch.from_numpy(raw), place)]
        raise TypeError(
            f"{spell(place)} is a {_name_of(value)}, which a checkpoint cannot store. Have "
            "state_dict() return tensors, NumPy arrays, numbers, text, bytes, and lists, tuples, "
            "sets or dicts of them."
        )

    def _items(self, items: Iterable[Any], place: Place) -> list[Any]:
        return [self.encode(item, (*place, index)) for index, item in enumerate(items)]

    def _pairs(self, mapping: dict[Any, Any], place: Place) -> list[Any]:
        _refuse_tensors(mapping, place)
        return [
            [self.encode(key, (*place, key)), self.encode(item, (*place, key))]
            for key, item in mapping.items()
        ]


class Decoder(ABC):
    @abstractmethod
    def tensor(self, key: str) -> Tensor:
        """What stands in the tree for a stored tensor."""

    @abstractmethod
    def contents(self, key: str) -> Tensor:
        """A stored tensor, read now."""

    @abstractmethod
    def per_process(self, number: int) -> PerProcess: ...

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        first = next(iter(node), "")
        if first.startswith("$"):
            return self._untagged(first[1:], node[first])
        return {key: self.decode(item) for key, item in node.items()}

    def _untagged(self, tag: str, contents: Any) -> Any:
        if tag in _LEAF_READERS:
            return _LEAF_READERS[tag](contents)
        contents = self.decode(contents)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](contents)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(contents))
        match tag, contents:
            case "tensor", key:
                return self.tensor(key)
            case "per_process", number:
                return self.per_process(number)
            case "deque", [items, longest]:
                return deque(items, longest)
            case "default_dict", [pairs, factory]:
                return defaultdict(_FACTORIES.get(factory), pairs)
            case "enum", [name, member]:
                return enum_member(name, member)
            case "named_tuple", [name, fields]:
                return named_tuple(name, fields)
            case "scalar", [layout, digits]:
                return np.ndarray((), _numpy_dtype(layout), bytearray.fromhex(digits))[()]
            case "array", [layout, shape, key]:
                return np.ndarray(shape, _numpy_dtype(layout), self.contents(key).numpy())
        raise ValueError(f"The checkpoint holds a value tagged ${tag}, which its format lacks.")


def refuse_absent(tree: Any, place: Place) -> None:
    """Raises where a decoded tree holds a value whose class this run lacks."""
    if isinstance(tree, Absent):
        raise ValueError(f"{spell(place)} {tree.reason}")
    if isinstance(tree, PerProcess):
        refuse_absent(tree.saved or tree.share, place)
    elif isinstance(tree, dict):
        for key, item in tree.items():
            refuse_absent(key, place)
            refuse_absent(item, (*place, key))
    elif isinstance(tree, list | tuple | deque | set | frozenset):
        for index, item in enumerate(tree):
            if type(item) not in _PLAIN:
                refuse_absent(item, (*place, index))


def _class_name(kind: type, place: Place) -> str:
    if _named(name := f"{kind.__module__}:{kind.__qualname__}") is not kind:
        raise TypeError(
            f"{spell(place)} is a {kind.__qualname__}, a class that a later run could not find by "
            "its name. Define it at the top level of a module, under that name."
        )
    return name


def _numpy_dtype(layout: Any) -> np.dtype[Any]:
    dtype = descr_to_dtype(layout)
    if dtype.hasobject:  # Its bytes would be taken for addresses.
        raise ValueError("The checkpoint holds a NumPy array of objects, which its format forbids.")
    return dtype


def _refuse_tensors(keys: Iterable[Any], place: Place) -> None:
    if any(isinstance(key, Tensor) for key in keys):
        raise TypeError(
            f"{spell(place)} has a tensor as a key or in a set, and a loaded one would equal no "
            "other. Use its name or its index instead."
        )


def _name_of(value: object) -> str:
    if type(value) is np.ndarray:
        return "NumPy array of objects"
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


@dataclass(frozen=True)
class Absent:
    """Stands for a value whose class this run lacks. It only matters to whoever would get it."""

    reason: str


def is_named_tuple(value: object) -> TypeGuard[Any]:
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make")


def enum_member(name: str, member: str | int) -> Any:
    kind = _named(name)
    if not isinstance(kind, enum.EnumMeta):
        return _undefined("enum", name)
    try:
        return kind[member] if isinstance(member, str) else kind(member)
    except (KeyError, ValueError):
        return Absent(f"is {member!r} of {name}, which now has {list(kind.__members__)}.")


def named_tuple(name: str, fields: dict[str, Any]) -> Any:
    kind = _named(name)
    if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return _undefined("named tuple", name)
    if tuple(fields) != kind._fields:
        return Absent(f"is a {name} of {tuple(fields)}, which now has {kind._fields}.")
    return tuple.__new__(kind, fields.values())


def _named(name: str) -> Any:
    module, _, path = name.partition(":")
    if moved.has_moved(module):
        return getattr(importlib.import_module(module), path, None)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _undefined(what: str, name: str) -> Absent:
    return Absent(f"needs the {what} {name}. Define or import it under that name before load().")
