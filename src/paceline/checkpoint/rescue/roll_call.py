"""The survivors find out who is left, and which marks they hold whole between them.

They talk through a key-value store, since the job's transports are gone. Each posts an offer. The
first to come reads them all, and its verdict holds for everyone, latecomers included.
"""

import json
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from paceline.checkpoint.format.regions import Region, tiles
from paceline.group.bootstrap.network import within
from paceline.group.monitor.diagnosis import processes

T = TypeVar("T")

_POLL_SECONDS = 0.03
_LATECOMER_SECONDS = 3.0  # Where those who have come can do without them.
_ROLL_CALL_SECONDS = 20.0
_MISSED_STOP = "a process had asked to stop, and the others had not heard"
_NO_MARKS = "no step had ended since the start or the last load"

Shards = dict[str, tuple[list[int], list[Region]]]  # By key: a tensor's shape, and this rank's.


class Offer(NamedTuple):
    """Of one mark, by one rank. With a `flaw`, this rank cannot save it."""

    serial: int
    step: int
    flaw: str | None
    digests: dict[str, int]  # Of what must be the same on all ranks.
    shards: Shards


class Candidate(NamedTuple):
    """A mark that `holders` have whole. Each has the shards at its index in `layouts`."""

    serial: int
    step: int
    holders: list[int]
    layout_of: list[int]
    layouts: list[Shards]

    def held(self) -> list[list[tuple[Region, ...]]]:
        layouts = [[_regions(some) for _, some in one.values()] for one in self.layouts]
        return [layouts[index] for index in self.layout_of]


class Verdict(NamedTuple):
    """The candidates, newest first, and why the newest mark is none. None: it is saved already."""

    candidates: list[Candidate]
    reason: str | None
    chair: int


class Meeting:
    """Messages are JSON. Waits end with TimeoutError, or once the sender is known to be lost."""

    def __init__(
        self,
        open_store: Callable[[], dist.Store],
        rank: int,
        size: int,
        lost: Callable[[], Collection[int]],
    ) -> None:
        self.rank, self.size = rank, size
        self._store = _bounded(open_store)
        self._lost = lost

    def post(self, topic: str, value: Any) -> None:
        _bounded(lambda: self._store.set(f"{topic}/{self.rank}", json.dumps([value])))

    def read(self, key: str) -> Any:
        """None where it is not there."""
        store = self._store
        return _bounded(lambda: json.loads(store.get(key)) if store.check([key]) else None)

    def receive(self, topic: str, sender: int, seconds: float) -> Any:
        key = f"{topic}/{sender}"
        for _ in self._polls(seconds):
            is_lost = sender in self._lost()  # First, since it may post and then end.
            if found := self.read(key):
                return found[0]
            if is_lost:
                raise TimeoutError(f"process {sender} was lost too")
        raise TimeoutError(f"process {sender} did not answer in {seconds:g} s")

    def roll_call(self, offers: list[Offer], saved: int, stopped: int | None) -> Verdict:
        """Every survivor calls it.

        Args:
            saved: the serial of the last mark that an ordinary save is known to have stored.
            stopped: that of the last one before this rank asked to stop, which others never heard.
        """
        self.post("offers", [offers, saved, stopped])
        chair = int(_bounded(lambda: self._store.compare_set("chair", "", str(self.rank))))
        if chair == self.rank:
            self.post("verdict", self._hear_all())
        candidates, reason, _ = self.receive("verdict", chair, 2 * _ROLL_CALL_SECONDS)
        return Verdict([Candidate(*one) for one in candidates], reason, chair)

    def _hear_all(self) -> Verdict:
        offers: dict[int, list[Offer]] = {}
        saved, last, verdict = 0, math.inf, Verdict([], _NO_MARKS, self.rank)
        for waited in self._polls(_ROLL_CALL_SECONDS):
            heard = len(offers)
            for rank in (rank for rank in range(self.size) if rank not in offers):
                if found := self.read(f"offers/{rank}"):
                    theirs, their_saved, stopped = found[0]
                    last = last if stopped is None else min(last, stopped)
                    offers[rank], saved = [Offer(*one) for one in theirs], max(saved, their_saved)
            if len(offers) > heard:
                verdict = Verdict(*judge(offers, saved, last), self.rank)
            is_enough = verdict.candidates or verdict.reason is None
            all_came = len({*offers, *self._lost()}) == self.size
            if all_came or (is_enough and waited > _LATECOMER_SECONDS):
                break
        return verdict

    def _polls(self, seconds: float) -> Iterator[float]:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < seconds:
            yield waited
            time.sleep(max(_POLL_SECONDS, self.size / 2000))


def _bounded(call: Callable[[], T]) -> T:
    try:
        return within(_ROLL_CALL_SECONDS, call)
    except (TimeoutError, dist.DistError) as error:
        words = "the survivors cannot reach the job's store, which may have been lost too"
        raise TimeoutError(words) from error


def judge(
    offers: dict[int, list[Offer]], saved: int, last: float
) -> tuple[list[Candidate], str | None]:
    """Of the marks after the serial `saved`, up to `last`."""
    by_serial: dict[int, dict[int, Offer]] = {}
    for rank in sorted(offers):
        for offer in offers[rank]:
            by_serial.setdefault(offer.serial, {})[rank] = offer
    if not by_serial:
        return [], _NO_MARKS
    candidates, reasons = [], []
    for serial in sorted((one for one in by_serial if one > saved), reverse=True):
        whole = {rank: one for rank, one in by_serial[serial].items() if one.flaw is None}
        first = next(iter(by_serial[serial].values()))
        reason = (_disagreement(whole) or _gap(whole)) if whole else first.flaw
        if reason := _MISSED_STOP if serial > last else reason:
            reasons.append(f"as of step {first.step}, {reason}")
            continue
        layouts = {json.dumps(one.shards): one.shards for one in whole.values()}
        numbers = {text: number for number, text in enumerate(layouts)}
        layout_of = [numbers[json.dumps(one.shards)] for one in whole.values()]
        candidates.append(Candidate(serial, first.step, [*whole], layout_of, [*layouts.values()]))
    return candidates, next(iter(reasons), None)


def _disagreement(offers: dict[int, Offer]) -> str | None:
    (first, ours), *others = offers.items()
    for rank, theirs in others:
        for name in ours.digests | theirs.digests:
            if ours.digests.get(name) != theirs.digests.get(name):
                return (
                    f"processes {first} and {rank} differ in {name}. Wrap what each process has "
                    "for itself in paceline.PerProcess"
                )
    return None


def _gap(offers: dict[int, Offer]) -> str | None:
    for key, (shape, _) in next(iter(offers.values())).shards.items():
        held = {region for one in offers.values() for region in _regions(one.shards[key][1])}
        if not tiles(list(held), tuple(shape)):
            return f"only a part of {key} is left, on {processes(list(offers)).lower()}"
    return None


def _regions(decoded: list[Any]) -> tuple[Region, ...]:
    return tuple(Region(tuple(offsets), tuple(sizes)) for offsets, sizes in decoded)
