"""The agent's end of `paceline.group.membership`: it answers this machine's ranks, on loopback."""

import contextlib
import hmac
import json
import secrets
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.group.bootstrap.cluster import LOOPBACK
from paceline.group.threads import start_daemon

_LONGEST_REQUEST = 1 << 26
_REQUEST_SECONDS = 60.0


@dataclass
class RankLines:
    """What the ranks of one round have said.

    Attributes:
        services: by name, the further requests that they may make. Each may raise OSError.
        rescuers: the ranks that save on failure, and the lines on which they wait for notices.
        leavers: those that are ending so that the job can grow.
    """

    services: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    rescuers: dict[int, socket.socket] = field(default_factory=dict)
    leavers: set[int] = field(default_factory=set)
    _notice: dict[str, object] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.tell(loss=False, is_growing=False, lost_machines=())

    def tell(self, *, loss: bool, is_growing: bool, lost_machines: Collection[int]) -> None:
        """Only news is sent."""
        notice = {"loss": loss, "is_growing": is_growing, "lost_machines": sorted(lost_machines)}
        with self._lock:
            if notice != self._notice:
                self._notice = notice
                for line in self.rescuers.values():
                    _send(line, notice)

    def answer(self, line: socket.socket, rank: int, what: str, arguments: list[Any]) -> None:
        if what == "expect_rescue":
            with self._lock:
                self.rescuers[rank] = line.dup()
                _send(line, self._notice)
        elif what == "leave":
            self.leavers.add(rank)
            _send(line, None)
        else:
            try:
                _send(line, self.services[what](*arguments))
            except OSError as error:
                _send(line, None, str(error))

    def close(self) -> None:
        with self._lock:
            while self.rescuers:
                self.rescuers.popitem()[1].close()


class RankServer:
    def __init__(self) -> None:
        self.lines = RankLines()
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        start_daemon("ranks", self._accept)

    def begin_round(self, services: Mapping[str, Callable[..., object]]) -> None:
        self.lines.close()
        self.lines = RankLines(services)

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionAbortedError):
                start_daemon("rank", self._serve, self._listener.accept()[0])

    def _serve(self, line: socket.socket) -> None:
        line.settimeout(_REQUEST_SECONDS)
        lines = self.lines
        with line, line.makefile("rb") as requests:
            try:
                token, *request = json.loads(requests.readline(_LONGEST_REQUEST))
                if not hmac.compare_digest(token, lines.token):
                    return
            except (OSError, ValueError, TypeError):  # It is not one of the job's ranks.
                return
            lines.answer(line, *request)


def _send(line: socket.socket, answer: object, trouble: str | None = None) -> None:
    with contextlib.suppress(OSError):  # The rank has ended.
        line.sendall(json.dumps([answer, trouble]).encode() + b"\n")
