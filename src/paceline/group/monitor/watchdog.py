"""The thread that turns a hang into an error.

It works through the job's key-value store, beside the channels. A process that has waited a while
calls the roll; every process answers with its `Account`, and the caller alone reads them all. So a
roll call costs a few messages a process, and a healthy job only polls one key.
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

from paceline.group.monitor.diagnosis import Account, describe_wait, find_fault, spans, whereabouts
from paceline.group.monitor.flight_recorder import Guard, OutOfStepError, user_line

logger = logging.getLogger("paceline")

NOTICE_SECONDS = 60.0
_ROLL_SECONDS = 1.0  # Both the wait that prompts a roll call and the pause between two.
_ANSWER_SECONDS = 2.0
_STORE_TIMEOUT = timedelta(seconds=30)
_CLOSING = -1  # In place of a roll's number: the process that serves the store is leaving.
_FAILURES = {"fault": OutOfStepError, "timeout": TimeoutError}


class Watchdog:
    def __init__(
        self, guard: Guard, store: dist.Store, size: int, timeout: float, abort: Callable[[], None]
    ) -> None:
        self._guard = guard
        self._size = size
        self._timeout = timeout
        self._abort = abort
        # Its own connection, or it would queue behind a main thread that waits on the store.
        own_line = store.clone()  # type: ignore[attr-defined]
        self._store: dist.Store | None = dist.PrefixStore("watchdog", own_line)
        self._store.set_timeout(_STORE_TIMEOUT)
        self._store.set(f"account/{guard.rank}", Account().encode())
        self._store.compare_set("roll", "", "0")
        self._tick = max(0.2, size / 2000)  # The store sees at most 2,000 polls a second.
        self._roll = 0
        self._rolled_at = 0.0
        self._ticked_at = time.monotonic()
        self._departed: dict[int, Account] = {}
        self._lost_contact = False
        self._stopping = threading.Event()
        self._failed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True)
        self._thread.start()
        guard.investigate = self._investigate

    def leave(self, crash: BaseException | None, *, hosts_store: bool) -> None:
        """Stop, and leave word for any process that comes to wait for this one."""
        self._stopping.set()
        self._thread.join(_ANSWER_SECONDS + self._tick)
        if (store := self._store) is None or self._thread.is_alive():
            return
        how = "exited" if crash is None else f"exited with {type(crash).__name__}"
        with contextlib.suppress(dist.DistError):
            store.set(f"account/{self._guard.rank}", self._account(exit=how).encode())
            store.add("left", 1)
            if hosts_store:
                store.set("roll", str(_CLOSING))
                deadline = time.monotonic() + _ANSWER_SECONDS + self._tick
                while store.add("left", 0) < self._size and time.monotonic() < deadline:
                    time.sleep(0.01)

    def _investigate(self) -> None:
        """In the thread whose channel broke: wait for the reason."""
        self._lost_contact = True
        patience = 2 * (_ROLL_SECONDS + _ANSWER_SECONDS + self._tick)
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
        roll = int(store.get("roll").partition(b" ")[0])
        if roll != self._roll:
            self._roll, self._rolled_at = roll, time.monotonic()
            if not self._failed.is_set() and store.check(["verdict"]):
                self._fail(*json.loads(store.get("verdict")))
            if roll == _CLOSING:
                self._departed = {0: Account.decode(store.get("account/0"))}
                store.add("left", 1)
                self._store = None
            else:
                store.set(f"account/{self._guard.rank}", self._account().encode())
        elif self._is_stalled() and time.monotonic() - self._rolled_at > _ROLL_SECONDS:
            self._call_roll(store)

    def _is_stalled(self) -> bool:
        waited = time.monotonic() - self._guard.last_progress
        stalled = self._lost_contact or (bool(self._guard.open_calls) and waited > _ROLL_SECONDS)
        return stalled and not self._failed.is_set()

    def _call_roll(self, store: dist.Store) -> None:
        current, mine = store.get("roll").decode(), f"{self._roll + 1} by {self._guard.rank}"
        if int(current.partition(" ")[0]) != self._roll:
            return
        if store.compare_set("roll", current, mine).decode() != mine:
            return
        self._attend(store)
        accounts = self._collect(store)
        if accounts is None:
            return
        silent = [rank for rank in range(self._size) if rank not in accounts]
        if fault := find_fault(accounts, silent):
            self._announce(store, "fault", fault)
        elif wait := describe_wait(accounts, silent):
            waited, words = wait
            if waited > self._timeout:
                fix = "If that is expected, pass a longer timeout to paceline.init()."
                self._announce(store, "timeout", f"{words}\n{fix}")
            elif waited > NOTICE_SECONDS and self._is_first_to_say(store, accounts, waited):
                logger.warning(words)
        self._rolled_at = time.monotonic()

    def _collect(self, store: dist.Store) -> dict[int, Account] | None:
        """The answers to this roll; None if this process stopped waiting meanwhile."""
        accounts: dict[int, Account] = {}
        deadline = time.monotonic() + _ANSWER_SECONDS + self._tick
        while len(accounts) < self._size and time.monotonic() < deadline:
            if self._stopping.wait(self._tick) or not self._is_stalled():
                return None
            missing = [rank for rank in range(self._size) if rank not in accounts]
            answers = store.multi_get([f"account/{rank}" for rank in missing])
            for rank, account in zip(missing, map(Account.decode, answers), strict=True):
                if account.exit or account.roll >= self._roll:
                    accounts[rank] = account
        return accounts

    def _is_first_to_say(
        self, store: dist.Store, accounts: dict[int, Account], waited: float
    ) -> bool:
        call = max(accounts.values(), key=lambda account: account.waited).call
        return store.add(f"said/{call and call[:2]}/{waited // NOTICE_SECONDS}", 1) == 1

    def _announce(self, store: dist.Store, kind: str, words: str) -> None:
        first = store.compare_set("verdict", "", json.dumps([kind, words]))
        # A new number makes everyone look; skipping one outruns a roll called meanwhile.
        store.set("roll", str(self._roll + 2))
        self._fail(*json.loads(first))

    def _judge_alone(self) -> None:
        """With the store gone, all that is known is the last word of the process that served it."""
        if not self._is_stalled():
            return
        accounts = self._departed | {self._guard.rank: self._account()}
        if fault := find_fault(accounts):
            self._fail("fault", fault)
        elif self._lost_contact:
            words = "The job's first process or its launcher has ended or cannot be reached."
            self._fail("fault", f"{words}\n{whereabouts(accounts)}")

    def _fail(self, kind: str, words: str) -> None:
        self._guard.failure = _FAILURES[kind](words)
        self._failed.set()
        self._abort()

    def _account(self, exit: str | None = None) -> Account:
        guard = self._guard
        # The main thread runs on. Reading the call first makes any error "has not waited yet".
        call = next(iter(guard.open_calls[-1:]), None)
        return Account(
            roll=self._roll,
            call=call,
            members=spans(guard.groups[call.group]) if call else "",
            waited=time.monotonic() - guard.last_progress if call else 0.0,
            counts=guard.counts.copy(),
            history=list(guard.history.copy()),
            where=user_line(sys._current_frames().get(guard.thread)),
            lost_contact=self._lost_contact,
            exit=exit,
        )
