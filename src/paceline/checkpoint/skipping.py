"""`load`'s `skip`: what stays as the script has built it."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch.optim.lr_scheduler import LRScheduler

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


def _replaced_settings(obj: Any, planned: Any) -> list[str]:
    """A line for each setting of the script's that loading this tree would replace."""
    if hasattr(obj, "_replaced_settings"):
        return list(obj._replaced_settings(planned))
    if not isinstance(obj, LRScheduler) or not type(obj).__module__.startswith("torch."):
        return []
    # One that the script steps itself. Stepping leaves its arguments alone.
    names = set(inspect.signature(type(obj)).parameters) - {"last_epoch"}
    return [
        f"{name}: saved {planned[name]}, script {value}"
        for name, value in obj.state_dict().items()
        if name in names & planned.keys()
        and isinstance(value, int | float | str | Counter)
        and planned[name] != value
    ]


def notice_of_replaced(
    objects: Mapping[str, Any], trees: Mapping[str, Any], skip: Skip
) -> str | None:
    found = {name: _replaced_settings(obj, trees[name]) for name, obj in objects.items()}
    if not (replaced := {name: lines for name, lines in found.items() if lines}):
        return None
    lines = [f"  {name}, {line}" for name, some in replaced.items() for line in some]
    if more := lines[_MOST_LINES:]:
        lines[_MOST_LINES:] = [f"  and {len(more)} more"]
    whole = [name for name in replaced if "settings" not in parts_of(objects[name])]
    keeping = skip.spelled(*(name if name in whole else f"{name}.settings" for name in replaced))
    fix = f"To keep the script's, load with skip={keeping}."
    fix += f" Then step {whole} up to where the run is." if whole else ""
    return "\n".join(["The checkpoint's settings replace this script's.", *lines, fix])
