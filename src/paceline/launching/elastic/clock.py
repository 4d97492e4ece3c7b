"""A clock for judging silence."""

import threading
import time


class AwakeClock:
    """It stands still while nobody reads it.

    So a launcher that was itself frozen, or held up by the rendezvous, does not take that time for
    the other machines' silence.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._read_at = time.monotonic()
        self._now = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            self._now += min(self._read_at - before, self._longest_gap)
            return self._now
