"""Calling a sink, on a thread of its own where it allows that, so that no log stops training."""

import atexit
import contextvars
import queue
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paceline.group import Group, comm_of
from paceline.group.late_checks import user_level
from paceline.tracking.values import size_of

# The caller waits for a prompt sink, so that what it has logged is written. It earns the time for
# that with each call, and may save up a little.
_SECONDS_EARNED = 0.005
_SECONDS_SAVED = 1.0
_MOST_BYTES = 2**28
_BYTES_OF_A_CALL = 2048
_TIMEOUT = 60.0
# For a sink in the caller's thread.
_SLOW_SECONDS = 1.0
_REST_PER_SECOND_LOST = 20


@dataclass
class Call:
    """One call of a sink's method."""

    method: str
    arguments: tuple[Any, ...] = ()
    size: int = 0
    function: Callable[..., None] | None = None  # Runs in place of the method.
    made_at: float = field(default_factory=time.time)
    is_followed: bool = False  # Whether more calls are waiting behind it.
    notices: list[str] = field(default_factory=list)
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)


# For a sink to read, during the call. It is None where the script calls a sink itself.
current_call = contextvars.ContextVar[Call | None]("current_call", default=None)


def default_timeout(world: Group) -> float:
    """Well within the time for which the other ranks would wait for this one."""
    return min(_TIMEOUT, comm_of(world).context.timeout / 4)


class Outlet:
    """Makes a sink's calls in order. Their failures warn, once for each unbroken run of them."""

    def __init__(self, sink: Any, timeout: float, name: str | None = None) -> None:
        self.is_open = False
        self._sink = sink
        self._name = name or type(sink).__name__
        self._timeout = timeout
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # The script may log from several threads.

    def __enter__(self) -> None:
        self._queue: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._pending: deque[Call] = deque()
        self._bytes = self._dropped = 0
        self._seconds = _SECONDS_SAVED
        self._is_failing = self._is_late = self._was_slow = False
        self._rests_until = 0.0
        if _runs_in_background(self._sink):
            serving = (self._serve, self._queue, self._thread)
            self._thread = threading.Thread(
                target=contextvars.copy_context().run, args=serving, name="paceline-sink"
            )
            self._thread.daemon = True
            self._thread.start()
        opening = self._submit(Call("__enter__"))
        if not opening.done.wait(self._timeout):
            self._is_late = True
            _warn(
                f"{self._name} has not opened in {self._timeout:g} s. The run goes on, and keeps "
                "this sink's values until it has."
            )
        elif opening.error is not None:
            self._submit(Call("__exit__"))
            raise opening.error
        atexit.register(self._drain)  # For a script that never closes it.

    def __exit__(self, *error: Any) -> None:
        atexit.unregister(self._drain)
        self._submit(Call("__exit__", error))
        self._drain()

    def call(
        self,
        method: str,
        values: dict[str, Any],
        *rest: Any,
        function: Callable[..., None] | None = None,
    ) -> None:
        if self._thread is None:
            self._call_here(Call(method, (values, *rest), function=function))
            return
        self._report()
        size = _BYTES_OF_A_CALL + size_of(values)
        if self._pending and self._bytes + size > _MOST_BYTES:
            self._dropped += 1
            if self._dropped == 1:
                _warn(
                    f"{self._name} is {_MOST_BYTES >> 20} MiB of values behind. The run goes on; "
                    "this sink lacks newer values until it catches up."
                )
            return
        is_idle, started = not self._pending, time.perf_counter()
        call = self._submit(Call(method, (values, *rest), size, function))
        if is_idle:
            self._seconds = min(self._seconds + _SECONDS_EARNED, _SECONDS_SAVED)
            call.done.wait(self._seconds)
            self._seconds = max(0, self._seconds - (time.perf_counter() - started))
        self._report()

    def _call_here(self, call: Call) -> None:
        if (started := time.monotonic()) < self._rests_until:
            return
        self._submit(call)
        self._report()
        if (lost := time.monotonic() - started) <= _SLOW_SECONDS:
            return
        if call.error is not None:  # An unreachable server would otherwise stall every step.
            self._rests_until = started + lost * _REST_PER_SECOND_LOST
        if not self._was_slow:
            self._was_slow = True
            _warn(
                f"{self._name}.{call.method} held the script up for {lost:.0f} s. Give the sink "
                "`background = True`, and it runs on a thread of its own."
            )

    def _submit(self, call: Call) -> Call:
        with self._lock:
            self._pending.append(call)
            self._bytes += call.size
            if self._thread is not None:
                self._queue.put(call)
        if self._thread is None:
            self._make(call)
        return call

    def _serve(self, calls: queue.SimpleQueue[Call], earlier: threading.Thread | None) -> None:
        if earlier is not None:  # The last `with` block may have left it behind.
            earlier.join()
        while True:
            call = calls.get()
            call.is_followed = not calls.empty()
            self._make(call)
            if call.method == "__exit__":
                return

    def _make(self, call: Call) -> None:
        token = current_call.set(call)
        try:
            function = call.function or getattr(self._sink, call.method, None)
            if (self.is_open or call.method == "__enter__") and function is not None:
                function(*call.arguments)
        except BaseException as error:  # noqa: BLE001 (reported in the caller's thread)
            call.error = error
        current_call.reset(token)
        if call.method in ("__enter__", "__exit__"):
            self.is_open = call.method == "__enter__" and call.error is None
        call.done.set()

    def _drain(self) -> None:
        with self._lock:
            last = self._pending[-1] if self._pending else None
        is_done = last is None or last.done.wait(self._timeout)
        self._is_late = True
        self._report()
        unwritten = self._dropped + sum(call.size > 0 for call in list(self._pending))
        if not is_done:
            _warn(
                f"{self._name} has not finished in {self._timeout:g} s, so the run goes on without "
                f"it. It lacks the values of {unwritten} calls. Check its server or disk."
            )
        elif unwritten:
            _warn(f"{self._name} lacks the values of {unwritten} calls, made while it was behind.")

    def _report(self) -> None:
        """In the caller's thread, so that warnings point at the script and obey its filters."""
        with self._lock:
            while self._pending and self._pending[0].done.is_set():
                call = self._pending.popleft()
                self._bytes -= call.size
                self._report_call(call)
            if not self._pending:
                self._is_late = False
            elif not self._is_late and time.time() - self._pending[0].made_at > self._timeout:
                self._is_late = True
                _warn(
                    f"{self._name} is over {self._timeout:g} s behind. The run goes on, and keeps "
                    "this sink's values until it catches up. Check its server or disk."
                )

    def _report_call(self, call: Call) -> None:
        for notice in call.notices:
            _warn(notice)
        error, was_failing, self._is_failing = call.error, self._is_failing, call.error is not None
        if error is not None and not isinstance(error, Exception):
            raise error  # The sink has called `sys.exit`, say.
        if error is not None and (not was_failing or call.method == "__exit__"):
            is_shut = call.method == "__enter__"
            lack = "gets no values" if is_shut else "lacks values until it works again"
            _warn(
                f"{self._name}.{call.method} failed with {type(error).__name__}: {error}. "
                f"The run goes on; this sink {lack}."
            )


def _runs_in_background(sink: Any) -> bool:
    """A script's own `log` may read the model, so it does not inherit the setting."""
    for holder in (sink, *type(sink).__mro__):
        if {"background", "log"} & getattr(holder, "__dict__", {}).keys():
            return vars(holder).get("background") is True
    return False


def warn_of_replay(sink: object, first: int, last: int) -> None:
    """For a service that cannot replace values."""
    call = current_call.get()
    (call.notices.append if call else _warn)(
        f"This {type(sink).__name__} run has values up to step {last} already, and keeps them: "
        f"steps {first} to {last} are not written again. For a new run, give another id."
    )


def _warn(words: str) -> None:
    warnings.warn(words, stacklevel=user_level())
