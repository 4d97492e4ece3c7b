"""Checks on numbers that a device has yet to compute, made a step later so that nothing stalls."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile
from traceback import walk_stack
from typing import Any

from torch import Tensor

from paceline.group.exiting import before_exit, has_crashed
from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.tensors.device import AsyncHostCopy

_MOST_UNREAD = 16  # Of one topic, so that a step of very many calls still reports in time.

_Unread = tuple[AsyncHostCopy, Callable[[Any], None]]


class LateChecks:
    """All of one process's. A last step has no later one, so its checks are made when its `Steps`
    end, when an engine's state is read, or at the latest when the process exits.
    """

    def __init__(self, recorder: FlightRecorder) -> None:
        self._recorder = recorder
        self._unread: dict[Hashable, list[_Unread]] = {}
        self._is_same_step = False
        before_exit(self._finish)

    @contextlib.contextmanager
    def same_step(self, is_same: bool) -> Iterator[None]:
        """Around a step's further calls, which must not wait for what its first has queued."""
        outer, self._is_same_step = self._is_same_step, is_same
        try:
            yield
        finally:
            self._is_same_step = outer

    def put_off(self, topic: Hashable, values: Tensor, check: Callable[[Any], None]) -> None:
        """Make the topic's earlier checks, and keep this one. `check` gets `values` as Python's.

        Both are kept beyond their engine, so neither may hold a model.
        """
        copy = AsyncHostCopy(values)
        if not self._is_same_step or len(self._unread.get(topic, ())) == _MOST_UNREAD:
            self.make(topic)
        self._unread.setdefault(topic, []).append((copy, check))

    def make(self, topic: Hashable) -> None:
        for copy, check in self._unread.pop(topic, ()):
            try:
                values = copy.read()
                self._recorder.check()  # An abort ends a wait as if all were well.
                check(values)
            except Exception:
                self._unread.clear()  # What they would find follows from this.
                raise

    def pending(self) -> list[_Unread]:
        return [one for some in self._unread.values() for one in some]

    def make_all(self) -> None:
        for topic in list(self._unread):
            self.make(topic)

    def _finish(self) -> list[Exception]:
        try:
            if not (has_crashed() or self._recorder.failure):
                self.make_all()
        except Exception as error:  # noqa: BLE001 (it ends the process)
            return [error]
        return []


def user_level() -> int:
    """The `stacklevel` of the script's line, for a warning that any of several calls may give."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
    ours = takewhile(lambda name: name.partition(".")[0] in ("paceline", "contextlib"), modules)
    return len(list(ours)) + 1
