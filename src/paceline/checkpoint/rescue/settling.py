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

from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.group.threads import start_daemon
from paceline.tensors.device import record_event

_POLL_SECONDS = 0.02


class Settling:
    """On an accelerator it has a thread, which polls, since a wait would spin on a core."""

    def __init__(
        self, device: torch.device, recorder: FlightRecorder, has_loss: Callable[[], bool]
    ) -> None:
        self._device, self._recorder, self._has_loss = device, recorder, has_loss
        self._queue: SimpleQueue[tuple[torch.Event, Event] | None] = SimpleQueue()
        if device.type != "cpu":
            start_daemon("marks", self._follow)

    def here(self) -> Event:
        """It is set once the device has done the work queued so far, if the job has not failed."""
        settled = Event()
        if (event := record_event(self._device)) is None:
            settled.set()
        else:
            self._queue.put((event, settled))
        return settled

    def close(self) -> None:
        self._queue.put(None)

    def _follow(self) -> None:
        torch.accelerator.set_device_index(self._device)
        for event, settled in iter(self._queue.get, None):
            while not (event.query() or self._has_loss() or self._recorder.failure):
                time.sleep(_POLL_SECONDS)
            event.synchronize()
            if self._recorder.failure is not None:
                return
            settled.set()
