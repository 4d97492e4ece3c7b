"""Work that may fail on one process, and must then fail on all."""

from collections.abc import Callable
from typing import TypeVar

from paceline.group import Communicator, OutOfStepError

T = TypeVar("T")

_KINDS = (OSError, ValueError, TypeError, MemoryError, RuntimeError)


def together(comm: Communicator, what: str, work: Callable[[], T]) -> list[T]:
    """Every process's result, by rank. Where any raises, each raises its own error or another's."""
    try:
        result = work()
    except OutOfStepError:
        raise
    except Exception as error:
        comm.all_gather(what, (None, _portable(error, comm.rank)))
        raise
    results, errors = zip(*comm.all_gather(what, (result, None)), strict=True)
    for theirs in filter(None, errors):
        raise theirs
    return list(results)


def on_main(comm: Communicator, what: str, work: Callable[[], T]) -> T:
    """The result of work that the main process does for all."""
    result: T = together(comm, what, lambda: work() if comm.rank == 0 else None)[0]  # type: ignore[assignment]
    return result


def _portable(error: Exception, rank: int) -> Exception:
    """The nearest built-in error, since the user's own may not survive pickling."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"On process {rank}: {error.strerror}", error.filename)
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
    name = "" if type(error) is kind else f"{type(error).__name__}: "
    return kind(f"On process {rank}: {name}{error}")
