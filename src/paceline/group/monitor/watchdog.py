"""The thread that turns a hang into an error.

It works through the job's key-value store, beside the transports. A rank that has waited a while
starts a status poll; every rank answers with its `RankStatus`, and the first alone reads them all.
So a poll costs a few messages a rank, and a healthy job only reads one key. A rank that has
died cannot answer, and its `Lifelines` tell of it.
"""

import contextlib
import json
import logging
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from paceline.group.monitor.diagnosis import (
    RankStatus,
    describe_left_out,
    describe_loss,
    describe_wait,
    find_fault,
    whereabouts,
)
from paceline.group.monitor.flight_recorder import FlightRecorder, OutOfStepError
from paceline.group.monitor.last_resort import end_if_blocked, end_process
from paceline.group.monitor.lifelines import Lifelines
from paceline.group.monitor.observer import Observer
from paceline.group.threads import start_daemon

logger = logging.getLogger("paceline")

NOTICE_SECONDS = 60.0
_POLL_SECONDS = 1.0  # Both the wait that prompts a status poll and the pause between two.
_ANSWER_SECONDS = 2.0
_DEVICE_SECONDS = 2.0  # After a loss, a device whose work takes longer counts as waiting.
_LEAVING_SECONDS = 1.0
_SUSPENDED_SECONDS = 3.0
_STORE_TIMEOUT = timedelta(seconds=30)
_CLOSING = -1  # In place of a poll's number: the process that serves the store is leaving.
_FAILURES = {"fault": OutOfStepError, "timeout": TimeoutError}


class Watchdog:
    def __init__(
        self,
        recorder: FlightRecorder,
        store: dist.Store,
        lifelines: Lifelines,
        *,
        size: int,
        device: torch.device,
        timeout: float,
        abort: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._lifelines = lifelines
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
        self._observer = Observer(recorder, device, _SUSPENDED_SECONDS + 2 * self._tick)
        self._poll = 0
        self._polled_at = 0.0
        self._ticked_at = time.monotonic()
        self._departed: dict[int, RankStatus] = {}
        self._transport_broke = False
        self._needs_the_lost = False
        self._exit: str | None = None
        self._failing = threading.Lock()
        self._stopping = threading.Event()
        self._failed = threading.Event()
        self._interrupted = threading.Event()
        lifelines.start()
        self._thread = start_daemon("watchdog", self._watch)
        start_daemon("loss", self._follow_loss)
        start_daemon("last-resort", end_if_blocked, recorder, self._observer, self._interrupted)
        recorder.investigate = self._investigate

    def leave(self, crash: BaseException | None, *, hosts_store: bool) -> bool:
        """Stop, and leave word for any process that comes to wait for this one.

        Gives whether the process groups can be destroyed without waiting for a rank that stays.
        """
        self._exit = "exited" if crash is None else f"exited with {type(crash).__name__}"
        if crash is None and self._observer.has_accelerator:
            self._finish_device_work()
        # A crash may cut a collective short, so it is a loss, unless it only follows from one.
        is_symptom = self._failed.is_set() or bool(self._lifelines.lost)
        self._lifelines.leave(as_loss=crash is not None and not is_symptom)
        self._stopping.set()
        self._thread.join(self._tick + (0 if self._needs_the_lost else _ANSWER_SECONDS))
        may_destroy = not self._observer.has_accelerator
        if (store := self._store) is None or self._thread.is_alive():
            return may_destroy
        with contextlib.suppress(dist.DistError):
            store.set(f"status/{self._recorder.rank}", self._status().encode())
            if not (may_destroy or crash or self._failed.is_set()):
                may_destroy = self._all_are_leaving(store)
            store.add("left", 1)
            if hosts_store:
                store.set("poll", str(_CLOSING))
                living = self._size - len(self._lifelines.lost)
                _wait_for_count(store, "left", living, _ANSWER_SECONDS + self._tick)
        return may_destroy

    def give_up(self, words: str) -> None:
        """In the script's thread, which raises the failure itself and so needs no interrupt."""
        self._fail("fault", words, may_interrupt=False)

        def announce() -> None:
            with contextlib.suppress(dist.DistError):  # The others then learn from the abort.
                if (store := self._store) is not None:
                    self._announce(store, "fault", words)

        with contextlib.suppress(RuntimeError):  # At exit, where no thread starts.
            start_daemon("give-up", announce).join(_ANSWER_SECONDS)

    def _finish_device_work(self) -> None:
        """The others need this rank's part in the collectives that its device has yet to run."""
        done = self._observer.probe_device()
        while not (done.wait(0.05) or self._failed.is_set()):
            pass
        if self._failed.is_set() and not self._recorder.told.is_set():
            end_process(self._recorder, "was exiting, and its last results may be wrong")

    def _all_are_leaving(self, store: dist.Store) -> bool:
        """The first rank to decide does so for all, or one might destroy its groups alone."""
        store.add("leaving", 1)
        are_all = _wait_for_count(store, "leaving", self._size, _LEAVING_SECONDS + self._tick)
        return store.compare_set("all leave", "", str(are_all)) == b"True"

    def _investigate(self) -> None:
        """In the thread whose transport broke: wait for the reason."""
        self._transport_broke = True
        patience = 2 * (_POLL_SECONDS + _ANSWER_SECONDS + self._tick)
        self._failed.wait(patience)
        # With a link cut, the watchdog itself is stuck in a call to the store.
        if not self._failed.is_set() and time.monotonic() - self._ticked_at > patience:
            self._judge_alone()
        self._transport_broke = False

    def _follow_loss(self) -> None:
        """A loss is a fault once this rank waits: the other may have finished, by `os._exit`."""
        self._lifelines.has_losses.wait()
        observer = self._observer
        counts, device_is_done = self._recorder.collectives, observer.probe_device()
        issued, lost_at = counts.on_devices(), time.monotonic()
        while not self._needs_the_lost:
            if self._stopping.wait(0.1):
                return
            now = time.monotonic()
            waits = observer.waited_in_call(), observer.waited_in_background()
            with_the_lost = counts.on_devices(self._lifelines.lost).items()
            self._needs_the_lost = (
                max(*waits, observer.waited_in_collective()) > _POLL_SECONDS
                or any(count > issued.get(name, 0) for name, count in with_the_lost)
                or (now - lost_at > _DEVICE_SECONDS and not device_is_done.is_set())
            )
        # The store's machine may be gone too, and then calls to it block.
        if not self._failed.wait(_ANSWER_SECONDS) and not self._stopping.is_set():
            self._judge_alone()

    def _watch(self) -> None:
        while not self._stopping.wait(self._tick):
            self._ticked_at = time.monotonic()
            self._observer.tick()
            if self._store is None:
                self._judge_alone()
                continue
            try:
                self._attend(self._store)
            except dist.DistStoreError:  # It timed out, as it does across a suspension.
                continue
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
        elif fault := self._own_fault():
            self._announce(store, "fault", fault)
        elif time.monotonic() - self._polled_at > self._poll_pause():
            self._poll_statuses(store)

    def _own_fault(self) -> str | None:
        """One that this process can see by itself."""
        recorder = self._recorder
        if not recorder.collectives.left_out(is_blocked=True):  # A healthy job reads no stack.
            return None
        is_blocked = self._observer.waited_in_collective() > _POLL_SECONDS
        idle = recorder.collectives.left_out(is_blocked=is_blocked)
        if self._failed.is_set() or not idle:
            return None
        return describe_left_out(recorder.rank, self._observer.line(), idle)

    def _poll_pause(self) -> float:
        """The seconds between two status polls, which are infinite while nothing waits."""
        observer = self._observer
        if self._failed.is_set():
            return math.inf
        if self._has_lost_contact() or observer.waited_in_call() > _POLL_SECONDS:
            return _POLL_SECONDS
        # Long steps and long writes look like this too, so these polls are rarer.
        pause = _POLL_SECONDS + 10 * self._tick
        is_slow_write = observer.waited_in_background() > min(self._timeout, NOTICE_SECONDS)
        return pause if is_slow_write or observer.waited_for_device() > pause else math.inf

    def _is_stalled(self) -> bool:
        return self._poll_pause() < math.inf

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
        # Where some are known to be lost, the other silent ones may be healthy.
        lost = self._lifelines.lost
        if fault := find_fault(statuses, lost.intersection(silent) if lost else silent):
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
        while time.monotonic() < deadline:
            if self._stopping.wait(self._tick) or not self._is_stalled():
                return None
            missing = [rank for rank in range(self._size) if rank not in statuses]
            answers = store.multi_get([f"status/{rank}" for rank in missing])
            for rank, status in zip(missing, map(RankStatus.decode, answers), strict=True):
                if status.exit or status.poll >= self._poll:
                    statuses[rank] = status
            if len(self._lifelines.lost.union(statuses)) == self._size:
                break
        return statuses

    def _is_first_to_say(
        self, store: dist.Store, statuses: dict[int, RankStatus], waited: float
    ) -> bool:
        call = max(statuses.values(), key=lambda status: status.waited).call
        # Outside a call, the furthest rank's counts tell one wait from the next.
        wait = call[:2] if call else max(sum(one.counts.values()) for one in statuses.values())
        return store.add(f"said/{wait}/{waited // NOTICE_SECONDS}", 1) == 1

    def _announce(self, store: dist.Store, kind: str, words: str) -> None:
        first = store.compare_set("verdict", "", json.dumps([kind, words]))
        # A new number makes everyone look; skipping one outruns a poll begun meanwhile.
        store.set("poll", str(self._poll + 2))
        self._fail(*json.loads(first))

    def _judge_alone(self) -> None:
        """Without the store, all that is known is who is lost, and its server's last word."""
        if fault := self._own_fault():
            self._fail("fault", fault)
        if not self._is_stalled():
            return
        statuses = self._departed | {self._recorder.rank: self._status()}
        if self._has_lost_contact() and (lost := self._lifelines.lost):
            self._fail("fault", describe_loss(lost, statuses))
        elif fault := find_fault(statuses):
            self._fail("fault", fault)
        elif self._has_lost_contact():
            words = "The job's first process or its launcher has ended or cannot be reached."
            self._fail("fault", f"{words}\n{whereabouts(statuses)}")

    def _fail(self, kind: str, words: str, *, may_interrupt: bool = True) -> None:
        recorder, observer = self._recorder, self._observer
        with self._failing:
            if self._failed.is_set():
                return
            # The abort ends a device's collectives where they stand, and a wait for them returns
            # values that were never summed. So the error must be there first, on whatever line.
            interrupt = may_interrupt and (observer.has_accelerator or observer.is_in_collective())
            recorder.fail(_FAILURES[kind](words), interrupt=interrupt)
            self._failed.set()
        if interrupt:
            self._interrupted.set()
        self._abort()

    def _has_lost_contact(self) -> bool:
        return self._transport_broke or self._needs_the_lost

    def _status(self) -> RankStatus:
        lost_contact = self._has_lost_contact()
        return self._observer.status(self._poll, lost_contact=lost_contact, exit=self._exit)


def _wait_for_count(store: dist.Store, key: str, count: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_reached := store.add(key, 0) >= count) and time.monotonic() < deadline:
        time.sleep(max(0.01, count / 2000))
    return is_reached
