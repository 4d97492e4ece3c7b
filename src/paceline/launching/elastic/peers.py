"""Which of an elastic job's machines are alive, and which of them this one can reach.

Each launcher has a line to every other, on which it hears a beat. It also leaves a pulse in the
rendezvous, which is read only when its beats stop. No two machines' clocks are ever compared.

    the line            the pulse    the machine
    refuses a call                   has ended
    is silent           has stopped  is frozen, has lost power, or cannot reach the rendezvous
    is silent           goes on      is alive, beyond a cut link
"""

import contextlib
import errno
import math
import socket
from collections.abc import Callable, Iterator, Sequence

from paceline.group.bootstrap.cluster import LOOPBACK
from paceline.launching.elastic.clock import AwakeClock
from paceline.launching.elastic.state import Machine


class Beacon:
    """This machine's end of the others' lines. It never reads from them."""

    def __init__(self, token: str, address: str) -> None:
        self._beat = token.encode()
        self._address = address
        self._listeners = {LOOPBACK: _listen(LOOPBACK, 0)}
        self._callers: list[socket.socket] = []
        self.port: int = self._listeners[LOOPBACK].getsockname()[1]

    def open_to_other_hosts(self) -> None:
        if self._address not in self._listeners:
            self._listeners[self._address] = _listen(self._address, self.port)

    def answer_calls(self) -> None:
        for listener in self._listeners.values():
            with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
                while True:
                    self._send(listener.accept()[0])

    def beat(self) -> None:
        callers, self._callers = self._callers, []
        for caller in callers:
            self._send(caller)

    def close(self) -> None:
        for one in (*self._listeners.values(), *self._callers):
            one.close()

    def _send(self, caller: socket.socket) -> None:
        try:
            caller.send(self._beat, socket.MSG_DONTWAIT)
        except OSError:
            caller.close()
        else:
            self._callers.append(caller)


class Peers:
    """The other machines, as this one sees them."""

    def __init__(self, network: str, silence: float, pulse_of: Callable[[Machine], int]) -> None:
        self.beat_seconds = min(1.0, silence / 8)
        self._network = network
        self._silence = silence
        self._pulse_of = pulse_of
        self._clock = AwakeClock(silence / 4)
        self._now = 0.0
        self._lines: dict[Machine, _Line] = {}

    def watch(self, machines: Sequence[Machine]) -> None:
        now = self._now = self._clock.now()
        for gone in self._lines.keys() - set(machines):
            self._lines.pop(gone).hang_up()
        for machine in machines:
            if machine not in self._lines:
                self._lines[machine] = _Line(machine, machine.network == self._network, now)
            line = self._lines[machine]
            line.listen(now, redial_after=self._silence / 3)
            if now - max(line.quiet_since, line.pulse_read_at) > 2 * self.beat_seconds:
                line.note_pulse(self._pulse_of(machine), now)

    def lost(self) -> Iterator[tuple[Machine, str]]:
        """Each with the reason."""
        for machine, line in self._lines.items():
            if line.has_ended:
                yield machine, "has ended"
            elif self._now - max(line.quiet_since, line.pulsed_at) > self._silence:
                yield machine, f"has been silent for {self._silence:g} s"

    def is_alive(self, machine: Machine) -> bool:
        """Whether it has given any sign of life, and so is not left over from an earlier job."""
        line = self._lines.get(machine)
        return line is not None and max(line.heard_at, line.pulsed_at) > -math.inf

    def unheard(self) -> list[Machine]:
        """Those that this one has not been able to reach lately, for whatever reason."""
        return [
            one for one, line in self._lines.items() if self._now - line.heard_at > self._silence
        ]

    def beyond_a_cut(self) -> list[Machine]:
        """Those that have long been out of reach, although they are alive."""
        return [
            machine
            for machine, line in self._lines.items()
            if self._now - line.quiet_since > self._silence
            and line.pulsed_at - line.quiet_since > self._silence / 2
        ]


class _Line:
    def __init__(self, machine: Machine, is_local: bool, now: float) -> None:
        self.heard_at = self.pulsed_at = self.pulse_read_at = -math.inf
        self.quiet_since = now
        self.has_ended = False
        self._beat = machine.token.encode()
        self._is_local = is_local
        self._target = (LOOPBACK if is_local else machine.address, machine.port)
        self._socket: socket.socket | None = None
        self._dialled_at = now
        self._pulse: int | None = None

    def listen(self, now: float, *, redial_after: float) -> None:
        # After a cut, TCP's own retries on the old line may be minutes apart.
        if now - max(self.heard_at, self._dialled_at) > redial_after:
            self.hang_up()
        try:
            if self._socket is None:
                self._dial(now)
            assert self._socket is not None
            if not (beats := self._socket.recv(4096)):
                self.hang_up()
            elif self._beat in beats:  # Another launcher may have been given a dead one's port.
                self.heard_at = self.quiet_since = now
        except OSError as error:
            if isinstance(error, BlockingIOError) or error.errno == errno.ENOTCONN:
                return
            self.hang_up()
            # A firewall refuses calls too, and so does a launcher that has yet to open its port.
            was_open = self._is_local or self.heard_at > -math.inf
            self.has_ended |= was_open and isinstance(error, ConnectionRefusedError)

    def note_pulse(self, pulse: int, now: float) -> None:
        if self._pulse not in (None, pulse):
            self.pulsed_at = now
        self._pulse, self.pulse_read_at = pulse, now

    def hang_up(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None

    def _dial(self, now: float) -> None:
        self._socket, self._dialled_at = socket.socket(_family(self._target[0])), now
        self._socket.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            self._socket.connect(self._target)


def _listen(address: str, port: int) -> socket.socket:
    listener = socket.create_server((address, port), family=_family(address), backlog=4096)
    listener.setblocking(False)
    return listener


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
