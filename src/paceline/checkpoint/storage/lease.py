"""One job's sole right to write under a prefix of an object store.

A job takes it by creating the next numbered object, and rewrites that object while it lives. The
highest number holds the lease. Clocks decide only when a newcomer stops waiting: a holder that
was taken for dead finds the higher number before it commits.
"""

import contextlib
import itertools
import os
import secrets
import socket
import threading
import time
import weakref
from typing import NamedTuple

from paceline.checkpoint.storage.fence import NO_FENCE, Fence
from paceline.urls import Url

BEAT_SECONDS = 5.0
_BEATS_TO_MISS = 3
_NAME = ".paceline.lease"
_RELEASED = b"released\n"
_held: "weakref.WeakSet[Lease]" = weakref.WeakSet()


class Sighting(NamedTuple):
    number: int
    contents: bytes
    at: float


def sighting(folder: Url) -> Sighting:
    while number := _highest(folder):
        with contextlib.suppress(FileNotFoundError):  # A newer holder has just removed it.
            return Sighting(number, _object(folder, number).read_bytes(), time.monotonic())
    return Sighting(0, _RELEASED, time.monotonic())


def lease_folder(folder: Url, earlier: Sighting | None = None, fence: Fence = NO_FENCE) -> "Lease":
    """The one that this process has already, or a new one. It lasts while it is referred to."""
    for lease in [lease for lease in _held if lease.folder == folder]:
        if lease.is_held():
            return lease
        lease.disown()
    first = now = sighting(folder)
    if fence.supersedes(now.contents):
        return Lease(folder, now.number + 1, fence)
    if earlier is not None and earlier[:2] == now[:2]:
        first = earlier
    while now.contents != _RELEASED and now.at < first.at + _BEATS_TO_MISS * BEAT_SECONDS:
        time.sleep(BEAT_SECONDS / 10)
        now = sighting(folder)
        if now.contents != _RELEASED and now[:2] != first[:2]:
            raise _taken(folder, now.contents)
    return Lease(folder, now.number + 1, fence)


class Lease:
    def __init__(self, folder: Url, number: int, fence: Fence) -> None:
        self.folder, self._number = folder, number
        who = f"process {os.getpid()} on {socket.gethostname()}"
        holder = f"{who}\n{fence.label}{secrets.token_hex(8)}"
        try:
            _object(folder, number).create(holder.encode())
        except FileExistsError:
            raise _taken(folder, sighting(folder).contents) from None
        if not self.is_held():
            raise _taken(folder, sighting(folder).contents)
        self._ending, self._disowned = threading.Event(), threading.Event()
        arguments = _object(folder, number), holder, self._ending, self._disowned
        thread = threading.Thread(target=_beat, args=arguments, name="paceline-lease", daemon=True)
        thread.start()
        self._release = weakref.finalize(self, _release, self._ending, thread)
        _held.add(self)
        for older in (one for one in _numbers(folder) if one < number):
            _object(folder, older).unlink()

    def is_held(self) -> bool:
        return _highest(self.folder) == self._number

    def disown(self) -> None:
        _held.discard(self)
        self._release.detach()
        self._disowned.set()
        self._ending.set()


def _beat(url: Url, holder: str, ending: threading.Event, disowned: threading.Event) -> None:
    for count in itertools.count():
        is_last = ending.wait(BEAT_SECONDS)
        if not disowned.is_set():
            with contextlib.suppress(OSError):  # The next save reports a store that is away.
                url.write_bytes(_RELEASED if is_last else f"{holder} {count}".encode(), patience=0)
        if is_last:
            return


def _release(ending: threading.Event, thread: threading.Thread) -> None:
    """The thread writes, since a finalizer may run in the store's own, which must not wait."""
    ending.set()
    if threading.current_thread() is threading.main_thread():
        thread.join(BEAT_SECONDS)


def _object(folder: Url, number: int) -> Url:
    return folder / _NAME / f"{number:08}"


def _numbers(folder: Url) -> list[int]:
    return [int(name) for name in (folder / _NAME).sizes() if name.isdecimal()]


def _highest(folder: Url) -> int:
    return max(_numbers(folder), default=0)


def _taken(folder: Url, contents: bytes) -> RuntimeError:
    holder = contents[:200].decode(errors="replace").partition("\n")[0]
    return RuntimeError(
        f"Another job ({holder}) is saving checkpoints to {folder}. "
        "Give each job a folder of its own, or wait for that one to end."
    )


def _forget_all() -> None:
    """A loader's worker must neither use nor release its parent's."""
    while _held:
        _held.pop()._release.detach()


os.register_at_fork(after_in_child=_forget_all)
