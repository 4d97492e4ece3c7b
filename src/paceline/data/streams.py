"""Loaders that can only be read from the start, one batch after another."""

import copy
import inspect
import logging
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from paceline.data import checks
from paceline.data.indexed import IndexedSource, is_indexed
from paceline.data.readers import Reader, has_state, reader_for
from paceline.data.source import (
    Cursor,
    Epoch,
    LoaderGenerators,
    Place,
    Source,
    is_loader,
    length_of,
    set_epoch,
)

logger = logging.getLogger("paceline")

_END = object()
# A stream that saves its position may be far too long to read again.
MOST_READ_AGAIN = 10_000
ONLY_ONCE = (
    "a generator or iterator can be read only once. Pass an object whose __iter__ starts again, "
    "such as a DataLoader or a list."
)


def source_for(loader: Any, resumable: bool) -> Source:
    if not is_loader(loader):
        raise TypeError(
            f"The loader is a {type(loader).__name__}. Pass a DataLoader, a list, or any other "
            "iterable that gives batches in a fixed order."
        )
    return IndexedSource(loader) if is_indexed(loader) else StreamSource(loader, resumable)


class StreamSource(Source):
    def __init__(self, loader: Any, resumable: bool) -> None:
        self._loader = loader
        self.reader = reader_for(loader, resumable)
        self.remembers = has_state(loader)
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

    def open(self, epoch: Epoch, start: Place, wanted: Iterator[bool]) -> Cursor:
        if epoch == self._last_opened and is_read_once(self._loader):
            raise ValueError(f"The loader cannot go back to batch {start.taken}: {ONLY_ONCE}")
        self._last_opened = epoch
        if start.state is None or not self.reader.holds_position(start.state):
            set_epoch(self._loader, epoch.number)
            first = Place(state=start.first_state, order=start.order)
            cursor = _StreamCursor(self.reader, epoch, first)
        elif start.ended:
            set_epoch(self._loader, epoch.number)
            self.reader.rewind(start.state)
            cursor = _StreamCursor(self.reader, epoch, start)
        elif start.state_at == 0:
            cursor = self._rewound(epoch, start.state)
        else:
            cursor = self._resumed(epoch, start)
        if not cursor.skip_to(start.taken):
            raise ValueError(
                f"The run stopped after batch {start.taken} of its epoch, but the stream now "
                f"ends after {cursor.taken}. Resume with the data that the run began with."
            )
        return cursor

    def _rewound(self, epoch: Epoch, state: Any) -> "_StreamCursor":
        self.reader.rewind(state)
        set_epoch(self._loader, epoch.number)  # Afterwards: the state may hold the epoch before.
        cursor = _StreamCursor(self.reader, epoch, Place(state=state))
        if cursor.available(1):
            return cursor
        # The state was that of a finished epoch, and this loader resumed at its end.
        return _StreamCursor(self.reader, epoch, Place(state=state))

    def _sought(self, epoch: Epoch, start: Place) -> "_StreamCursor":
        set_epoch(self._loader, epoch.number)
        self.reader.seek(start.state)
        return _StreamCursor(self.reader, epoch, start)

    def _resumed(self, epoch: Epoch, start: Place) -> "_StreamCursor":
        """By its own state, unless that leads to another batch than the run had coming."""
        first = self.reader.unread_state() if start.first_state is None else start.first_state
        may_repeat = first is not None and start.taken <= MOST_READ_AGAIN
        may_repeat = may_repeat and not is_read_once(self._loader)
        # Batches of which nothing can be compared would always seem to be the same.
        may_repeat = may_repeat and start.order != checks.fingerprint_batch(None)
        cursor, found = self._sought(epoch, start), None
        try:
            found = cursor.fingerprint_at(start.taken)
        except Exception:  # Some cannot load their own state. If all else fails, this recurs.
            if not may_repeat:
                raise
        if found is not None and found == start.coming:
            return cursor
        if may_repeat:
            logger.info("The stream's state may fall short. Reading %d batches again.", start.taken)
            cursor.close()
            cursor = self._rewound(epoch, first)
            if cursor.order == start.order:
                again = cursor.fingerprint_at(start.taken)
                # Where both ways agree, the script had changed that batch before the save.
                if again is not None and (start.coming in (None, again) or again == found):
                    return cursor
            cursor.close()
            cursor = self._sought(epoch, start)
        cursor.strays = start.coming is not None  # The first release did not save it.
        return cursor


def warn_of_another_epoch(cursor: Cursor, start: Place) -> None:
    if cursor.strays:
        warnings.warn(
            f"The stream's own state resumes it at batch {start.taken} with another batch than the "
            "run had coming, so samples may be lost, repeated or augmented otherwise. Put its "
            "buffers and its own generators in its state_dict. Or use a plain DataLoader, which "
            f"is read again up to its position even beyond {MOST_READ_AGAIN} batches.",
            stacklevel=4,
        )
    elif start.order is not None and cursor.order != start.order:
        warnings.warn(
            "The resumed epoch starts with other batches than it did before, so some of its "
            "samples may be lost or repeated. Make the loader's order depend on set_epoch and the "
            "global generators alone, and shuffle a copy of a list rather than the list itself.",
            stacklevel=4,
        )


def is_read_once(loader: Any) -> bool:
    """A class with a `__next__` may well start again in an `__iter__` of its own."""
    restarts = inspect.isfunction(getattr(type(loader), "__iter__", None))
    return isinstance(loader, Iterator) and not restarts


class _StreamCursor(Cursor):
    def __init__(self, reader: Reader, epoch: Epoch, start: Place) -> None:
        self.taken = start.state_at
        self.order = start.order
        self._reader = reader
        self._has_state = has_state(reader.loader)
        self._epoch = epoch
        self._generators = LoaderGenerators(reader.loader)
        self._batches = reader.batches(epoch)
        self._read: deque[Any] = deque()
        self._first_state = start.first_state if start.state_at else start.state
        self._states = deque([(start.state_at, start.state)])
        self._started = False
        self._ended = start.ended

    def available(self, most: int) -> int:
        while len(self._read) < most and not self._ended:
            number = self.taken + len(self._read)
            with self._generators.borrowed():
                if not self._started:  # What starting draws is the same wherever it resumes.
                    self._generators.seed(self._epoch.batch_seed(0))
                    self._started = True
                    next(self._batches)
                if number:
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

    def fingerprint_at(self, number: int) -> int | None:
        is_there = self.skip_to(number) and self.available(1)
        return checks.fingerprint_batch(self._read[0]) if is_there else None

    def remember(self) -> None:
        read = self.taken + len(self._read)
        if self._has_state and not self._ended and read > self._states[-1][0]:
            self._states.append((read, self._reader.state()))

    def place(self) -> Place:
        if self._ended and not self._read:
            return Place(self.taken, self._reader.state(), self.taken, True, self.order)
        while len(self._states) > 1 and self._states[1][0] <= self.taken:
            self._states.popleft()
        at, state = self._states[0]
        ahead = (self._read[0],) if self._has_state and self._read else ()
        return Place(self.taken, state, at, False, self.order, self._first_state, ahead=ahead)

    def close(self) -> None:
        self._batches.close()
