"""`launch`: run a function on several processes."""

import contextlib
import pickle
import signal
from collections.abc import Callable
from typing import Any, TypeVar

from paceline.launching.job import Job
from paceline.launching.launcher import supervise
from paceline.launching.messages import Failure
from paceline.launching.pickling import Pickled

T = TypeVar("T")


def launch(fn: Callable[..., T], *args: Any, processes: int | None = None) -> list[T]:
    """Call `fn(*args)` on new processes of this machine, and return their results by rank.

    `fn` calls `paceline.init()` as a script would. It may be defined in a notebook, and the caller
    may already have used autograd or a GPU: the processes start afresh, with copies of `fn`, of
    `args` and of the globals that `fn` names. If one raises, all end, and its exception is raised
    here with its traceback in a note.

    Args:
        processes: how many; by default one per GPU, or one where there is none.
    """
    if not callable(fn):
        raise TypeError(
            f"launch takes a function, not a {type(fn).__name__}. "
            "Write launch(train, *args), and not launch(train(*args))."
        )
    try:
        call = Pickled(fn, *args)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"The function, an argument or a global that it names cannot be sent: {error} "
            "(make such objects inside the function)."
        ) from error
    return results_of(Job(function=call, processes=processes))


def results_of(job: Job) -> list[Any]:
    """Run a job's function, and return this machine's results or raise the first cause."""
    outcome = supervise(job)
    if outcome.failure is not None:
        raise _exception_for(outcome.failure)
    return [pickle.loads(result) for _, result in sorted(outcome.results.items())]


def _exception_for(failure: Failure) -> BaseException:
    if failure.status == 128 + signal.SIGINT:
        return KeyboardInterrupt()
    if failure.exception is not None:
        with contextlib.suppress(Exception):  # Say its class needs arguments that it does not keep.
            error: BaseException = pickle.loads(failure.exception)
            error.add_note(f"\n{failure}")
            return error
    return RuntimeError(str(failure))
