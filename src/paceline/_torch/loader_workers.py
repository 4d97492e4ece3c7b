"""Keeping loaders' workers alive through a signal to the whole job, so that a rank can still save.

torchrun signals a rank's process group, and SLURM every process of a step. torch's workers die of
that, and their death raises an error in the rank wherever it is. A shielded worker leaves such
signals to its rank, and ends when the rank tells it to or is gone.

A stream may start a DataLoader anywhere, long before a `Stop` exists, and torch has no hook for
that. So `Process.start` is wrapped, and knows a worker by its target.
"""

import contextlib
import functools
import gc
import inspect
import multiprocessing.util
import os
import signal
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")
_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP", "SIGXCPU")
_FROM_SCHEDULERS = {number for number in signal.Signals if number.name in _NAMES}
_ENDING_SECONDS = 1.0


@functools.cache
def shield_loader_workers() -> None:
    """Of every DataLoader and StatefulDataLoader that this process starts from now on."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows has no such signals.
        return
    plain_start = BaseProcess.start

    @functools.wraps(plain_start)
    def start(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__module__", None) in _WORKER_MODULES:
            _start_shielded(process, plain_start)
        elif _start_method(process) == "forkserver":
            # Workers end with their fork server, so it keeps the mask, whichever process starts it.
            process.paceline_unmasking = _Unmasking()
            _start_masked(process, plain_start)
        else:
            plain_start(process)

    BaseProcess.start = start  # type: ignore[method-assign,assignment]


def _start_method(process: Any) -> str:
    chosen = getattr(process, "_start_method", None) or multiprocessing.get_start_method(True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def _start_shielded(process: Any, start: Callable[[Any], None]) -> None:
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    theirs, ours = multiprocessing.Pipe(duplex=False)
    multiprocessing.util.register_after_fork(ours, Connection.close)
    call = inspect.signature(process._target).bind(*process._args)
    collects = gc.isenabled()
    call.arguments["init_fn"] = _Shield(call.arguments["init_fn"], handled, theirs, collects)
    process._args = call.args
    gc.disable()  # In a forked worker, until it has set the rank's objects aside.
    try:
        with theirs:
            _start_masked(process, start)
    finally:
        if collects:
            gc.enable()
    # Python's exit handler goes past `Process.terminate`, to this.
    process._popen.terminate = functools.partial(_terminate, weakref.proxy(process._popen), ours)


def _start_masked(process: BaseProcess, start: Callable[[Any], None]) -> None:
    """A child inherits the mask, which covers the seconds that a spawned one takes to start."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_SCHEDULERS)
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class _Unmasking:
    """It takes effect in the child that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, _FROM_SCHEDULERS)


def _terminate(popen: Any, line: Connection) -> None:
    """In place of SIGTERM, by which torch ends a stuck worker, and Python all of them at exit."""
    with contextlib.suppress(OSError):
        line.send_bytes(b"")
    popen.wait(_ENDING_SECONDS)
    popen.kill()


@dataclass
class _Shield:
    """A `worker_init_fn`, since torch sets its own SIGTERM handler just before it calls that."""

    users_function: Callable[[int], None] | None
    handled: set[signal.Signals]  # By the rank, as for a `Stop` with signals of its own.
    line: Connection
    collects: bool  # Whether the rank has the garbage collector on.

    def __call__(self, worker: int) -> None:
        # The rank's garbage may hold a gloo group, whose destructor waits for the rank's threads.
        gc.freeze()
        if self.collects:
            gc.enable()
        threading.Thread(target=self._end_with_rank, name="paceline-shield", daemon=True).start()
        for number in self.handled | _FROM_SCHEDULERS:
            is_unhandled = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
            if is_unhandled or number == signal.SIGTERM:
                # Not SIG_IGN, nor the mask: programs that the dataset starts would inherit those.
                signal.signal(number, lambda number, frame: None)
                signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FROM_SCHEDULERS)
        if self.users_function is not None:
            self.users_function(worker)

    def _end_with_rank(self) -> None:
        self.line.poll(None)  # A message, or the end of the rank.
        os._exit(0)
