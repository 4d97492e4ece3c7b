"""The four ways in which a prepared loader comes by its batches, and what decides their order."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from paceline.compat.data import loops
from paceline.compat.data.loops import BatchLayout
from paceline.compat.data.sharding import (
    BatchSamplerShard,
    Rule,
    SeedableRandomSampler,
    StreamShard,
    chunks,
)
from paceline.compat.utils import rng
from paceline.compat.utils.structures import concatenate, find_batch_size, leaves, slice_tensors
from paceline.extras import require
from paceline.tensors.rng import Generators

Loader = DataLoader[Any]
Batches = Iterator[tuple[Any, BatchLayout]]

_LOADER_OPTIONS = (
    "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers"
)


def variant(loader: Loader, **changes: Any) -> Loader:
    """A copy with other attributes, so that a subclass keeps its behaviour."""
    copied = copy.copy(loader)
    vars(copied).update(changes, _iterator=None)
    return copied


def stateful_class() -> Any:
    return require("torchdata.stateful_dataloader", extra="compat").StatefulDataLoader


def stateful(loader: Loader) -> Loader:
    """The same loader as torchdata's, which can say where it stands."""
    if issubclass(type(loader), stateful_class()):
        return loader
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS.split()}
    built = stateful_class()(loader.dataset, batch_size=None, **options)
    order = ("sampler", "batch_sampler", "batch_size", "drop_last")
    return variant(built, **{name: getattr(loader, name) for name in order})


class LoaderSource:
    """As it is, the whole loader: for a job of one process."""

    even = True
    width = 1  # How many neighbouring ranks get the same batches.

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def read(self, skip: int) -> Batches:
        return itertools.islice(self._batches(), skip, None)

    def final(self, found: BatchLayout) -> BatchLayout:
        """The last layout, for a source that knows it only once it has run out."""
        return found

    def keep_position(self) -> None:
        """From now on, `keeper` can save and restore it."""
        self.loader = stateful(self.loader)

    @property
    def keeper(self) -> Any:
        return self.loader

    def _batches(self) -> Batches:
        is_alone = loops.world().size == self.width
        for batch in self.loader:
            yield batch, BatchLayout((rows,) if is_alone and (rows := rows_of(batch)) else None)


class IndexedShare(LoaderSource):
    """Each process loads only its own batches of an indexed dataset."""

    def __init__(self, loader: Loader, processes: int, rank: int, split: bool) -> None:
        batches = loader.batch_sampler
        # Without batching, what the sampler gives is one index, or a batch sampler's list.
        self._single = batches is None and not hasattr(loader.sampler, "batch_size")
        if batches is None:
            batches = _Singletons(loader.sampler) if self._single else loader.sampler
        self.shard = BatchSamplerShard(batches, processes, rank, split)
        self.shard.with_dummies = True
        place = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = _Singles(self.shard) if self._single else self.shard
        # The padded batch is known by coming last.
        in_order = loader.in_order or processes > 1
        super().__init__(variant(loader, **{place: sampler}, in_order=in_order))

    def read(self, skip: int) -> Batches:
        self.shard.skip, self.shard.even_batches = skip, self.even
        self.shard.last_layout = BatchLayout()
        size = self.shard.rule().size
        usual = BatchLayout((size,) * (loops.world().size // self.width) if size else None)
        return ((batch, usual) for batch in self.loader)

    def final(self, found: BatchLayout) -> BatchLayout:
        last = self.shard.last_layout
        if self.shard.num_processes * self.width != loops.world().size:  # It is split already.
            return BatchLayout()
        return BatchLayout(repeats=last.repeats, dummies=last.dummies) if self._single else last


class _Singletons:
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return ([index] for index in self.sampler)


class _Singles(_Singletons):
    def __iter__(self) -> Iterator[Any]:
        return (index for [index] in self.sampler)


class SharedStream(LoaderSource):
    """Every process reads the whole stream and keeps its part of each global batch."""

    def __init__(self, loader: Loader, rule: Rule, rank: int) -> None:
        self._stream = StreamShard(loader.dataset, rule, rank)
        collate = functools.partial(_collate_share, loader.collate_fn)
        changes = {"batch_sampler": None, "batch_size": None, "drop_last": False, "in_order": True}
        super().__init__(variant(loader, dataset=self._stream, collate_fn=collate, **changes))

    def __len__(self) -> int:
        rule, samples = self._stream.rule, len(self._stream.dataset)
        size = rule.size or 1
        return rule.count(samples // size if rule.drop_last else -(-samples // size))

    def _batches(self) -> Batches:
        self._stream.rule = dataclasses.replace(self._stream.rule, even=self.even)
        return ((batch, found) for batch, found in self.loader)


def _collate_share(collate: Callable[[Any], Any], item: tuple[Any, BatchLayout]) -> list[Any]:
    return [collate(item[0]), item[1]]


class OwnShare(LoaderSource):
    """The loader gives this process's batches already, and may run out before another's."""

    def _batches(self) -> Batches:
        batches, missing = iter(self.loader), object()
        while True:
            batch = next(batches, missing)
            comm = loops.fetch_idle()
            has_batch = comm.all_gather("the next batch", batch is not missing)[:: self.width]
            if not any(has_batch):
                return
            idle = tuple(rank for rank, has in enumerate(has_batch) if not has)
            if idle:
                sender = has_batch.index(True) * self.width
                spare = comm.broadcast("the sending of a dummy batch", batch, sender)
                batch = spare if batch is missing else batch
            yield batch, BatchLayout(repeats=idle, dummies=bool(idle))


class Dispatched(LoaderSource):
    """The main process reads, and sends each global batch to the others."""

    def __init__(self, loader: Loader, split: bool, slice_fn: Callable[..., Any] | None) -> None:
        super().__init__(loader)
        self.split_batches = split
        self._slice_fn = slice_fn
        self._world = loops.world()

    @property
    def num_processes(self) -> int:
        return self._world.size // self.width

    def __len__(self) -> int:
        rule = Rule(processes=self.num_processes, size=None, drop_last=self.loader.drop_last)
        return len(self.loader) if self.split_batches else rule.count(len(self.loader))

    def read(self, skip: int) -> Batches:
        plans: Iterator[tuple[list[Any], BatchLayout]] = iter(())
        if self._world.is_main:
            plans = itertools.islice(self._plans(), skip, None)
        else:
            # A loader draws this as it starts; without it the processes' generators would part.
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        while plan := loops.fetch_idle().broadcast("the next batch", next(plans, None)):
            yield plan[0][self._world.rank // self.width], plan[1]

    def _plans(self) -> Iterator[tuple[list[Any], BatchLayout]]:
        count, size = self.num_processes, self.loader.batch_size
        opening: list[Any] = []
        for batches in chunks(self.loader, 1 if self.split_batches else count):
            opening = opening or batches
            if len(batches) < count and self.loader.drop_last and not self.split_batches:
                return
            lengths = [rows_of(batch) for batch in batches]
            is_short = len(batches) < count or (size is not None and lengths[-1] != size)
            can_cut = self.even and is_short and _fit_together([*batches, opening[0]])
            if self.split_batches or self._slice_fn or can_cut:
                yield self._cut(batches, opening[0])
                continue
            repeats = tuple(range(len(batches), count))
            shares = [*batches, *itertools.islice(itertools.cycle(opening), len(repeats))]
            sizes = tuple(map(rows_of, shares))
            dummies = bool(repeats) and not self.even
            yield shares, BatchLayout(sizes if all(sizes) else None, None, repeats, dummies)

    def _cut(self, batches: list[Any], first: Any) -> tuple[list[Any], BatchLayout]:
        """Equal parts of these batches' samples, filled up from the `first` batch."""
        count = self.num_processes
        whole = concatenate(batches) if len(batches) > 1 else batches[0]
        if self._slice_fn is None and not rows_of(whole):
            raise TypeError(
                "split_batches=True with dispatch_batches can only cut batches whose values are "
                "all tensors of one length. Pass dispatch_batches=False."
            )
        real = find_batch_size(whole)
        size = -(-real // count)
        if real % count:
            filler = first if _fit_together([whole, first]) else whole
            whole = concatenate([whole, *[filler] * -(-count // find_batch_size(filler))])
        cut = self._slice_fn or slice_tensors
        parts = [slice(rank * size, (rank + 1) * size) for rank in range(count)]
        shares = [
            cut(whole, part, process_index=rank, num_processes=count)
            for rank, part in enumerate(parts)
        ]
        return shares, BatchLayout((size,) * count, keep=real if real % count else None)


def rows_of(batch: Any) -> int:
    """The length of a batch's tensors; 0 if they differ, or if it holds anything else."""
    found = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else 0 for leaf in leaves(batch)}
    return found.pop() if len(found) == 1 else 0


def _fit_together(batches: list[Any]) -> bool:
    if not all(map(rows_of, batches)):
        return False
    return len({tuple(leaf.shape[1:] for leaf in leaves(batch)) for batch in batches}) == 1


def _mains_if_other() -> dict[str, Any] | None:
    """The main process's generators. Shuffles that differed would lose and repeat samples."""
    own = rng.host_state()
    mains: dict[str, Any] = loops.together().broadcast("the shuffling of a loader", own)
    return None if torch.equal(own["torch_manual_seed"], mains["torch_manual_seed"]) else mains


class Order:
    """What decides the order of an epoch, kept so that a restart finds it again.

    `parts` are the loader, its samplers and its dataset; `shared` is the shuffle's generator.
    With `follows_main`, the shuffle draws from the global ones instead.
    """

    _follows_main = False  # The first release pickled none.

    def __init__(
        self,
        parts: Sequence[Any],
        shared: torch.Generator | None,
        rng_types: Sequence[str],
        follows_main: bool = False,
    ) -> None:
        self.epoch = 0
        self._follows_main = follows_main
        self._parts = list({id(part): part for part in parts}.values())
        self._shared = shared
        self._rng_types = [kind for kind in rng_types if kind != "generator" or shared is not None]
        self._beginning: dict[str, Any] | None = None  # Of an epoch that has batches left.
        self._is_ending = False
        self._replay: dict[str, Any] | None = None

    @property
    def may_vary(self) -> bool:
        """From one epoch or seed to the next."""
        is_sequential = any(type(part) is SequentialSampler for part in self._parts)
        return not is_sequential or any(hasattr(part, "set_epoch") for part in self._parts)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_ending = epoch, False
        for part in self._parts[1:]:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        """Goes around the reading of an epoch's first batch, which is when samplers shuffle."""
        self.set_epoch(self.epoch)
        replay, self._replay = self._replay, None
        if not replay and loops.world().size > 1:
            rng.synchronize_rng_states(self._rng_types, self._shared)
            replay = _mains_if_other() if self._follows_main else None
        # The script's own draws go on from where they were, so a replay borrows the generators.
        with Generators() if replay else contextlib.nullcontext():
            if replay:
                rng.set_host_state(replay)
            self._beginning = self._own_state() | {"host": rng.host_state()}
            yield

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the whole loop."""
        return contextlib.nullcontext()

    def reach_last_batch(self) -> None:
        self._beginning, self._is_ending = None, True

    def end(self) -> None:
        self._beginning, self._is_ending = None, False
        self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        return self._beginning or self._own_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._is_ending = state["epoch"], False
        self._replay = state.get("host")
        self._beginning = state if self._replay else None
        for generator, saved in zip(self._generators(), state["generators"], strict=False):
            if generator is not None and saved is not None:
                generator.set_state(saved)
        for sampler, seed in zip(self._seedable(), state["seeds"], strict=False):
            sampler.initial_seed = seed

    def _own_state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch + self._is_ending,
            "generators": [found and found.get_state() for found in self._generators()],
            "seeds": [sampler.initial_seed for sampler in self._seedable()],
        }

    def _generators(self) -> list[torch.Generator | None]:
        found = (getattr(part, "generator", None) for part in self._parts)
        return [one if isinstance(one, torch.Generator) else None for one in found]

    def _seedable(self) -> list[SeedableRandomSampler]:
        return [part for part in self._parts if isinstance(part, SeedableRandomSampler)]
