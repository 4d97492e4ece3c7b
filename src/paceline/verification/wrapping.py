"""Putting a probe around a function."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from paceline.group.monitor.flight_recorder import user_line


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def without_sinks(init: Any, tracker: Any, /, *args: Any, **kwargs: Any) -> None:
    """Around `Tracker.__init__`."""
    init(tracker, *args, **kwargs)
    tracker._outlets.clear()


def line() -> str:
    return user_line(sys._getframe())
