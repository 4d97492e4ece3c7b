"""The survivors' save: an ordinary checkpoint, with a file for every rank that the job had."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from paceline.checkpoint.format.tensor_files import Written
from paceline.checkpoint.planning import SavePlan
from paceline.checkpoint.rescue.deposits import Deposits, Unknown
from paceline.checkpoint.rescue.marks import Mark
from paceline.checkpoint.rescue.roll_call import Candidate, Meeting, Offer, Verdict
from paceline.checkpoint.staging import Snapshot, StagingBuffers, Survey, snapshot_of_own
from paceline.checkpoint.storage import Storage
from paceline.checkpoint.writing import commit_shares, write_share
from paceline.group.monitor.diagnosis import processes

# What the storage, the store and a failed device raise.
ERRORS = (OSError, RuntimeError, TypeError, ValueError, MemoryError)

_UNSETTLED = "the device had not finished that step when the job failed"
_CHANGED = (
    "{place} has changed since, and the step that changed it had not ended. To cover code that "
    "follows engine.step() and waits for other processes, call checkpoints.mark() before it"
)


class NotSaved(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Rescue:
    """One survivor's part. `prune` is called with the step, once that is saved."""

    meeting: Meeting
    marks: Mapping[int, Mark]
    deposits: Deposits
    storage: Storage
    buffers: StagingBuffers
    survey: Callable[[Mark], Survey]
    prune: Callable[[int], None]
    timeout: float

    def offer(self, mark: Mark) -> Offer:
        flaw = mark.flaw or (mark.failed_check() if mark.settled.is_set() else _UNSETTLED)
        if flaw is None and (place := mark.changed()):
            flaw = _CHANGED.format(place=place)
        if flaw is not None:
            return Offer(mark.serial, mark.step, flaw, {}, {})
        survey, sums = self.survey(mark), mark.checksums()
        digests = {"their place in the run": _digest([mark.step, mark.positions])}
        digests["the kinds of their tensors"] = _digest(survey.contents())
        for name, digest in self.deposits.shared_digests(mark).items():
            digests[f"the values of {name}"] = digest
        for name in mark.trees:
            digests[f"the tensors of {name}"] = _digest(sums.get(name))
        outlines = survey.common.outlines.items()
        shards = {k: ([*one.shape], [*one.held]) for k, one in outlines if one.held is not None}
        return Offer(mark.serial, mark.step, None, digests, shards)

    def carry_out(self, verdict: Verdict) -> str | None:
        """Gives the news on the one survivor that is to tell it. There it may raise `NotSaved`."""
        meeting, reasons, teller = self.meeting, [], verdict.chair
        for candidate in verdict.candidates:
            teller, topic = candidate.holders[0], f"mark {candidate.serial}"
            if meeting.rank == teller:
                outcome = self._lead(candidate, topic)
                with contextlib.suppress(*ERRORS):
                    meeting.post(f"{topic}/outcome", outcome)
            else:
                if meeting.rank in candidate.holders:
                    self._follow(candidate, topic)
                outcome = meeting.receive(f"{topic}/outcome", teller, self.timeout)
            if outcome is None:
                who = processes(candidate.holders)
                news = f"{who} saved step {candidate.step} to {self.storage.folder}."
                return news if meeting.rank == teller else None
            reasons.append(f"as of step {candidate.step}, {outcome}")
        if meeting.rank != teller:
            return None
        if reason := next(iter(reasons), verdict.reason):
            raise NotSaved(reason)
        return f"The last finished step is in {self.storage.folder} already."

    def _lead(self, candidate: Candidate, topic: str) -> str | None:
        """Gives why it failed, if it did."""
        meeting, storage, name = self.meeting, self.storage, None
        try:
            try:
                absent = self._of_the_absent(candidate)
                storage.claim_if_allowed()
                name = storage.begin(candidate.step)
            finally:
                meeting.post(f"{topic}/name", name)
            shares = [self._write(candidate, name)]
            shares += [write_share(one, storage, name, rank, False) for rank, one in absent.items()]
            for rank in candidate.holders[1:]:
                share = meeting.receive(f"{topic}/share", rank, self.timeout)
                if isinstance(share, str):
                    raise OSError(f"process {rank} could not write its part: {share}")
                shares.append({file: Written(*one) for file, one in share.items()})
            commit_shares(storage, name, candidate.step, shares)
        except (Unknown, *ERRORS) as error:
            if name is not None:
                with contextlib.suppress(OSError):
                    storage.discard(name)
            return str(error).removesuffix(".")
        with contextlib.suppress(*ERRORS):  # The next save prunes too.
            self.prune(candidate.step)
        return None

    def _follow(self, candidate: Candidate, topic: str) -> None:
        if name := self.meeting.receive(f"{topic}/name", candidate.holders[0], self.timeout):
            share: Any
            try:
                share = self._write(candidate, name)
            except ERRORS as error:
                share = str(error)
            self.meeting.post(f"{topic}/share", share)

    def _of_the_absent(self, candidate: Candidate) -> dict[int, Snapshot]:
        """A survivor that stands at another step counts as absent too."""
        mark, found = self.marks[candidate.serial], {}
        for rank in sorted(set(range(self.meeting.size)).difference(candidate.holders)):
            random, *values = self.deposits.own_of(self.meeting.read, rank, mark)
            places = [one.place for one in mark.own[1:]]
            found[rank] = snapshot_of_own(dict(zip(places, values, strict=True)), random, rank)
        return found

    def _write(self, candidate: Candidate, name: str) -> dict[str, Written]:
        rank, holders = self.meeting.rank, candidate.holders
        survey = self.survey(self.marks[candidate.serial])
        outlines, held = survey.common.outlines, candidate.held()
        plan = SavePlan.for_all(outlines, held, holders.index(rank), holders)
        snapshot = self.buffers.snapshot(survey, plan, rank)
        return write_share(snapshot, self.storage, name, rank, rank == holders[0])


def _digest(value: Sequence[Any] | Mapping[str, Any] | None) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())
