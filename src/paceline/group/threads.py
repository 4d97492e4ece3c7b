"""Threads that never hold up an exit."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator


def start_daemon(name: str, work: Callable[..., object], *args: object) -> threading.Thread:
    """Python 3.12 starts none once it runs exit handlers, so start early what they need."""
    thread = threading.Thread(target=work, args=args, name=f"paceline-{name}", daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def polite_threads() -> Iterator[None]:
    """On Linux, threads that start meanwhile never take a core from another when they wake.

    gloo's network thread spins while the thread that sends holds a lock. If it has taken that very
    thread's core, both wait for the end of a time slice, which is longer than a small collective.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
