"""How processes that share memory wait for each other: by messages on local sockets."""

import contextlib
import os
import socket
import struct
import time
from datetime import timedelta
from weakref import WeakSet

from paceline.group.transport import TransportError

_TOKEN = struct.Struct("q")
_CREDENTIALS = struct.Struct("iII")
_SPIN_SECONDS = 1e-3


class Signals:
    """Each process sends to those 1, 2, 4... ranks ahead, so all have met after log2(size) hops.

    Set it up by `listen`, `connect` and `accept`; all members finish each before any goes on.
    The sockets' names are abstract, and leave no file behind.
    """

    def __init__(self, name: str, rank: int, size: int, timeout: timedelta) -> None:
        self.rank = rank
        self.size = size
        self._name = name
        self._timeout = struct.pack("ll", int(timeout.total_seconds()), 0)
        self._distances = [1 << hop for hop in range((size - 1).bit_length())]
        self._has_own_core = size <= len(os.sched_getaffinity(0))
        self._listeners: list[socket.socket] = []
        self._ahead: list[socket.socket] = []
        self._behind: list[socket.socket] = []
        _open.add(self)

    def listen(self) -> bool:
        try:
            for distance in self._distances:
                self._listeners.append(listener := _new_socket())
                listener.bind(self._address(self.rank, distance))
                listener.listen()
                listener.setblocking(False)
        except OSError:
            return False
        return True

    def connect(self) -> bool:
        try:
            for distance in self._distances:
                self._ahead.append(peer := _new_socket())
                peer.connect(self._address((self.rank + distance) % self.size, distance))
        except OSError:
            return False
        return all(map(_is_same_user, self._ahead))

    def accept(self) -> bool:
        try:
            for listener in self._listeners:
                self._behind.append(peer := listener.accept()[0])
                listener.close()
                peer.setblocking(True)
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, self._timeout)
        except OSError:
            return False
        return all(map(_is_same_user, self._behind))

    def meet(self, purpose: int, may_spin: bool) -> None:
        """Return once all have come. Raises if a neighbour came for another `purpose`."""
        token = _TOKEN.pack(purpose)
        try:
            for ahead, behind in zip(self._ahead, self._behind, strict=True):
                ahead.send(token, socket.MSG_NOSIGNAL)
                answer = _poll(behind) if may_spin and self._has_own_core else None
                if (behind.recv(_TOKEN.size) if answer is None else answer) != token:
                    raise TransportError("A process on this machine has left, or is out of step.")
        except OSError as error:
            raise TransportError("A process on this machine has left.") from error

    def pass_on(self, descriptor: int | None) -> int | None:
        """Hand the first process's file descriptor, or its lack of one, to all."""
        try:
            if self.rank > 0:
                descriptor = next(iter(socket.recv_fds(self._behind[0], 1, 1)[1]), None)
            if self.rank < self.size - 1:
                socket.send_fds(self._ahead[0], [b"."], [] if descriptor is None else [descriptor])
        except OSError as error:
            raise TransportError("A process on this machine has left.") from error
        return descriptor

    def abort(self) -> None:
        for peer in self._ahead + self._behind:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for opened in self._listeners + self._ahead + self._behind:
            opened.close()

    def _address(self, rank: int, distance: int) -> str:
        return f"\0{self._name}-{rank}-{distance}"


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _poll(peer: socket.socket) -> bytes | None:
    """Waking from sleep takes longer than a peer that is nearly there."""
    deadline = time.perf_counter() + _SPIN_SECONDS
    while time.perf_counter() < deadline:
        with contextlib.suppress(BlockingIOError):
            return peer.recv(_TOKEN.size, socket.MSG_DONTWAIT)
    return None


def _close_inherited() -> None:
    # A loader's worker that kept these open would hide its parent's death from the others.
    for signals in _open:
        signals.close()


_open: WeakSet[Signals] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
