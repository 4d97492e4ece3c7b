"""The thread that keeps this machine's part of an elastic job's shared state up to date.

The agent only writes down what it wants and reads the last state seen. So it never waits for the
rendezvous, whose calls hang when a link is cut.
"""

import dataclasses
import threading
import time
import traceback

from paceline.group.bootstrap.cluster import SECRET_VARIABLE
from paceline.group.signing import ForgeryError
from paceline.group.threads import start_daemon
from paceline.launching.elastic.clock import AwakeClock
from paceline.launching.elastic.peers import Beacon, Peers
from paceline.launching.elastic.place import Place
from paceline.launching.elastic.state import JobState, Machine
from paceline.launching.messages import Failure, LaunchError

_TICK = 0.1
_LAST_CALL_SECONDS = 5.0  # How long enough machines wait for more.
_LEAVE_SECONDS = 3.0


@dataclasses.dataclass(kw_only=True)
class Seat:
    """What the agent has to say about the round that it runs."""

    round: int
    rank: int
    ticket: int
    store_port: int = 0
    failure: Failure | None = None
    is_finished: bool = False
    is_stopping: bool = False
    is_cut_off: bool = False
    is_given_up: bool = False  # None of its processes is running any more.


class Member:
    """One launcher's presence in the job.

    Attributes:
        state: the last one that was read or stored. It is replaced, and never changed.
        seat: the agent's. Without one, or once it is given up, this machine joins the next round.
        refusal: why this machine cannot take part at all.
        trouble: why the last call to the rendezvous failed, if it did.
        out_of_reach: the machines for want of which this one stays out.
        visits_begun, last_visit: they count the attempts to read the state, and name the last
            that succeeded.
    """

    def __init__(self, place: Place, name: str, machine: Machine, beacon: Beacon) -> None:
        self.machine = machine
        self.state = JobState()
        self.seat: Seat | None = None
        self.refusal: str | None = None
        self.trouble: str | None = None
        self.out_of_reach: list[Machine] = []
        self.visits_begun = self.last_visit = 0
        self._place = place
        self._name = name
        self._beacon = beacon
        self._peers = Peers(machine.network, machine.terms.silence, self._pulse_of)
        self._clock = AwakeClock(machine.terms.silence / 4)
        self._visited_at = self._pulsed_at = 0.0
        self._run: tuple[str, int] | None = None
        self._quorum: tuple[int, float] | None = None  # A round, and since when it could begin.
        self._leaving = threading.Event()
        self._thread = start_daemon("member", self._attend)

    @property
    def has_ended(self) -> bool:
        """Whether the job has, as `state.ending` says."""
        return self._run is not None and self.state.run > self._run[1]

    @property
    def is_cut_off(self) -> bool:
        """From the rendezvous, for so long that the others will have dropped this machine."""
        return self._clock.now() - self._visited_at > self.machine.terms.silence

    def leave(self) -> None:
        self._leaving.set()
        self._thread.join(_LEAVE_SECONDS)

    def _attend(self) -> None:
        try:
            while not self.has_ended:
                is_leaving = self._leaving.is_set()
                try:
                    self._visit(is_leaving)
                    self.trouble = None
                except OSError as error:
                    self.trouble = str(error)
                if is_leaving:
                    return
                self._leaving.wait(max(_TICK, len(self.state.machines) / 500))
        except (LaunchError, ForgeryError) as error:
            self.refusal = str(error)
        except Exception:  # noqa: BLE001 (the agent must learn of it, or it would wait in vain)
            self.refusal = f"The launcher failed:\n{traceback.format_exc()}"
        finally:
            self._beacon.close()
            self._peers.watch([])

    def _visit(self, is_leaving: bool) -> None:
        self.visits_begun += 1
        while True:
            before, text, version = self._read()
            if self._is_over(before):
                self.state = before
                return
            state = JobState.decode(text or before.encode())
            self._change(state, is_leaving)
            if state == before or self._place.replace("state", state.encode(), version):
                break
        if self._run is None and state.find(self.machine.token):
            self._run = state.job, state.run
        self.state = state
        self.last_visit, self._visited_at = self.visits_begun, self._clock.now()
        self._tidy(before, state)
        if state.find(self.machine.token):
            self._show_life(state)

    def _read(self) -> tuple[JobState, bytes, int]:
        try:
            text, version = self._place.read("state")
            return JobState.decode(text) if version else JobState(), text, version
        except (ForgeryError, ValueError):  # Without a secret, a tag is only stray bytes.
            raise LaunchError(
                f"This launcher was turned away, since the job at {self._name} does not have the "
                f"same secret. Give every machine the same {SECRET_VARIABLE}, or unset it on all. "
                "For a new job, use another rendezvous."
            ) from None

    def _is_over(self, state: JobState) -> bool:
        if self._run is None:
            return False
        job, run = self._run
        if state.job != job or state.run > run + 1:
            raise LaunchError(
                f"The job's state is gone from {self._name}. It was deleted, or another job has "
                "run there since. Start the job again."
            )
        return state.run > run

    def _change(self, state: JobState, is_leaving: bool) -> None:
        run, token = state.run, self.machine.token
        self._peers.watch([one for one in state.machines if one.token != token])
        me, seat = state.find(token), self.seat
        # Read once, and before the rest: the agent posts a failure and then gives its seat up.
        is_running = seat is not None and not seat.is_given_up
        if me is not None and seat is not None:
            self._report(state, me, dataclasses.replace(seat, is_given_up=not is_running))
        for machine, why in self._peers.lost():
            if state.run == run:
                state.drop(machine, why)
        if state.run != run:
            return
        if is_leaving:
            if me is not None:
                state.drop(me, "has left")
        elif me is not None or (me := self._register(state)):
            self._keep_to_majority(state, me)
            if not (is_running or self.out_of_reach):
                self._join(state, me)

    def _report(self, state: JobState, me: Machine, seat: Seat) -> None:
        if state.roster.round != seat.round or not state.is_seated(seat.ticket):
            return
        state.round.store_port = state.round.store_port or seat.store_port
        state.round.is_stopping |= seat.is_stopping
        if seat.failure is not None:
            state.round.post(dataclasses.replace(seat.failure, exception=None))
        if seat.is_cut_off:
            state.unseat(me, "could not reach the rendezvous")
        elif seat.is_given_up:
            state.release(me)
        elif seat.is_finished:
            state.finish(seat.rank)

    def _register(self, state: JobState) -> Machine | None:
        """None while machines with other terms are listed, which may be those of a killed job."""
        terms = self.machine.terms
        others = [one for one in state.machines if one.terms != terms]
        for other in filter(self._peers.is_alive, others):
            raise LaunchError(
                f"The launchers disagree: this one was given {terms}, and the one on {other.host} "
                f"{other.terms}. Run the same command on every machine, and give each job its own "
                "rendezvous."
            )
        return None if others else state.register(self.machine)

    def _keep_to_majority(self, state: JobState, me: Machine) -> None:
        """Of two sides of a cut, the smaller gives way. In a tie, the oldest machine's goes on."""

        def outvoted_by(others: list[Machine]) -> list[Machine]:
            others = [one for one in others if one in state.machines]
            lead = 2 * len(others) - len(state.machines)
            return others if lead > 0 or (lead == 0 and state.machines[0] in others) else []

        self.out_of_reach = outvoted_by(self._peers.beyond_a_cut())
        if self.out_of_reach:
            state.unseat(me, "is cut off from the others")
        elif me.ticket not in state.roster.participants:
            self.out_of_reach = outvoted_by(self._peers.unheard())

    def _join(self, state: JobState, me: Machine) -> None:
        state.join(me, is_last_call=False)
        roster, now = state.roster, time.monotonic()
        if roster.is_complete or len(roster.participants) < me.terms.least:
            self._quorum = None
            return
        if self._quorum is None or self._quorum[0] != roster.round:
            self._quorum = roster.round, now
        # At the start nobody knows how many will come. Later, only those who are known are awaited.
        awaited = set(state.machines).difference(self._peers.beyond_a_cut())
        are_all_in = state.has_begun and all(one.ticket in roster.participants for one in awaited)
        state.join(me, is_last_call=are_all_in or now - self._quorum[1] > _LAST_CALL_SECONDS)

    def _show_life(self, state: JobState) -> None:
        """Only after a visit, so that a machine which has lost the rendezvous falls silent."""
        if any(one.network != self.machine.network for one in state.machines):
            self._beacon.open_to_other_hosts()
        self._beacon.answer_calls()
        if time.monotonic() - self._pulsed_at > self._peers.beat_seconds:
            self._pulsed_at = time.monotonic()
            self._beacon.beat()
            self._place.replace(_pulse_key(self.machine), b".", self._pulse_of(self.machine))

    def _pulse_of(self, machine: Machine) -> int:
        return self._place.read(_pulse_key(machine))[1]

    def _tidy(self, before: JobState, state: JobState) -> None:
        for machine in before.machines:
            if not state.find(machine.token):
                self._place.remove(_pulse_key(machine))
        if state.roster.round != before.roster.round:
            self._place.remove(round_key(before.roster.round))


def round_key(number: int) -> str:
    """The survivors' store of that round is below it."""
    return f"round-{number}"


def _pulse_key(machine: Machine) -> str:
    return f"pulse-{machine.token}"
