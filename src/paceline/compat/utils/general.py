"""Accelerate's small helpers for plain Python values. None of them needs torch."""

import operator
import sys
from typing import Any


def convert_bytes(size: float) -> str:
    """A number of bytes as text, in the largest unit that it fills: 1500 gives "1.46 KB"."""
    for unit in ("bytes", "KB", "MB", "GB", "TB"):
        if size < 1024:
            return f"{round(size, 2)} {unit}"
        size /= 1024
    return f"{round(size, 2)} PB"


def get_pretty_name(obj: Any) -> str:
    """The name of a class, function or module, and for anything else that of its class."""
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None)
    return str(name or type(obj).__qualname__)


def merge_dicts(source: dict[Any, Any], destination: dict[Any, Any]) -> dict[Any, Any]:
    """Write `source` into `destination`, level by level, and return `destination`."""
    for key, value in source.items():
        if isinstance(value, dict):
            inner = destination.get(key)
            value = merge_dicts(value, inner if isinstance(inner, dict) else {})
        destination[key] = value
    return destination


def recursive_getattr(obj: Any, attr: str) -> Any:
    return operator.attrgetter(attr)(obj)


def are_libraries_initialized(*library_names: str) -> list[str]:
    """Those of these modules that have been imported."""
    return [name for name in library_names if name in sys.modules]
