"""Cut a loader's batches into global batches, and give each rank its microbatches of each."""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args

import torch

from paceline.data.checks import fingerprint_data, has_subset, is_split, wraps_split
from paceline.data.indexed import first_batch, is_indexed
from paceline.data.passes import Pass, has_short_pass
from paceline.data.readers import has_state
from paceline.data.shard_exchange import ShardExchange
from paceline.data.shards import Shards
from paceline.data.source import Cursor, Epoch, GlobalBatch, Place, Reading, checked_count
from paceline.data.streams import StreamSource, source_for, warn_of_another_epoch
from paceline.data.turns import ranks_of, round_robin
from paceline.group import Group, comm_of
from paceline.tensors.device import to_device
from paceline.tensors.rng import derive_seed

T = TypeVar("T")


class BatchSharder:
    """Every rank builds it, and reads its global batches, together with the others.

    Attributes:
        seed: the main process's, which follows `paceline.seed` unless one is given.
        batches: in an epoch, over all processes, where the loader can tell.
        has_state: whether the loader is a stream that saves its own position.
        seeks: whether an epoch can be closed and opened again at its place, on every process.
        shape: what a resumed run must find unchanged.
        data: fingerprints of the rows that the loader was built over, and the seed of that time.
        reads_own: also on a lone rank that was told so, though its `reading` is "all".
        wraps_split: whether it reads as "own" because of a split loader inside the stream.
        shuffle: that of the last epoch opened; see `Cursor`.
        shards: what reads the loader, where that is a `Shards`.
    """

    def __init__(
        self,
        what: str,
        group: Group,
        loader: Any,
        reading: Reading,
        seed: int | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        resumable: bool = False,
    ) -> None:
        self._comm = comm = comm_of(group)
        asked, reading = reading, _checked_reading(reading, loader, group)
        may_wrap = reading != "own" and comm.size > 1 and not is_indexed(loader)
        self.wraps_split = may_wrap and wraps_split(loader, group)
        self.reading = reading = _reading_of_split(reading) if self.wraps_split else reading
        self.reads_own = "own" in (asked, reading)
        reads = reading != "main" or group.is_main
        self._source = source = source_for(loader, resumable) if reads else None
        self.shards = ShardExchange(comm, loader, resumable) if isinstance(loader, Shards) else None
        shape = source and {"samples": source.samples, "batch_size": source.batch_size}
        agreed = {"reading": reading, **(settings or {})}
        agreed["the count of Shards"] = self.shards and self.shards.count
        if reading == "all":
            agreed |= shape or {}
        stateful = isinstance(source, StreamSource) and has_state(loader)
        self._loader_id = id(loader)
        self._pass: Iterator[GlobalBatch] | None = None
        self._pass_start = 0
        self.shuffle: object = None
        seed = torch.initial_seed() if seed is None else seed
        first = first_batch(loader) if reading == "all" and comm.size > 1 else None
        length, seeks = (source.batches, source.seeks) if source else (None, True)
        data = None
        if resumable and reads:
            data = fingerprint_data(loader) | {"seed": torch.initial_seed()}
        self.has_subset = has_subset(loader)
        ours = seed, length, shape, agreed, stateful, seeks, first, data, has_short_pass(comm)
        found = zip(*comm.all_gather(what, ours), strict=True)
        seeds, lengths, shapes, terms, states, seekers, firsts, datas, shorts = found
        self._follows_short_pass = any(shorts)
        _refuse_differences(terms)
        self._warn_of_other_batches(firsts)
        self.seeks = all(seekers)
        self.seed: int = seeds[0]
        self.has_state: bool = states[0]
        self.batches: int | None = lengths[0]
        self.shape: dict[str, Any] = shapes[0]
        self.data: dict[str, int] = datas[0]
        if reading == "own" and comm.size > 1:
            self.batches = None if None in lengths else sum(lengths)
            self.shape = self.shape | {"samples": None}
            for name in ("indices", "rows") if resumable else ():
                self.data[name] = derive_seed([one[name] for one in datas])

    def global_batches(
        self,
        epoch: Epoch,
        sizes: Callable[[], Iterator[int]],
        start: Place | None = None,
        turn: int = 0,
        *,
        find_last: bool = False,
        skip: int = 0,
    ) -> Generator[GlobalBatch, None, None]:
        """The epoch from `start`, which a run has been at, or else after `skip` of its batches.

        Args:
            sizes: each call gives the number of batches in each of the coming steps.
            find_last: sets `last` and `place`, at the price of reading a stream one batch ahead.
        """
        comm, start = self._comm, start or Place()
        if self._source is None:
            yield from self._received()
        elif self.shards is not None:
            yield from self.shards.global_batches(epoch, sizes(), start, turn, skip)
        elif self.reading == "own" and comm.size > 1:
            with self._own_cursor(epoch, start) as cursor:
                warn_of_another_epoch(cursor, start)
                self.shuffle = cursor.shuffle
                yield from self._cut_own(cursor, sizes(), turn)
        else:
            sends = self.reading == "main"
            mine = (sends or rank == comm.rank for rank in ranks_of(sizes(), comm.size))
            wanted = itertools.chain((False for _ in range(skip)), mine)
            with contextlib.closing(self._source.open(epoch, start, wanted)) as cursor:
                self.shuffle = cursor.shuffle
                if not sends:
                    self._compare_orders(cursor)
                if comm.rank == 0:
                    warn_of_another_epoch(cursor, start)
                cursor.skip_to(skip)
                global_batches = self._cut_common(cursor, sizes(), find_last, keep_all=sends)
                yield from self._sent(global_batches) if sends else global_batches

    def pass_over(self, epoch: Epoch) -> None:
        if self._source is not None:
            self._source.pass_over(epoch)

    def place_after(self, last: GlobalBatch) -> Place:
        """Where the next epoch starts: all that is left of this one is the loader's own state."""
        if (shards := last.place.shards) is not None:
            return Place(shards={index: Place(state=one.state) for index, one in shards.items()})
        source = self._source
        return Place(state=source.reader.state() if isinstance(source, StreamSource) else None)

    def expect_pass(self, epoch: Epoch, start: int = 0) -> None:
        """Every rank calls it, ahead of a `one_per_rank` that only some of them may come to."""
        comm, start = self._comm, self._checked_start(start)
        self._pass_start = start
        if comm.size == 1:
            self._pass = self._rounds(epoch, start)
        elif self.reading == "own":
            self._pass = self._own_batches(epoch)
        else:
            sends = self.reading == "main" or self.shards is not None
            self._pass = Pass(comm, self._loader_id, self._rounds(epoch, start), sends)
            is_short = self.batches is not None and self.batches - start < comm.size
            if self._follows_short_pass or is_short:
                self._pass.start()  # In a `zip`, a rank without a batch may never ask.

    def one_per_rank(
        self, epoch: Epoch, *, lockstep: bool, start: int = 0
    ) -> Iterator[GlobalBatch]:
        """Global batches of one batch a rank, from the loader's batch number `start`.

        Their `counts` can be trusted only `lockstep`.
        """
        start = self._checked_start(start)
        if self._pass is None and not lockstep:
            self.expect_pass(epoch, start)
        assert self._pass is None or start == self._pass_start, "expect_pass had another start"
        expected, self._pass = self._pass, None
        if expected is None or (lockstep and self.reading == "own"):
            return self._rounds(epoch, start)
        return expected

    def _checked_start(self, start: int) -> int:
        start = checked_count("start", start, least=0)
        if start and self.reads_own:
            raise ValueError(
                f"start={start}, but each process reads its own share of the data, so the batches "
                "have no common order. Pass the whole loader or a paceline.Shards, with "
                "reading='all'."
            )
        return start

    def _rounds(self, epoch: Epoch, start: int) -> Generator[GlobalBatch, None, None]:
        sizes = functools.partial(itertools.repeat, self._comm.size)
        return self.global_batches(epoch, sizes, skip=start)

    def _own_batches(self, epoch: Epoch) -> Iterator[GlobalBatch]:
        with self._own_cursor(epoch, Place()) as cursor:  # Without a word to the others.
            while cursor.available(1):
                yield GlobalBatch([cursor.take()], [1] * self._comm.size)

    def _own_cursor(self, epoch: Epoch, start: Place) -> contextlib.closing[Cursor]:
        assert self._source is not None
        epoch = dataclasses.replace(epoch, owner=self._comm.rank)
        return contextlib.closing(self._source.open(epoch, start, itertools.repeat(True)))

    def _cut_common(
        self, cursor: Cursor, sizes: Iterator[int], find_last: bool, keep_all: bool
    ) -> Iterator[GlobalBatch]:
        rank, size = self._comm.rank, self._comm.size
        while cursor.available(1):
            global_batch, count, per_step = GlobalBatch([], [0] * size), 0, next(sizes)
            while count < per_step and cursor.available(1):
                batch = cursor.take()
                global_batch.counts[count % size] += 1
                if keep_all or count % size == rank:
                    global_batch.batches.append(batch)
                count += 1
            if find_last:
                cursor.remember()
                global_batch.last, global_batch.place = not cursor.available(1), cursor.place()
            yield global_batch

    def _sent(self, global_batches: Iterator[GlobalBatch]) -> Iterator[GlobalBatch]:
        comm = self._comm
        for whole in global_batches:
            place = Place(whole.place.taken, order=whole.place.order)
            shares = [
                GlobalBatch(whole.batches[rank :: comm.size], whole.counts, whole.last, place)
                for rank in range(comm.size)
            ]
            yield dataclasses.replace(comm.scatter(_SENDING, shares), place=whole.place)
            if whole.last:
                return
        comm.scatter(_SENDING, [None] * comm.size)

    def _received(self) -> Iterator[GlobalBatch]:
        while (share := self._comm.scatter(_SENDING, None)) is not None:
            yield share
            if share.last:
                return

    def _cut_own(self, cursor: Cursor, sizes: Iterator[int], turn: int) -> Iterator[GlobalBatch]:
        """A rank that runs out leaves its turns to the others, so global batches stay full."""
        comm = self._comm
        limits, per_step = [math.inf] * comm.size, next(sizes)
        while True:
            counts, next_turn = round_robin(per_step, limits, turn)
            cursor.available(counts[comm.rank])
            cursor.remember()
            held = comm.all_gather(
                "the counting of batches", cursor.available(counts[comm.rank] + 1)
            )
            pairs = list(zip(held, counts, strict=True))
            if any(has < needs for has, needs in pairs):
                limits = [
                    has if has <= needs else limit
                    for (has, needs), limit in zip(pairs, limits, strict=True)
                ]
                continue
            if not any(counts):
                return
            limits = [0 if has == needs else math.inf for has, needs in pairs]
            batches, turn = [cursor.take() for _ in range(counts[comm.rank])], next_turn
            yield GlobalBatch(batches, counts, not any(limits), cursor.place(), turn)
            if not any(limits):
                return
            per_step = next(sizes)

    def _compare_orders(self, cursor: Cursor) -> None:
        if self._comm.size == 1:
            return
        cursor.available(1)
        orders = self._comm.all_gather("the start of an epoch", cursor.order)
        cursor.order = orders[0]  # It is saved, and a saved position is the same on all.
        if isinstance(self._source, StreamSource):
            self._warn_of_other_batches(orders)
        elif other := _first_to_differ(orders):
            raise ValueError(
                f"The loader's sampler or Subset gives other batches on process {other} than on "
                "process 0, so samples would be lost and repeated. Seed it alike everywhere, with "
                "paceline.seed(world, 0), or pass reading='own' if it splits the data on purpose."
            )

    def _warn_of_other_batches(self, firsts: Sequence[int | None]) -> None:
        """No error, since the samples may be the same, and only their augmentation differ."""
        if (other := _first_to_differ(firsts)) and self._comm.rank == 0:
            warnings.warn(
                f"The loader's first batch differs between process 0 and process {other}, and "
                "each keeps only a share of what it reads, so samples may be lost or repeated. "
                "Pass reading='own' if each has data of its own, or reading='main' if the order "
                "varies.",
                stacklevel=4,
            )


def _first_to_differ(values: Sequence[int | None]) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


_SENDING = "the sending of batches from the main process"


def _checked_reading(reading: Reading, loader: Any, group: Group) -> Reading:
    if reading not in get_args(Reading):
        raise ValueError(f"reading={reading!r}: use 'all', 'main' or 'own'.")
    if isinstance(loader, Shards) and reading != "all":
        raise ValueError(
            f"reading={reading!r}, but Shards decides by itself which process reads what. "
            "Leave reading out."
        )
    if group.size == 1:
        return "all"
    return _reading_of_split(reading) if is_split(loader, group) else reading


def _reading_of_split(reading: Reading) -> Reading:
    if reading == "main":
        raise ValueError(
            "reading='main', but the loader is already split between processes, so only the main "
            "process's share would be read. Use reading='own', or a loader over all of the data."
        )
    return "own"


def _refuse_differences(terms: tuple[dict[str, Any], ...]) -> None:
    for rank, theirs in enumerate(terms):
        for name, value in terms[0].items():
            if theirs.get(name) != value:
                own = " If you split the data yourself, pass reading='own'." * (name == "samples")
                raise ValueError(
                    f"{name} is {value!r} on process 0 but {theirs.get(name)!r} on process {rank}. "
                    f"Give every process the same loader and settings.{own}"
                )


def shard(
    world: Group, loader: Iterable[T], *, reading: Reading = "all", epoch: int | None = None
) -> Generator[T, None, None]:
    """This process's batches, on its device: `Group.split` for loaders. Every process calls it.

    Args:
        reading: who reads a stream: "all", "main", or each process its "own".
        epoch: goes to `set_epoch`, and picks the shuffle and the augmentation. Passes with the
            same seed and epoch are the same.
    """
    number = None if epoch is None else checked_count("epoch", epoch, least=0)
    sharder = BatchSharder("shard", world, loader, reading)
    comm = comm_of(world)
    loop = comm.begin_loop()
    rounds = sharder.one_per_rank(Epoch(sharder.seed, number), lockstep=False)

    def batches(rounds: Iterator[GlobalBatch]) -> Generator[T, None, None]:
        for global_batch in rounds:
            for batch in global_batch.batches:
                with comm.inside_loop(loop):
                    yield to_device(batch, world.device)

    return batches(rounds)
