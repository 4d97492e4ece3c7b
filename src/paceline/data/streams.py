"""Loaders that can only be read from the start, one batch after another."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from paceline.data import checks
from paceline.data.source import (
    Cursor,
    Epoch,
    LoaderGenerators,
    Place,
    Source,
    length_of,
    set_epoch,
)
from paceline.data.workers import loader_like, workers_for
from paceline.tensors.rng import Generators, derive_seed

_END = object()
ONLY_ONCE = (
    "a generator or iterator can be read only once. Pass an object whose __iter__ starts again, "
    "such as a DataLoader or a list."
)


class StreamSource(Source):
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._last_opened: Epoch | None = None
        if isinstance(loader, DataLoader):
            if loader.num_workers > 1 and not loader.in_order:
                raise ValueError(
                    "in_order=False: a stream's batches would come in another order on each "
                    "process and in each run. Leave it out."
                )
            self.batch_size = loader.batch_size
            self.samples = length_of(loader.dataset)
        # A DataLoader notes that its length was asked for, and later warns on that ground.
        self.batches = length_of(copy.copy(loader) if type(loader) is DataLoader else loader)

    def open(self, epoch: Epoch, start: Place, wanted: Callable[[int], bool]) -> Cursor:
        if epoch == self._last_opened and is_read_once(self._loader):
            raise ValueError(f"The loader cannot go back to batch {start.taken}: {ONLY_ONCE}")
        self._last_opened = epoch
        set_epoch(self._loader, epoch.number)
        if start.state is not None:
            self._loader.load_state_dict(copy.deepcopy(start.state))
        cursor = _StreamCursor(self._loader, epoch, start)
        between_epochs = start.taken == 0 and not start.ended
        if start.state is not None and between_epochs and not cursor.available(1):
            # The state was that of a finished epoch, and this loader resumed at its end.
            cursor = _StreamCursor(self._loader, epoch, Place())
        while cursor.taken < start.taken:
            if not cursor.available(1):
                raise ValueError(
                    f"The run stopped after batch {start.taken} of its epoch, but the stream now "
                    f"ends after {cursor.taken}. Resume with the data that the run began with."
                )
            cursor.take()
        return cursor


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_read_once(loader: Any) -> bool:
    """A class with a `__next__` may well start again in an `__iter__` of its own."""
    restarts = inspect.isfunction(getattr(type(loader), "__iter__", None))
    return isinstance(loader, Iterator) and not restarts


def saved_state(loader: Any) -> Any:
    return copy.deepcopy(loader.state_dict()) if has_state(loader) else None


class _StreamCursor(Cursor):
    def __init__(self, loader: Any, epoch: Epoch, start: Place) -> None:
        self.taken = start.state_at
        self.order = start.order
        self._loader = loader
        self._epoch = epoch
        self._generators = LoaderGenerators(loader)
        self._batches = _batches(loader, epoch)
        self._read: deque[Any] = deque()
        self._states = deque([(start.state_at, start.state)])
        self._ended = start.ended

    def available(self, most: int) -> int:
        while len(self._read) < most and not self._ended:
            number = self.taken + len(self._read)
            with self._generators.borrowed():
                self._generators.seed(self._epoch.batch_seed(number))
                batch = next(self._batches, _END)
            if batch is _END:
                self._ended = True
                break
            self._read.append(batch)
            if number == 0:
                self.order = checks.fingerprint_batch(batch)
        return min(most, len(self._read))

    def take(self) -> Any:
        self.taken += 1
        return self._read.popleft()

    def remember(self) -> None:
        read = self.taken + len(self._read)
        if has_state(self._loader) and not self._ended and read > self._states[-1][0]:
            self._states.append((read, saved_state(self._loader)))

    def place(self) -> Place:
        if self._ended and not self._read:
            return Place(self.taken, saved_state(self._loader), self.taken, True, self.order)
        while len(self._states) > 1 and self._states[1][0] <= self.taken:
            self._states.popleft()
        state_at, state = self._states[0]
        return Place(self.taken, state, state_at, order=self.order)

    def close(self) -> None:
        self._batches.close()


def _batches(loader: Any, epoch: Epoch) -> Generator[Any, None, None]:
    restarts = type(loader) is DataLoader and loader.persistent_workers
    if not restarts:
        # Not `yield from`: closing this generator must not close one that is the user's.
        for batch in loader:  # noqa: UP028
            yield batch
        return

    def build() -> DataLoader[Any]:
        batching = {name: getattr(loader, name) for name in ("batch_size", "drop_last")}
        wrapper = _Restarted(loader.dataset)
        return loader_like(loader, wrapper, loader.collate_fn, **batching)

    with workers_for(loader, build) as ours:
        assert isinstance(ours.dataset, _Restarted)
        ours.dataset.announce(epoch)
        yield from ours


class _Restarted(IterableDataset[Any]):
    """Persistent workers keep their generators and their copy of the dataset between epochs."""

    def __init__(self, dataset: Iterable[Any]) -> None:
        self.dataset = dataset
        self._news = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()

    def forget(self) -> None:
        self.dataset = ()

    def announce(self, epoch: Epoch) -> None:
        self._news[0] = epoch.batch_seed(-1)
        self._news[1] = -1 if epoch.number is None else epoch.number

    def __iter__(self) -> Iterator[Any]:
        (seed, number), worker = self._news.tolist(), get_worker_info()
        assert worker is not None
        set_epoch(self.dataset, None if number < 0 else number)
        Generators().seed(derive_seed(seed, worker.id))
        return iter(self.dataset)
