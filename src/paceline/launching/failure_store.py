"""How one attempt is going, on all machines."""

import json
import threading
import time

import torch.distributed as dist

from paceline.launching.messages import Failure, Role

_POLL_SECONDS = 0.2


class FailureStore:
    """For one machine. The first cause outranks later ones, and any cause outranks symptoms."""

    def __init__(self) -> None:
        self._first: dict[Role, Failure] = {}

    @property
    def failure(self) -> Failure | None:
        return next(filter(None, map(self._first.get, Role)), None)

    @property
    def knows_cause(self) -> bool:
        return Role.CAUSE in self._first

    @property
    def lost_machines(self) -> set[int]:
        """By rank, those whose processes cannot be counted on to close their sockets."""
        failure = self.failure
        return set() if failure is None or failure.lost_machine is None else {failure.lost_machine}

    @property
    def is_growing(self) -> bool:
        return False

    def post(self, failure: Failure) -> None:
        self._first.setdefault(failure.role, failure)

    def finish(self) -> bool:
        """Say that this machine's processes have succeeded. True once every machine's have."""
        return True

    def close(self) -> None:
        pass


class SharedFailureStore(FailureStore):
    """For several. A thread does the talking, since a store's calls hang when a link is cut."""

    def __init__(self, store: dist.Store, rank: int, count: int, silence: float) -> None:
        super().__init__()
        self.silence = silence
        self._store = store
        self._rank = rank
        self._count = count
        self._is_finished = False
        self._all_finished = False
        self._heard_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    @property
    def failure(self) -> Failure | None:
        if time.monotonic() - self._heard_at > self.silence and not self._all_finished:
            self.post(_lost(0))
        return super().failure

    def finish(self) -> bool:
        self._is_finished = True
        return self._all_finished

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)

    def _talk(self) -> None:
        # Each machine takes the pulse of the next, so the cost for each stays the same.
        store, neighbour = self._store, (self._rank + 1) % self._count
        pulse, pulsed_at, has_told = 0, time.monotonic(), False
        try:
            while not self._all_finished:
                is_last_round = self._closing.wait(_POLL_SECONDS)
                store.add(f"pulse/{self._rank}", 1)
                if (found := store.add(f"pulse/{neighbour}", 0)) != pulse:
                    pulse, pulsed_at = found, time.monotonic()
                elif time.monotonic() - pulsed_at > self.silence:
                    self.post(_lost(neighbour))
                self._exchange_failures()
                if self._is_finished:
                    self._all_finished = store.add("finished", int(not has_told)) == self._count
                    has_told = True
                self._heard_at = time.monotonic()
                if is_last_round:
                    return
        except dist.DistError:
            self.post(_lost(0))

    def _exchange_failures(self) -> None:
        for role in Role:
            if (own := self._first.get(role)) is not None:
                text = json.dumps(own.as_json())
                if self._store.compare_set(role.name, "", text).decode() == text:
                    continue
            if self._store.check([role.name]):
                self._first[role] = Failure.from_json(json.loads(self._store.get(role.name)))


def _lost(machine: int) -> Failure:
    words = f"The launcher of machine {machine} has ended or cannot be reached."
    return Failure(headline=words, lost_machine=machine)
