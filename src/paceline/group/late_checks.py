"""Checks on numbers that a device has yet to compute, made a step later so that nothing stalls."""

import sys
from collections.abc import Callable, Hashable
from itertools import takewhile
from traceback import walk_stack
from typing import Any

from torch import Tensor

from paceline.group.exiting import before_exit, has_crashed
from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.tensors.device import AsyncHostCopy


class LateChecks:
    """All of one process's. A last step has no later one, so its checks are made when its `Steps`
    end, when an engine's state is read, or at the latest when the process exits.
    """

    def __init__(self, recorder: FlightRecorder) -> None:
        self._recorder = recorder
        self._unread: dict[Hashable, tuple[AsyncHostCopy, Callable[[Any], None]]] = {}
        before_exit(self._finish)

    def put_off(self, topic: Hashable, values: Tensor, check: Callable[[Any], None]) -> None:
        """Make the topic's last check, and keep this one. `check` gets `values` as Python's.

        Both are kept beyond their engine, so neither may hold a model.
        """
        copy = AsyncHostCopy(values)
        self.make(topic)
        self._unread[topic] = copy, check

    def make(self, topic: Hashable) -> None:
        if topic in self._unread:
            copy, check = self._unread.pop(topic)
            try:
                values = copy.read()
                self._recorder.check()  # An abort ends a wait as if all were well.
                check(values)
            except Exception:
                self._unread.clear()  # What they would find follows from this.
                raise

    def pending(self) -> list[tuple[AsyncHostCopy, Callable[[Any], None]]]:
        return list(self._unread.values())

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
