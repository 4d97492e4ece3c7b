"""Which marks an accelerator had reached before the job failed.

The host runs ahead of its device, and an abort ends the device's collectives where they stand. So a
mark may follow a step whose sums were never made. One that the device passed while the job had not
failed cannot, since the failure is always noted before the abort.
"""

import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Event

import torch

from paceline.checkpoint.rescue.marks import Mark
from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.group.threads import start_daemon

_POLL_SECONDS = 0.02


class Settling:
    """A thread that sets each mark's `settled`. It polls, since a wait would spin on a core."""

    def __init__(self, recorder: FlightRecorder, has_loss: Callable[[], bool]) -> None:
        self._recorder, self._has_loss = recorder, has_loss
        self._queue: SimpleQueue[tuple[torch.Event, Event] | None] = SimpleQueue()
        start_daemon("marks", self._follow)

    def add(self, mark: Mark) -> None:
        if mark.event is not None:
            self._queue.put((mark.event, mark.settled))

    def close(self) -> None:
        self._queue.put(None)

    def _follow(self) -> None:
        for event, settled in iter(self._queue.get, None):
            torch.accelerator.set_device_index(event.device)
            while not (event.query() or self._has_loss() or self._recorder.failure):
                time.sleep(_POLL_SECONDS)
            event.synchronize()
            if self._recorder.failure is not None:
                return
            settled.set()
