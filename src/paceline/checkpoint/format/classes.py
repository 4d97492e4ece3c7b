"""Enums and named tuples, stored by their class's name. Loading imports nothing of a user's."""

import enum
import sys
from dataclasses import dataclass
from typing import Any, TypeGuard

from paceline import moved


@dataclass(frozen=True)
class Absent:
    """Stands for a value whose class this run lacks. It only matters to whoever would get it."""

    reason: str


def is_named_tuple(value: object) -> TypeGuard[Any]:
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make")


def name_of(kind: type) -> str | None:
    """As in `package.module:Outer.Inner`. None where that name does not lead back to it."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    return name if _named(name) is kind else None


def member_name(member: enum.Enum) -> Any:
    """A combination of flags has no name, and goes by its number."""
    return member.name if member.name in type(member).__members__ else member.value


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
        return moved.find(module, path)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _undefined(what: str, name: str) -> Absent:
    return Absent(f"needs the {what} {name}. Define or import it under that name before load().")
