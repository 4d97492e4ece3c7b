"""What an elastic job's machines share, and the rules by which it changes. Nothing here does I/O.

Each machine reads the state, applies its own changes, and stores the result unless another was
first. A round begins only when every machine of the last one has left it or has been dropped, so
the processes of two rounds never both have the right to write.
"""

import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from paceline._torch import rendezvous
from paceline._torch.rendezvous import Roster
from paceline.launching.messages import Failure


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The settings that all launchers must agree on."""

    least: int
    most: int
    restarts: int
    silence: float
    command: str  # Or two runs of a sweep that share a place would train one model between them.

    def __str__(self) -> str:
        return (
            f"--machines {self.least}:{self.most} --restarts {self.restarts} "
            f"--silence {self.silence:g} {self.command}"
        )


@dataclass(frozen=True, kw_only=True)
class Machine:
    token: str  # New for each launcher.
    ticket: int = 0  # Counts arrivals. A machine that was dropped gets a new one.
    host: str
    network: str  # The same for launchers that share a loopback interface.
    address: str
    port: int
    processes: int
    terms: Terms

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), terms=Terms(**fields["terms"]))


@dataclass(kw_only=True)
class Round:
    """One start of the processes. Its lists hold the machines' ranks."""

    seats: list[Machine] = field(default_factory=list)
    store_port: int = 0
    failure: Failure | None = None
    finished: list[int] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)
    loss: str = ""  # How the first was lost.
    is_growing: bool = False
    is_stopping: bool = False  # One of its launchers was sent a signal.

    @property
    def costs_a_restart(self) -> bool:
        """Processes fail in many ways when the machines change, none of which is their fault."""
        return self.failure is not None and not (self.lost or self.is_growing or self.is_stopping)

    def rank_of(self, ticket: int) -> int | None:
        return next((rank for rank, one in enumerate(self.seats) if one.ticket == ticket), None)

    def post(self, failure: Failure) -> None:
        if self.failure is None or failure.role < self.failure.role:
            self.failure = failure


@dataclass(kw_only=True)
class JobState:
    """All that is in the place's key "state".

    Attributes:
        run: how many jobs have ended in this place. Rounds are counted across all of them.
        last_failure: what caused the last restart.
        ending: what the last job to end failed with.
    """

    job: str = field(default_factory=lambda: secrets.token_hex(8))
    run: int = 0
    tickets: int = 0
    restarts: int = 0
    has_begun: bool = False
    last_failure: Failure | None = None
    ending: Failure | None = None
    machines: list[Machine] = field(default_factory=list)
    roster: Roster = field(default_factory=Roster)
    round: Round = field(default_factory=Round)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, text: bytes) -> Self:
        fields = json.loads(text)
        for owner, name in (
            (fields, "last_failure"),
            (fields, "ending"),
            (fields["round"], "failure"),
        ):
            owner[name] = owner[name] and Failure.from_json(owner[name])
        for owner, name in (fields, "machines"), (fields["round"], "seats"):
            owner[name] = list(map(Machine.from_json, owner[name]))
        return cls(
            **fields | {"roster": Roster(**fields["roster"]), "round": Round(**fields["round"])}
        )

    def find(self, token: str) -> Machine | None:
        return next((machine for machine in self.machines if machine.token == token), None)

    def is_seated(self, ticket: int) -> bool:
        return self.roster.is_complete and ticket in self.roster.participants

    def register(self, machine: Machine) -> Machine:
        if not self.machines:  # Whatever ran here before was killed whole.
            self.restarts, self.has_begun = 0, False
        self.tickets += 1
        self.machines.append(replace(machine, ticket=self.tickets))
        return self.machines[-1]

    def join(self, machine: Machine, *, is_last_call: bool) -> None:
        """Take a seat in the round that is forming, or else a place in the queue."""
        was_complete, terms = self.roster.is_complete, machine.terms
        self.roster = rendezvous.join(
            self.roster, machine.ticket, terms.least, terms.most, is_last_call=is_last_call
        )
        current = self.round
        if self.roster.is_complete and not was_complete:
            current.seats = [one for one in self.machines if self.is_seated(one.ticket)]
            self.has_begun = True
        elif machine.ticket in self.roster.waiting and len(current.seats) < terms.most:
            current.is_growing |= not (current.failure or current.lost or current.finished)

    def finish(self, rank: int) -> None:
        if rank not in self.round.finished:
            self.round.finished.append(rank)
        if len(self.round.finished) == len(self.round.seats):
            self._end(None)

    def release(self, machine: Machine) -> None:
        """Give up a seat or a place in the queue. None of the machine's processes is running."""
        before, self.roster = self.roster.round, rendezvous.leave(self.roster, machine.ticket)
        if self.roster.round == before:
            return
        ended, self.round = self.round, Round()
        if ended.costs_a_restart and self.restarts >= machine.terms.restarts:
            self._end(ended.failure)
        elif ended.costs_a_restart:
            self.restarts, self.last_failure = self.restarts + 1, ended.failure

    def unseat(self, machine: Machine, why: str) -> None:
        """The same for a machine whose processes may still be running."""
        rank = self.round.rank_of(machine.ticket)
        if self.is_seated(machine.ticket) and rank is not None and rank not in self.round.finished:
            self.round.lost.append(rank)
            self.round.loss = self.round.loss or f"Machine {rank} ({machine.host}) {why}."
        self.release(machine)

    def drop(self, machine: Machine, why: str) -> None:
        self.unseat(machine, why)
        self.machines = [one for one in self.machines if one != machine]

    def _end(self, failure: Failure | None) -> None:
        self.run, self.ending, self.machines = self.run + 1, failure, []
        self.roster, self.round = Roster(self.roster.round + 1), Round()
