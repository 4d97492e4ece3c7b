"""The tensors in a batch of any structure."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_MOST_LISTED = 6


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value` with `change` applied to each tensor, and to whatever else has a `to`."""
    if isinstance(value, Tensor):
        return change(value)
    # A BatchEncoding's `to` would move the user's own batch; a TensorDict must move as a whole.
    if isinstance(value, dict | UserDict) or (isinstance(value, Mapping) and not _has_to(value)):
        return refill(value, {key: map_tensors(change, item) for key, item in value.items()})
    # Before tuples: a PackedSequence is one, and keeps a part of itself on the CPU.
    if _has_to(value):
        return change(value)
    if isinstance(value, list):
        copied = copy.copy(value)
        copied[:] = [map_tensors(change, item) for item in value]
        return copied
    if isinstance(value, tuple):
        parts = [map_tensors(change, item) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if fields := named_fields(value):
        changed = copy.copy(value)
        for name, item in fields.items():
            object.__setattr__(changed, name, map_tensors(change, item))
        return changed
    return value


def _has_to(value: Any) -> bool:
    return callable(getattr(value, "to", None)) and not isinstance(value, type)


def named_fields(value: Any) -> dict[str, Any]:
    """The attributes of a dataclass or a namespace; nothing for any other value."""
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def refill(mapping: Any, items: dict[Any, Any]) -> Any:
    """A mapping of this one's type, keys and attributes, with other values."""
    if type(mapping) is dict:
        return items
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(items)
    filled = copy.copy(mapping)
    for key, value in items.items():
        filled[key] = value
    return filled


def listed(keys: Collection[Any], show: Callable[[Any], str] = repr) -> str:
    shown = ", ".join(map(show, list(keys)[:_MOST_LISTED])) or "nothing"
    more = len(keys) - _MOST_LISTED
    return shown + (f" and {more} more" if more > 0 else "")
