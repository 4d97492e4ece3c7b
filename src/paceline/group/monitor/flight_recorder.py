"""A process's own record of the calls that it makes with others. Keeping it sends nothing."""

import contextlib
import copy
import ctypes
import functools
import os
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import NamedTuple
from weakref import ref

import torch

from paceline.group.monitor.collectives import CollectiveCounts
from paceline.group.transport import is_transport_error

_LIBRARIES = (
    f"{Path(__file__).parents[2]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
    "<frozen ",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_REMEMBERED_CALLS = 64


class OutOfStepError(RuntimeError):
    """The processes did not make the same calls in the same order, or one of them is gone."""


class Call(NamedTuple):
    group: str
    number: int  # Counts a group's calls from 1.
    what: str
    where: str


class Abandoned(NamedTuple):
    """A call that a process left by an error, and its counts of calls and collectives then."""

    call: Call
    error: str
    counts: dict[str, int]


class FlightRecorder:
    """One thread's calls.

    Attributes:
        failure: once it is set, every call raises it, on entering and on leaving.
        told: set once the script has been given `failure`.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.groups: dict[str, list[int]] = {}
        self.counts: dict[str, int] = {}
        self.history: deque[Call] = deque(maxlen=_REMEMBERED_CALLS)
        self.open_calls: list[Call] = []
        self.last_progress = time.monotonic()
        self.thread = threading.get_ident()
        self.collectives = CollectiveCounts()
        self.abandoned: Abandoned | None = None
        self.failure: Exception | None = None
        self.told = threading.Event()
        # The watchdog's: asks the other processes why a transport broke, and sets `failure`.
        self.investigate: Callable[[], None] = lambda: None
        self._background: list[ref[FlightRecorder]] = []
        # It keeps an interrupt from following a `check` that has raised the same error.
        self._telling = threading.RLock()
        self._is_interrupted = False

    def for_background(self) -> "FlightRecorder":
        """A recorder for another thread, whose waits the watchdog limits too."""
        recorder = FlightRecorder(self.rank)
        recorder.investigate = functools.partial(self._pass_failure_to, weak := ref(recorder))
        self._background = [*map(ref, self.background()), weak]
        return recorder

    def _pass_failure_to(self, weak: "ref[FlightRecorder]") -> None:
        if (recorder := weak()) is not None:
            recorder.failure = copy.copy(self.failure)

    def background(self) -> list["FlightRecorder"]:
        return [recorder for weak in self._background if (recorder := weak()) is not None]

    def current_call(self) -> Call | None:
        return next(iter(self.open_calls[-1:]), None)

    def fail(self, error: Exception, *, interrupt: bool) -> None:
        """From another thread. `interrupt`: outside a call, raise it wherever the script is."""
        with self._telling:
            self.failure = error
            if interrupt and not self.open_calls:
                self.interrupt()

    def interrupt(self) -> None:
        """From another thread: raise `failure` as soon as this one runs Python code again."""
        with self._telling:
            if self._is_interrupted or self.told.is_set() or not _script_runs():
                return
            self._is_interrupted = True
            # The interpreter takes only a class, which it calls in that thread.
            base = type(self.failure)
            kind = type(base.__name__, (base,), {"__new__": lambda *_: self._tell()})
            thread = ctypes.c_ulong(self.thread)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(kind))

    def check(self, error: BaseException | None = None) -> None:
        """Raise the job's failure, if it has one, in place of an `error` that follows from it."""
        if self.failure is None or error is self.failure:
            return
        if error is not None and is_transport_error(error):
            raise self._tell() from None
        if isinstance(error, Exception | None):
            raise self._tell()

    def _tell(self) -> Exception:
        with self._telling:
            assert self.failure is not None
            if _script_runs():  # An exit handler's exception would leave the status at 0.
                self.told.set()
            return self.failure

    def add_group(self, name: str, ranks: list[int]) -> None:
        self.groups[name] = ranks
        self.counts[name] = 0

    def record(self, group: str, what: str, where: str | None = None) -> Call:
        self.check()
        self.counts[group] = number = self.counts[group] + 1
        call = Call(group, number, what, where or user_line(sys._getframe()))
        self.history.append(call)
        self.last_progress = time.monotonic()
        return call

    def advance(self, group: str, what: str) -> None:
        """Record one more collective of a call that is under way, such as a sharded forward."""
        where = self.open_calls[-1].where if self.open_calls else None
        call = self.record(group, what, where)
        if self.open_calls:
            self.open_calls[-1] = call

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """Put around a wait for a GPU, which may still be in the last call. It records none."""
        depth = len(self.open_calls)
        if self.history:
            self.open_calls.append(self.history[-1])
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            del self.open_calls[depth:]
            self.check(error)


class TrackedCall:
    """The span of one call, in which this process may have to wait for others."""

    __slots__ = ("_call", "_recorder")

    def __init__(self, recorder: FlightRecorder, group: str, what: str) -> None:
        self._recorder = recorder
        self._call = recorder.record(group, what)

    def __enter__(self) -> Call:
        self._recorder.open_calls.append(self._call)
        return self._call

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder = self._recorder
        try:
            if error is not None and is_transport_error(error):
                recorder.investigate()
            elif error is not None and not isinstance(error, OutOfStepError):
                counts = recorder.counts | recorder.collectives.all()
                recorder.abandoned = Abandoned(self._call, type(error).__name__, counts)
        finally:
            recorder.open_calls.pop()
            recorder.last_progress = time.monotonic()
        recorder.check(error)  # After an abort, a wait for a device returns as if all were well.


def _script_runs() -> bool:
    return threading.main_thread().is_alive()


def is_library(file: str) -> bool:
    """Whether it is Paceline's, torch's or Python's own."""
    return file.startswith(_LIBRARIES) or (
        file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    )


def user_line(frame: FrameType | None) -> str:
    """The innermost file:line of a stack that is not Paceline's, torch's or Python's own."""
    while frame is not None:
        file = frame.f_code.co_filename
        if frame.f_back is None or not is_library(file):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
