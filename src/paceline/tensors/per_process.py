"""The marker for saved state that differs between processes."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PerProcess:
    """Wraps the part of a `state_dict()` that each process has for itself.

    A checkpoint stores every process's `value`. Loading hands back all of them as `saved`, by the
    rank that saved them, since the number of processes may have changed. `value` is then this
    rank's, or None where there was no such rank, and `share` is `saved[rank::size]`.
    """

    value: Any
    saved: tuple[Any, ...] | None = None
    share: tuple[Any, ...] | None = None


def inherited(loaded: PerProcess) -> tuple[Any, ...]:
    """The saved values that this process takes over. Each goes to exactly one process."""
    return (loaded.value,) if loaded.share is None else loaded.share
