"""One round of an elastic job, as one of its machines sees it."""

import base64
import hashlib
import time
from collections.abc import Callable, Mapping

from paceline.group.signing import ForgeryError
from paceline.launching.elastic.member import Member, Seat, round_key
from paceline.launching.elastic.place import Place
from paceline.launching.elastic.state import Round
from paceline.launching.failure_store import FailureStore
from paceline.launching.messages import Failure

_POLL_SECONDS = 0.02
_PRESENT, _DELETED = b"+", b"-"


class Attempt(FailureStore):
    def __init__(self, member: Member, place: Place, seat: Seat, begun: Round) -> None:
        super().__init__()
        self.seat = seat
        self._member = member
        self._place = place
        self._round = begun

    @property
    def round(self) -> Round:
        """As it was last seen."""
        if (state := self._member.state).roster.round == self.seat.round:
            self._round = state.round
        return self._round

    @property
    def failure(self) -> Failure | None:
        shared = self.round
        if shared.failure is not None:
            super().post(shared.failure)
        if shared.lost:
            super().post(Failure(headline=shared.loss))
        return super().failure

    @property
    def knows_cause(self) -> bool:
        return self.failure is not None and super().knows_cause

    @property
    def lost_machines(self) -> set[int]:
        return set(self.round.lost)

    @property
    def is_growing(self) -> bool:
        return self.round.is_growing

    @property
    def is_dropped(self) -> bool:
        """Whether the job goes on, or has ended, without this machine's processes."""
        member = self._member
        self.seat.is_cut_off |= member.is_cut_off
        return self.seat.is_cut_off or bool(member.refusal) or not self._is_seated(self.seat.ticket)

    @property
    def is_breaking_up(self) -> bool:
        """Whether a machine has left the round before its processes finished the job."""
        shared = self.round
        busy = (one for rank, one in enumerate(shared.seats) if rank not in shared.finished)
        return not all(self._is_seated(one.ticket) for one in busy)

    @property
    def services(self) -> Mapping[str, Callable[..., object]]:
        return {"may_write": self._may_write, "read": self._read, "replace": self._replace}

    def post(self, failure: Failure) -> None:
        super().post(failure)
        if self.seat.failure is None or failure.role < self.seat.failure.role:
            self.seat.failure = failure

    def finish(self) -> bool:
        self.seat.is_finished = True
        return self._member.has_ended

    def close(self) -> None:
        self.seat.is_given_up = True

    def _is_seated(self, ticket: int) -> bool:
        state = self._member.state
        return state.roster.round == self.seat.round and state.is_seated(ticket)

    def _may_write(self) -> bool:
        """By a state that was read after the question: this machine may have just been thawed."""
        asked = self._member.visits_begun
        while not self.is_dropped:
            if self._member.last_visit > asked:
                return not self.is_dropped
            time.sleep(_POLL_SECONDS)
        return False

    def _read(self, key: str) -> tuple[str | None, int]:
        try:
            value, version = self._place.read(self._key(key))
        except ForgeryError as error:
            raise OSError(str(error)) from None
        return base64.b64encode(value[1:]).decode() if value[:1] == _PRESENT else None, version

    def _replace(self, key: str, text: str | None, version: int) -> bool:
        value = _DELETED if text is None else _PRESENT + base64.b64decode(text)
        return self._place.replace(self._key(key), value, version)

    def _key(self, key: str) -> str:
        # The round's keys are removed with it, so that a latecomer would find an empty store.
        if self.is_dropped:
            raise ConnectionError("This machine is no longer part of the job's round.")
        return f"{round_key(self.seat.round)}/{hashlib.sha256(key.encode()).hexdigest()[:32]}"
