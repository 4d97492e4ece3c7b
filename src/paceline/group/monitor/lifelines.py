"""Idle sockets between ranks, which the kernel closes when a process dies.

NCCL raises nothing for a dead peer, and silence proves nothing: a healthy rank may be suspended,
or hold the interpreter's lock. Each rank is tied to those 1, 2, 4... ranks ahead, and passes on
what it hears. So all learn of a death within log2(size) hops, even if the store died with it.
"""

import contextlib
import json
import logging
import os
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Iterable

import torch.distributed as dist

from paceline.group.threads import start_daemon

logger = logging.getLogger("paceline")

_HELLO = struct.Struct("!qq")  # The listener's secret, and the caller's rank.
_NEWS = struct.Struct("!q")  # A rank that is lost, or `_FAREWELL`.
_FAREWELL = -1
_CONNECT_SECONDS = 10.0
_MOST_LOSSES = 64  # Or a job whose ranks all end by `os._exit` would send size² messages.


class Lifelines:
    """Every rank makes one, which connects. Once all have done so, each calls `start`.

    Attributes:
        lost: the ranks that have crashed, or ended without a word.
        has_losses: set once there is one.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        self.lost: frozenset[int] = frozenset()
        self.has_losses = threading.Event()
        self._rank = rank
        self._losing = threading.Lock()
        self._peers: dict[socket.socket, int] = {}
        self._secret = secrets.randbits(63)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        place = [address, self._listener.getsockname()[1], self._secret]
        store.set(f"lifeline/{rank}", json.dumps(place))
        for peer in ((rank + (1 << hop)) % size for hop in range((size - 1).bit_length())):
            host, port, secret = json.loads(store.get(f"lifeline/{peer}"))
            try:
                line = socket.create_connection((host, port), _CONNECT_SECONDS)
                line.sendall(_HELLO.pack(secret, rank))
            except OSError as error:
                logger.warning(
                    f"Process {rank} cannot connect to process {peer} at {host}:{port} ({error}), "
                    "so a killed process may be noticed only after the timeout. Set MASTER_ADDR "
                    "to an address on a network over which all machines reach each other."
                )
                break
            self._peers[line] = peer

    def start(self) -> None:
        self._listener.setblocking(False)
        with self._listener, contextlib.suppress(BlockingIOError):
            while True:
                self._admit()
        if hasattr(os, "register_at_fork"):
            # A loader's worker that kept them open would hide its parent's death.
            os.register_at_fork(after_in_child=self._close)
        start_daemon("lifelines", self._listen)

    def leave(self, *, as_loss: bool) -> None:
        self._tell(self._rank if as_loss else _FAREWELL)

    def give_up(self, ranks: Iterable[int]) -> None:
        """On the launcher's word. A frozen or cut-off machine closes no socket."""
        for rank in set(ranks) - self.lost - {self._rank}:
            self._pass_on(rank)

    def _admit(self) -> None:
        with contextlib.suppress(ConnectionAbortedError):
            line = self._listener.accept()[0]
            line.settimeout(_CONNECT_SECONDS)
            hello = _receive(line, _HELLO)
            if hello is not None and hello[0] == self._secret:
                self._peers[line] = hello[1]
            else:
                line.close()

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            lines = {line.fileno(): line for line in self._peers}
            for number in lines:
                selector.register(number, selectors.EVENT_READ)
            while selector.get_map():
                for key, _ in selector.select():
                    news = _receive(line := lines[key.fd], _NEWS)
                    if news in (None, (_FAREWELL,)):
                        selector.unregister(key.fd)
                    rank = self._peers[line] if news is None else news[0]
                    if rank not in (_FAREWELL, self._rank) and rank not in self.lost:
                        self._pass_on(rank)

    def _pass_on(self, rank: int) -> None:
        with self._losing:
            self.lost |= {rank}
        self.has_losses.set()
        if len(self.lost) <= _MOST_LOSSES:
            self._tell(rank)

    def _tell(self, news: int) -> None:
        for line in self._peers:
            with contextlib.suppress(OSError):
                line.sendall(_NEWS.pack(news), getattr(socket, "MSG_NOSIGNAL", 0))

    def _close(self) -> None:
        for line in self._peers:
            line.close()


def _receive(line: socket.socket, message: struct.Struct) -> tuple[int, ...] | None:
    """None where the line has closed."""
    received = b""
    with contextlib.suppress(OSError):
        while len(received) < message.size and (more := line.recv(message.size - len(received))):
            received += more
    return message.unpack(received) if len(received) == message.size else None
