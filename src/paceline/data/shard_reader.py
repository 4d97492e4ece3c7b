"""One shard of a `Shards`, on the rank that owns it: opening it, and keeping its place."""

import dataclasses
import itertools
from typing import Any

from paceline.data.checks import check_shard
from paceline.data.readers import has_state
from paceline.data.shards import Shards
from paceline.data.source import Cursor, Epoch, Place, Source
from paceline.data.streams import StreamSource, is_read_once, source_for, warn_of_another_epoch
from paceline.group import Communicator
from paceline.group.packing import pack
from paceline.tensors.rng import Generators, derive_seed


class ShardReader:
    """It opens the shard when a step first needs it, and then stays one batch ahead.

    Attributes:
        held: the batches taken for the coming step, packed. Those that stay on this rank are packed
            too, so that their memory layout, and what cannot be sent, is the same on any count.
        place: just after them.
        loader: what `open_shard` last returned.
    """

    def __init__(
        self, comm: Communicator, shards: Shards[Any], index: int, resumable: bool
    ) -> None:
        self._comm = comm
        self._shards = shards
        self._index = index
        self._resumable = resumable
        self.loader: Any = None
        self._source: Source | None = None
        self._cursor: Cursor | None = None
        self._loads = True
        self._unread_state: Any = None
        self._epochs_begun = 0

    def begin(self, epoch: Epoch, place: Place) -> None:
        self._epoch = Epoch(derive_seed(epoch.seed, "shard", self._index), epoch.number)
        self.place = place
        self.held: list[memoryview] = []

    def read(self, count: int, keeps: bool) -> None:
        """Until it holds `count` batches, or has ended. Unless it `keeps` them, they are empty."""
        if self.place.ended:
            return
        cursor = self._cursor_for(keeps)
        while len(self.held) < count and cursor.available(1):
            batch = cursor.take()
            self.held.append(pack([batch] if keeps else []))
        if self._resumable:
            cursor.remember()
        ended = not cursor.available(1)
        place = cursor.place() if self._resumable else Place(cursor.taken)
        self.place = dataclasses.replace(place, ended=ended)
        if ended:
            self.close()

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            cursor.close()

    def _cursor_for(self, keeps: bool) -> Cursor:
        if self._cursor is not None and (self._loads or not keeps):
            return self._cursor
        start = self._open() if self._cursor is None else self.place
        self.close()
        assert self._source is not None
        self._loads = keeps or not self._source.seeks
        self._cursor = cursor = self._source.open(self._epoch, start, itertools.repeat(self._loads))
        cursor.available(1)
        warn_of_another_epoch(cursor, start)
        return cursor

    def _open(self) -> Place:
        """Ask for the shard again, and return the place at which to enter it."""
        loader, start, number = self._call(), self.place, self._epoch.number or 0
        is_first, is_kept = self._source is None, loader is self.loader
        if is_kept and is_read_once(loader):
            raise ValueError(
                f"open_shard({self._index}) returned the same {type(loader).__name__} again, "
                "which can be read only once. Make a new one in each call."
            )
        if self._source is None or not is_kept:
            check_shard(loader, self._index, self._shards._count, self._comm)
            self.loader, self._source = loader, source_for(loader, self._resumable)
        source = self._source
        if not (self._resumable and source.remembers):
            return dataclasses.replace(start, state=None, state_at=0, first_state=None)
        # An object that the script keeps goes on from its last epoch. A new one starts afresh.
        if is_first:
            is_kept = number > 0 and self._call() is loader
            if isinstance(source, StreamSource):
                unread = source.reader.unread_state()
                self._unread_state = None if isinstance(unread, dict) and not unread else unread
        for skipped in range(self._epochs_begun, number) if is_kept else ():
            source.pass_over(dataclasses.replace(self._epoch, number=skipped))
        self._epochs_begun = max(self._epochs_begun, number + 1)
        if start.state_at or not has_state(loader):
            return start
        state = self._unread_state if start.state is None else start.state
        return dataclasses.replace(start, state=state if is_kept else None)

    def _call(self) -> Any:
        with Generators() as generators:
            generators.seed(derive_seed(self._epoch.order_seed, "open"))
            return self._shards._open(self._index)
