"""Global batches from a `Shards`: each rank reads its shards, and sends each batch to its rank."""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

from paceline.data.readers import has_state
from paceline.data.shard_reader import ShardReader
from paceline.data.shards import Shards
from paceline.data.source import Epoch, GlobalBatch, Place
from paceline.data.streams import is_read_once
from paceline.data.turns import turns
from paceline.group import Communicator
from paceline.group.packing import pack, unpack

_SKIPPED_AT_ONCE = 4096


class ShardExchange:
    """Shard `i` belongs to rank `i % size`. A lone rank runs the same code.

    All ranks plan a step alike, as if every shard went on that is not known to end. One all-to-all
    carries its batches, and the ends that were found. If those change the plan, they try again.
    An end only brings the other shards' batches forward, so none is read in vain.

    Attributes:
        own: the indices of this rank's shards.
    """

    def __init__(self, comm: Communicator, shards: Shards[Any], resumable: bool) -> None:
        self._comm = comm
        self.count = shards._count
        self.own = range(comm.rank, self.count, comm.size)
        self._readers = {index: ShardReader(comm, shards, index, resumable) for index in self.own}
        self._opened: dict[int, int] = {}  # Each shard's index, by the id of its loader.

    def global_batches(
        self, epoch: Epoch, sizes: Iterator[int], start: Place, turn: int, skip: int
    ) -> Generator[GlobalBatch, None, None]:
        for index, reader in self._readers.items():
            reader.begin(epoch, start.shards[index] if start.shards else Place())
        limits, taken, last = [math.inf] * self.count, start.taken, False
        try:
            while not last:
                count = min(skip, _SKIPPED_AT_ONCE) or next(sizes)
                order, batches = self._step(count, limits, turn, keeps=not skip)
                if not order:
                    return
                last, order = len(order) <= count, order[:count]
                taken, turn = taken + len(order), (order[-1] + 1) % self.count
                if skip:
                    skip -= count
                    continue
                size = self._comm.size
                counts = [len(range(rank, len(order), size)) for rank in range(size)]
                places = {index: reader.place for index, reader in self._readers.items()}
                yield GlobalBatch(batches, counts, last, Place(taken, shards=places), turn)
        finally:
            for reader in self._readers.values():
                reader.close()

    def _step(
        self, count: int, limits: list[float], turn: int, keeps: bool
    ) -> tuple[list[int], list[Any]]:
        """The shards of the step's batches and of the one after them, and this rank's batches."""
        comm = self._comm
        order, tried = turns(count + 1, limits, turn), None
        while order != tried:
            received = self._exchange(order, count, limits, keeps)
            order, tried = turns(count + 1, limits, turn), order
        for index in set(order[:count]):
            if limits[index] < math.inf:
                limits[index] = 0
            if index in self._readers:
                self._readers[index].held.clear()
        mine = order[comm.rank : count : comm.size] if keeps else []
        return order, [next(received[index % comm.size]) for index in mine]

    def _exchange(
        self, order: list[int], count: int, limits: list[float], keeps: bool
    ) -> list[Iterator[Any]]:
        """The batches that each rank has sent here. It writes the shards' ends into `limits`."""
        comm, readers = self._comm, self._readers
        error = self._read(order, count, keeps)
        ends = {
            index: len(reader.held)
            for index, reader in readers.items()
            if reader.place.ended and limits[index] == math.inf
        }
        report = pack([(ends, None if error is None else _sendable(error))])
        parts = [[report] for _ in range(comm.size)]
        held = {index: iter(readers[index].held) for index in set(order) if index in readers}
        for position, index in enumerate(order[:count]):
            parts[position % comm.size] += itertools.islice(held.get(index, ()), 1)
        sent = [memoryview(b"".join(part)) for part in parts]
        received = [iter(unpack(one)) for one in comm.all_to_all("the reading of shards", sent)]
        if error is not None:
            raise error
        for their_ends, their_error in map(next, received):
            if their_error is not None:
                raise their_error
            for index, left in their_ends.items():
                limits[index] = left
        return received

    def _read(self, order: list[int], count: int, keeps: bool) -> Exception | None:
        needs = Counter(order[:count])
        for index in (index for index in dict.fromkeys(order) if index in self._readers):
            try:
                self._readers[index].read(needs[index], keeps)
                self._refuse_shared(index)
            except Exception as error:  # noqa: BLE001 (every rank raises it, after the exchange)
                error.add_note(f"This is from shard {index}, which process {self._comm.rank} read.")
                return error
        return None

    def _refuse_shared(self, index: int) -> None:
        loader = self._readers[index].loader
        other, self._opened[id(loader)] = self._opened.get(id(loader), index), index
        is_shared = other != index and self._readers[other].loader is loader
        if is_shared and (is_read_once(loader) or has_state(loader)):
            raise ValueError(
                f"open_shard returned the same {type(loader).__name__} for shards {other} and "
                f"{index}, so they would share one position. Make a new one for each shard."
            )


def _sendable(error: Exception) -> Exception:
    try:
        unpack(pack([error]))
    except Exception:  # noqa: BLE001 (whatever stops it travelling, its text still can)
        return RuntimeError("\n".join([f"{type(error).__name__}: {error}", *error.__notes__]))
    return error
