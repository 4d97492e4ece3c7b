"""What this process is waiting for, as another thread sees it."""

import contextlib
import gc
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from queue import SimpleQueue
from types import FrameType

import torch
import torch.distributed as dist

from paceline.group.monitor.diagnosis import RankStatus, spans
from paceline.group.monitor.flight_recorder import FlightRecorder, user_line
from paceline.group.threads import start_daemon
from paceline.group.transport import TorchTransport

_FSDPS = (TorchTransport.gather_shards.__code__, TorchTransport.reduce_scatter.__code__)


class Observer:
    """Call `tick` often. A gap of `longest_gap` seconds means that the process was suspended."""

    def __init__(self, recorder: FlightRecorder, device: torch.device, longest_gap: float) -> None:
        self.has_accelerator = device.type != "cpu"
        self._recorder = recorder
        self._device = device
        self._longest_gap = longest_gap
        self._seen_at = self._resumed_at = self._issued_at = time.monotonic()
        self._issued = 0
        self._reading_frames = threading.Lock()
        self._inside: tuple[float, float] | None = None  # First and last seen in a collective.
        self._probes: SimpleQueue[threading.Event] = SimpleQueue()
        if self.has_accelerator:
            start_daemon("probe", self._answer_probes)

    def tick(self) -> None:
        self._since(0.0)
        if (issued := self.issued_to_device()) != self._issued:
            self._issued, self._issued_at = issued, time.monotonic()

    def issued_to_device(self) -> int:
        return sum(self._recorder.collectives.on_devices().values()) if self.has_accelerator else 0

    def waited_in_call(self) -> float:
        return self._waited(self._recorder)

    def waited_in_collective(self) -> float:
        """In one of the script's own, as seen by calls that follow each other closely."""
        now = time.monotonic()
        first, last = self._inside or (now, now)
        first = first if now - last < self._longest_gap else now
        self._inside = (first, now) if self.is_in_collective() else None
        return now - first if self._inside else 0.0

    def waited_in_background(self) -> float:
        return max(map(self._waited, self._recorder.background()), default=0.0)

    def waited_for_device(self) -> float:
        """At most. A host can wait for its device on any line, and nothing shows that it does."""
        if not self.has_accelerator or self.issued_to_device() != self._issued:
            return 0.0
        return self._since(self._issued_at)

    def is_in_collective(self) -> bool:
        """Whether the script's thread is in a function of torch.distributed's, or of FSDP's."""
        with self._frame() as frame:
            stack = traceback.walk_stack(frame) if frame else ()
            return any(
                one.f_code.co_filename == dist.distributed_c10d.__file__ or one.f_code in _FSDPS
                for one, _ in stack
            )

    def line(self) -> str:
        with self._frame() as frame:
            return user_line(frame)

    @contextlib.contextmanager
    def _frame(self) -> Iterator[FrameType | None]:
        """Python 3.11 may collect garbage as it makes a frame object. If the frame's own thread
        runs meanwhile, the process crashes."""
        with self._reading_frames:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield sys._current_frames().get(self._recorder.thread)
            finally:
                if was_collecting:
                    gc.enable()

    def probe_device(self) -> threading.Event:
        """It is set once the device has done the work that it has been given so far."""
        done = threading.Event()
        if self.has_accelerator:
            self._probes.put(done)
        else:
            done.set()
        return done

    def status(self, poll: int, *, lost_contact: bool, exit: str | None) -> RankStatus:
        recorder = self._recorder
        # The main thread runs on. Reading the call first makes any error "has not waited yet".
        call = recorder.current_call()
        counts = recorder.counts.copy()
        on_devices = recorder.collectives.on_devices()
        unfinished = dict.fromkeys(on_devices, self.waited_for_device())
        background = None
        for other in recorder.background():
            if (theirs := other.current_call()) is not None:
                background, unfinished[theirs.group] = theirs, self._waited(other)
            counts |= other.counts
        return RankStatus(
            poll=poll,
            call=call,
            members=spans(recorder.groups[call.group]) if call else "",
            waited=self._since(recorder.last_progress) if call else 0.0,
            counts=counts | recorder.collectives.all() | on_devices,
            unfinished=unfinished,
            background=background,
            abandoned=recorder.abandoned,
            history=list(recorder.history.copy()),
            where=self.line(),
            lost_contact=lost_contact,
            exit=exit,
        )

    def _answer_probes(self) -> None:
        while done := self._probes.get():
            with contextlib.suppress(RuntimeError):  # A device that has failed waits for nothing.
                # Or this thread would start the machine's first GPU too, and take its memory.
                torch.accelerator.set_device_index(self._device)
                torch.accelerator.synchronize(self._device)
            done.set()

    def _waited(self, recorder: FlightRecorder) -> float:
        return self._since(recorder.last_progress) if recorder.open_calls else 0.0

    def _since(self, moment: float) -> float:
        """A wait starts again after a suspension: the ranks that it is for were stopped too."""
        now = time.monotonic()
        if now - self._seen_at > self._longest_gap:
            self._resumed_at = now
        self._seen_at = now
        return now - max(moment, self._resumed_at)
