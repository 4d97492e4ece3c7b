"""The one process-wide thing: what all of a process's groups have in common."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist

from paceline._torch.distributed import backends
from paceline.group.devices import default_backend
from paceline.group.late_checks import LateChecks
from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.group.monitor.lifelines import Lifelines
from paceline.group.monitor.watchdog import Watchdog
from paceline.group.signing import Signer
from paceline.group.threads import polite_threads
from paceline.group.transport import (
    TRANSPORT_GRACE,
    TorchTransport,
    Transport,
    break_process_groups,
    is_asynchronous,
)
from paceline.group.transport.shared_memory import open_shared_memory

T = TypeVar("T")

_ABORT_SECONDS = 2.0  # How long an exit waits for the aborts.


class DistributedContext:
    """Opens transports, and closes them all when the job fails or the process ends."""

    def __init__(
        self,
        device: torch.device,
        backend: str | None,
        timeout: float,
        store: dist.Store | None = None,
        rank: int = 0,
        size: int = 1,
    ) -> None:
        self.device = device
        self.backend = backend or default_backend(device)
        self.timeout = timeout
        self.store = store
        self.rank = rank
        self.size = size
        self.local_rank = 0  # Set once the ranks have found their machines.
        self.machines: Sequence[str] = ()  # The launcher's number for each rank's machine.
        self.start_id = ""  # The same on all ranks, and new at each start of the job.
        self.signer = Signer()
        self.recorder = FlightRecorder(rank)
        self._lifelines: Lifelines | None = None
        self._watchdog: Watchdog | None = None
        # A user who names a back end gets that one, for everything that it can carry.
        self._may_share_memory = backend is None and device.type == "cpu"
        self._transports: WeakSet[Transport] = WeakSet()
        self._aborts: list[threading.Thread] = []
        self._attachments: dict[tuple[Callable[[], Any], str | None], Any] = {}

    @functools.cached_property
    def late_checks(self) -> LateChecks:
        return LateChecks(self.recorder)

    @property
    def launched(self) -> bool:
        return self.store is not None

    @property
    def transport_timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout + TRANSPORT_GRACE)

    def attachment(self, kind: Callable[[], T], group: str | None = None) -> T:
        """The process's one `kind()`, or a group's, for objects that must find each other."""
        if (kind, group) not in self._attachments:
            self._attachments[kind, group] = kind()
        found: T = self._attachments[kind, group]
        return found

    def open_gloo(self, name: str, ranks: list[int]) -> Transport:
        """A transport of its own, so that its traffic cannot be taken for any other's."""
        assert self.store is not None
        store = dist.PrefixStore(f"gloo/{name}", self.store)
        rank = ranks.index(self.rank)
        with polite_threads():
            gloo = dist.ProcessGroupGloo(store, rank, len(ranks), self.transport_timeout)
        return self.keep(TorchTransport(gloo, torch.device("cpu"), self.transport_timeout))

    def private_group(self, ranks: Iterable[int]) -> Any:
        """A process group that the script's code does not use. Every rank of the job calls it."""
        with polite_threads() if self.device.type == "cpu" else contextlib.nullcontext():
            group = dist.new_group(list(ranks), timeout=self.transport_timeout)
        self.recorder.collectives.private.add(group)
        return group

    def open_devices(self, group: dist.ProcessGroup) -> Transport:
        """A transport for the device's tensors, over a `private_group`."""
        timeout = self.transport_timeout if dist.get_backend(group) == "gloo" else None
        return self.keep(TorchTransport(group, self.device, timeout))

    def fastest(self, fallback: Transport, *, setup: Transport, one_machine: bool) -> Transport:
        """Shared memory where every member can use it, and otherwise `fallback`."""
        if one_machine and self._may_share_memory:
            shared = open_shared_memory(setup, fallback, self.transport_timeout)
            if shared is not None:
                return self.keep(shared)
        return fallback

    def keep(self, transport: Transport) -> Transport:
        self._transports.add(transport)
        return transport

    def watch(self, lifelines: Lifelines | None, *, hosts_store: bool, owns_groups: bool) -> None:
        """Start the watchdog, unless this process is alone, and arrange to leave in good order."""
        assert self.store is not None
        watchdog, self._lifelines = None, lifelines
        if lifelines is not None:
            watchdog = Watchdog(
                self.recorder,
                self.store,
                lifelines,
                size=self.size,
                device=self.device,
                timeout=self.timeout,
                abort=self._abort,
            )
        self._watchdog = watchdog
        atexit.register(self._close, os.getpid(), watchdog, hosts_store, owns_groups)

    @property
    def lost(self) -> frozenset[int]:
        """The ranks that are known to be gone."""
        return frozenset() if self._lifelines is None else self._lifelines.lost

    def give_up(self, words: str) -> None:
        """Declare the job failed, on every rank that can be reached. It raises nothing itself."""
        if self._watchdog is not None:
            self._watchdog.give_up(words)

    def lose_machines(self, numbers: Collection[int]) -> None:
        """From any thread. Whatever waits for these machines' ranks then raises."""
        names = set(map(str, numbers))
        if self._lifelines is not None:
            self._lifelines.give_up(rank for rank, one in enumerate(self.machines) if one in names)

    def _abort(self) -> None:
        for transport in list(self._transports):
            transport.abort()
        self._aborts += break_process_groups()

    def _close(
        self, pid: int, watchdog: Watchdog | None, hosts_store: bool, owns_groups: bool
    ) -> None:
        if os.getpid() != pid:
            return
        crash = getattr(sys, "last_value", None)
        may_destroy = watchdog is None or watchdog.leave(crash, hosts_store=hosts_store)
        if crash is not None and self.recorder.failure is None:
            self._abort()  # Waiting for collectives that will never be joined would hang.
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in self._aborts:
            thread.join(max(0, deadline - time.monotonic()))
        # gloo's threads must end while the interpreter can still free their tensors.
        for transport in list(self._transports):
            transport.close()
        self.recorder.collectives.private.clear()
        if crash or self.recorder.failure or not may_destroy:
            # NCCL's destructor waits for the other ranks too, so it must never run.
            for one in filter(is_asynchronous, backends()):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(one.backend))
        elif owns_groups and dist.is_initialized():
            # In case a rank is killed at this very point.
            faulthandler.dump_traceback_later(self.timeout + TRANSPORT_GRACE, exit=True, file=2)
            dist.destroy_process_group()
            faulthandler.cancel_dump_traceback_later()
