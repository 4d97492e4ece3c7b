"""`load`'s `skip`: what stays as the script has built it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

_MOST_LINES = 8


@dataclass(frozen=True)
class Skip:
    names: frozenset[str]
    parts: Mapping[str, frozenset[str]]  # By the object's name.

    @classmethod
    def of(cls, given: Iterable[str], objects: Mapping[str, Any]) -> Self:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            example = given if isinstance(given, str) else "engine.settings"
            raise TypeError(f"skip={given!r}: give a list of names, as in skip=[{example!r}].")
        chosen = list(given)
        known = [
            one
            for name, obj in objects.items()
            for one in (name, *(f"{name}.{part}" for part in parts_of(obj)))
        ]
        if unknown := [one for one in chosen if not isinstance(one, str) or one not in known]:
            raise ValueError(f"skip has {unknown[0]!r}, which is not one of {known}.")
        parts = {
            name: frozenset(part for part in parts_of(obj) if f"{name}.{part}" in chosen)
            for name, obj in objects.items()
        }
        return cls(frozenset(objects.keys() & chosen), parts)

    def spelled(self, *more: str) -> list[str]:
        """As the user would pass it."""
        parts = (f"{name}.{part}" for name, some in self.parts.items() for part in some)
        return sorted({*self.names, *parts, *more})


def parts_of(obj: object) -> tuple[str, ...]:
    return tuple(getattr(type(obj), "_skippable", ()))


def notice_of_replaced(replaced: Mapping[str, list[str]], skip: Skip) -> str:
    lines = [f"  {name}, {line}" for name, some in replaced.items() for line in some]
    if more := lines[_MOST_LINES:]:
        lines[_MOST_LINES:] = [f"  and {len(more)} more"]
    keeping = skip.spelled(*(f"{name}.settings" for name in replaced))
    fix = f"To keep the script's, load with skip={keeping}."
    return "\n".join(["The checkpoint's settings replace this script's.", *lines, fix])
