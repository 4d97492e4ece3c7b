"""`Stop`: leave a loop on every process at the same step."""

import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Self

from paceline.group import Group, comm_of
from paceline.group.stop_polls import StopPolls
from paceline.launching.messages import signal_name

_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))


class Stop:
    """Any process may ask to stop, and so may a signal; `agreed()` tells all of them at once.

        stop = paceline.Stop(world)
        for step in steps:
            ...
            if stop.agreed():
                checkpoints.save(step.index)
                break

    The `signals` ask to stop, and no longer end the process, until `close()` or the end of a
    `with` block.
    """

    def __init__(self, world: Group, *, signals: Iterable[int] = _SIGNALS) -> None:
        self._comm = comm_of(world)
        self._asked: str | None = None
        self._reason: str | None = None
        numbers = set(signals)
        if numbers and threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "Only the main thread can listen for signals. "
                "Make the Stop there, or pass signals=()."
            )
        self._is_open = True
        self._earlier = {number: signal.getsignal(number) for number in numbers}
        for number in numbers:
            signal.signal(number, self._on_signal)

    @property
    def reason(self) -> str | None:
        """Why, once `agreed()` has been true: the lowest asking rank's words, or "SIGTERM"."""
        return self._reason

    def request(self, reason: str = "requested") -> None:
        """Ask to stop. One process is enough; it sends nothing, and any thread may call it."""
        if self._asked is None:
            self._asked = str(reason)

    def agreed(self) -> bool:
        """Whether any process has asked. Every process calls it, and all get the same answer."""
        asked, comm = self._asked, self._comm  # Read once: a signal may come at any moment.

        def poll() -> bool:
            with comm.agreed("Stop.agreed", int(asked is not None)) as anyone_asked:
                return bool(anyone_asked)

        if comm.size > 1 and not comm.context.attachment(StopPolls).run(poll, asked is not None):
            return False
        if self._reason is None:
            reasons = comm.all_gather("Stop.agreed", asked)
            self._reason = next((reason for reason in reasons if reason is not None), None)
        return self._reason is not None

    def close(self) -> None:
        """Give the signals back to their earlier handlers."""
        self._is_open = False
        for number in self._earlier:
            handler = signal.getsignal(number)
            # Stops may close in any order; the newest one's handler leads to the others'.
            while (
                isinstance(stop := getattr(handler, "__self__", None), Stop) and not stop._is_open
            ):
                handler = stop._earlier[number]
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.request(signal_name(number))
        earlier = self._earlier[number]
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)  # Another Stop's, say.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        raise TypeError("A Stop has no truth of its own. Write `if stop.agreed():`.")
