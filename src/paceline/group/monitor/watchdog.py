"""The thread that turns a hang into an error.

It works through the job's key-value store, beside the transports. A rank that has waited a while
starts a status poll; every rank answers with its `RankStatus`, and the first alone reads them all.
So a poll costs a few messages a rank, and a healthy job only reads one key.
"""

import contextlib
import json
import logging
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from paceline.group.monitor.diagnosis import (
    RankStatus,
    describe_wait,
    find_fault,
    spans,
    whereabouts,
)
from paceline.group.monitor.flight_recorder import FlightRecorder, OutOfStepError, user_line

logger = logging.getLogger("paceline")

NOTICE_SECONDS = 60.0
_POLL_SECONDS = 1.0  # Both the wait that prompts a status poll and the pause between two.
_ANSWER_SECONDS = 2.0
_STORE_TIMEOUT = timedelta(seconds=30)
_CLOSING = -1  # In place of a poll's number: the process that serves the store is leaving.
_FAILURES = {"fault": OutOfStepError, "timeout": TimeoutError}


class Watchdog:
    def __init__(
        self,
        recorder: FlightRecorder,
        store: dist.Store,
        size: int,
        timeout: float,
        abort: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._size = size
        self._timeout = timeout
        self._abort = abort
        # Its own connection, or it would queue behind a main thread that waits on the store.
        own_line = store.clone()  # type: ignore[attr-defined]
        self._store: dist.Store | None = dist.PrefixStore("watchdog", own_line)
        self._store.set_timeout(_STORE_TIMEOUT)
        self._store.set(f"status/{recorder.rank}", RankStatus().encode())
        self._store.compare_set("poll", "", "0")
        self._tick = max(0.2, size / 2000)  # The store sees at most 2,000 polls a second.
        self._poll = 0
        self._polled_at = 0.0
        self._ticked_at = time.monotonic()
        self._departed: dict[int, RankStatus] = {}
        self._lost_contact = False
        self._stopping = threading.Event()
        self._failed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True)
        self._thread.start()
        recorder.investigate = self._investigate

    def leave(self, crash: BaseException | None, *, hosts_store: bool) -> None:
        """Stop, and leave word for any process that comes to wait for this one."""
        self._stopping.set()
        self._thread.join(_ANSWER_SECONDS + self._tick)
        if (store := self._store) is None or self._thread.is_alive():
            return
        how = "exited" if crash is None else f"exited with {type(crash).__name__}"
        with contextlib.suppress(dist.DistError):
            store.set(f"status/{self._recorder.rank}", self._status(exit=how).encode())
            store.add("left", 1)
            if hosts_store:
                store.set("poll", str(_CLOSING))
                deadline = time.monotonic() + _ANSWER_SECONDS + self._tick
                while store.add("left", 0) < self._size and time.monotonic() < deadline:
                    time.sleep(0.01)

    def _investigate(self) -> None:
        """In the thread whose transport broke: wait for the reason."""
        self._lost_contact = True
        patience = 2 * (_POLL_SECONDS + _ANSWER_SECONDS + self._tick)
        self._failed.wait(patience)
        # With a link cut, the watchdog itself is stuck in a call to the store.
        if not self._failed.is_set() and time.monotonic() - self._ticked_at > patience:
            self._judge_alone()
        self._lost_contact = False

    def _watch(self) -> None:
        while not self._stopping.wait(self._tick):
            self._ticked_at = time.monotonic()
            if self._store is None:
                self._judge_alone()
                continue
            try:
                self._attend(self._store)
            except dist.DistError:
                self._store = None

    def _attend(self, store: dist.Store) -> None:
        poll = int(store.get("poll").partition(b" ")[0])
        if poll != self._poll:
            self._poll, self._polled_at = poll, time.monotonic()
            if not self._failed.is_set() and store.check(["verdict"]):
                self._fail(*json.loads(store.get("verdict")))
            if poll == _CLOSING:
                self._departed = {0: RankStatus.decode(store.get("status/0"))}
                store.add("left", 1)
                self._store = None
            else:
                store.set(f"status/{self._recorder.rank}", self._status().encode())
        elif self._is_stalled() and time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._poll_statuses(store)

    def _is_stalled(self) -> bool:
        waited = time.monotonic() - self._recorder.last_progress
        stalled = self._lost_contact or (bool(self._recorder.open_calls) and waited > _POLL_SECONDS)
        return stalled and not self._failed.is_set()

    def _poll_statuses(self, store: dist.Store) -> None:
        current, mine = store.get("poll").decode(), f"{self._poll + 1} by {self._recorder.rank}"
        if int(current.partition(" ")[0]) != self._poll:
            return
        if store.compare_set("poll", current, mine).decode() != mine:
            return
        self._attend(store)
        statuses = self._collect(store)
        if statuses is None:
            return
        silent = [rank for rank in range(self._size) if rank not in statuses]
        if fault := find_fault(statuses, silent):
            self._announce(store, "fault", fault)
        elif wait := describe_wait(statuses, silent):
            waited, words = wait
            if waited > self._timeout:
                fix = "If that is expected, pass a longer timeout to paceline.init()."
                self._announce(store, "timeout", f"{words}\n{fix}")
            elif waited > NOTICE_SECONDS and self._is_first_to_say(store, statuses, waited):
                logger.warning(words)
        self._polled_at = time.monotonic()

    def _collect(self, store: dist.Store) -> dict[int, RankStatus] | None:
        """The answers to this poll; None if this process stopped waiting meanwhile."""
        statuses: dict[int, RankStatus] = {}
        deadline = time.monotonic() + _ANSWER_SECONDS + self._tick
        while len(statuses) < self._size and time.monotonic() < deadline:
            if self._stopping.wait(self._tick) or not self._is_stalled():
                return None
            missing = [rank for rank in range(self._size) if rank not in statuses]
            answers = store.multi_get([f"status/{rank}" for rank in missing])
            for rank, status in zip(missing, map(RankStatus.decode, answers), strict=True):
                if status.exit or status.poll >= self._poll:
                    statuses[rank] = status
        return statuses

    def _is_first_to_say(
        self, store: dist.Store, statuses: dict[int, RankStatus], waited: float
    ) -> bool:
        call = max(statuses.values(), key=lambda status: status.waited).call
        return store.add(f"said/{call and call[:2]}/{waited // NOTICE_SECONDS}", 1) == 1

    def _announce(self, store: dist.Store, kind: str, words: str) -> None:
        first = store.compare_set("verdict", "", json.dumps([kind, words]))
        # A new number makes everyone look; skipping one outruns a poll begun meanwhile.
        store.set("poll", str(self._poll + 2))
        self._fail(*json.loads(first))

    def _judge_alone(self) -> None:
        """With the store gone, all that is known is the last word of the process that served it."""
        if not self._is_stalled():
            return
        statuses = self._departed | {self._recorder.rank: self._status()}
        if fault := find_fault(statuses):
            self._fail("fault", fault)
        elif self._lost_contact:
            words = "The job's first process or its launcher has ended or cannot be reached."
            self._fail("fault", f"{words}\n{whereabouts(statuses)}")

    def _fail(self, kind: str, words: str) -> None:
        self._recorder.failure = _FAILURES[kind](words)
        self._failed.set()
        self._abort()

    def _status(self, exit: str | None = None) -> RankStatus:
        recorder = self._recorder
        # The main thread runs on. Reading the call first makes any error "has not waited yet".
        call = next(iter(recorder.open_calls[-1:]), None)
        return RankStatus(
            poll=self._poll,
            call=call,
            members=spans(recorder.groups[call.group]) if call else "",
            waited=time.monotonic() - recorder.last_progress if call else 0.0,
            counts=recorder.counts.copy(),
            history=list(recorder.history.copy()),
            where=user_line(sys._current_frames().get(recorder.thread)),
            lost_contact=self._lost_contact,
            exit=exit,
        )
