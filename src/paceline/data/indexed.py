"""Loaders whose batches can be loaded by number, so that each process loads only its own."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from paceline._torch.modules import iterator_methods
from paceline.data import checks
from paceline.data.source import (
    Cursor,
    Epoch,
    LoaderGenerators,
    Place,
    Source,
    is_numbered,
    length_of,
    parts_of,
    set_epoch,
)
from paceline.data.workers import loader_like, workers_for
from paceline.tensors.rng import Generators, derive_seed

_SEQUENCES = (list, tuple, range, torch.Tensor, np.ndarray)
_ORDINARY_ITERATION = ("torch.utils.data.", "torchdata.stateful_dataloader.")
# The sampler is asked for this many batches at a time. Changing it changes users' shuffles.
_CHUNK = 64
_FINGERPRINTED = 8
_TELLING = 4  # Fewer indices could well agree by chance.


def is_indexed(loader: Any) -> bool:
    """A subclass with an `__iter__` of its own may do anything there, so it is a stream."""
    if isinstance(loader, DataLoader):
        methods = iterator_methods(loader)
        ordinary = all(method.__module__.startswith(_ORDINARY_ITERATION) for method in methods)
        return ordinary and not isinstance(loader.dataset, IterableDataset)
    if type(loader) in _SEQUENCES:
        return True
    return is_numbered(loader) and length_of(loader) is not None


def first_batch(loader: Any) -> int | None:
    """Its fingerprint, where the batches are already in memory."""
    return (
        checks.fingerprint_batch(loader[0]) if type(loader) in _SEQUENCES and len(loader) else None
    )


class BatchRequest(NamedTuple):
    """All that is needed to load one batch, in any process."""

    epoch: Epoch
    number: int
    key: Any  # What the sampler gave: an index, or a list of them.


class IndexedSource(Source):
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        if isinstance(loader, DataLoader):
            batched = loader.batch_sampler is not None
            self._sampler: Any = loader.batch_sampler if batched else loader.sampler
            self._fetch = _Fetch(loader.dataset, loader.collate_fn, batched)
            self.batch_size = getattr(loader.batch_sampler, "batch_size", None)
        else:
            self._sampler = _Numbers(loader)
            self._fetch = _Fetch(loader, _unchanged, batched=False)
        self.batches = length_of(self._sampler)
        self.samples = length_of(self._fetch.dataset)
        # Any other sampler may have a memory: a list shuffled in place, a counter, a generator.
        datasets = {id(part) for part in parts_of(self._fetch.dataset)}
        samplers = [part for part in parts_of(self._sampler) if id(part) not in datasets]
        custom = [part for part in samplers if not _is_stateless(part)]
        self.seeks = not custom
        # One with a seed or a list of its own would not follow another seed of the Steps.
        self._follows_seed = not any(
            type(part) in _SEQUENCES or hasattr(part, "seed") for part in samplers
        )
        self.remembers = bool(custom) and not any(hasattr(s, "set_epoch") for s in samplers)

    def open(self, epoch: Epoch, start: Place, wanted: Iterator[bool]) -> Cursor:
        set_epoch(self._loader, epoch.number)
        whole = self._keys(epoch)
        first = list(itertools.islice(whole, _FINGERPRINTED))
        keys = itertools.islice(itertools.chain(first, whole), start.taken, None)
        requests = (BatchRequest(epoch, *numbered) for numbered in enumerate(keys, start.taken))
        everyones, mine = _fork(requests, wanted)
        order = checks.fingerprint_keys(first, self._loader)
        cursor = _IndexedCursor(everyones, self._load(epoch, mine), start.taken, order)
        cursor.shuffle = self._shuffle(first)
        return cursor

    def _shuffle(self, keys: list[Any]) -> object:
        """The first indices, whatever the batch size, unless they are simply in order."""
        rows = [row for key in keys for row in (key if type(key) is list else [key])]
        rows = rows[:_FINGERPRINTED]
        if not self._follows_seed or len(rows) < _TELLING or {type(r) for r in rows} != {int}:
            return None
        return None if rows == sorted(rows) else (self.samples, rows)

    def pass_over(self, epoch: Epoch) -> None:
        if self.remembers:
            set_epoch(self._loader, epoch.number)
            deque(self._keys(epoch), maxlen=0)

    def _keys(self, epoch: Epoch) -> Iterator[Any]:
        """The sampler's sequence. It may be endless, and may draw at any point of it."""
        generators, keys = LoaderGenerators(self._loader), None
        for chunk in itertools.count():
            with generators.borrowed():
                generators.seed(derive_seed(epoch.order_seed, chunk))
                keys = iter(self._sampler) if keys is None else keys
                # Some batch samplers fill one list again and again.
                drawn = [_own(key) for key in itertools.islice(keys, _CHUNK)]
            yield from drawn
            if len(drawn) < _CHUNK:
                return

    def _load(
        self, epoch: Epoch, requests: Generator[BatchRequest, None, None]
    ) -> Generator[Any, None, None]:
        loader = self._loader
        if isinstance(loader, DataLoader) and loader.num_workers > 0:
            # Unread requests would tie resting workers to the loader, so that neither were freed.
            with workers_for(loader, self._worker_loader) as ours, contextlib.closing(requests):
                sampler: Any = ours.sampler
                sampler.requests = requests
                assert ours.generator is not None
                ours.generator.manual_seed(epoch.batch_seed(-1))
                yield from ours
            return
        # `to_device` pins what needs it.
        for request in requests:
            yield self._fetch.here(request)

    def _worker_loader(self) -> DataLoader[Any]:
        fetch = copy.copy(self._fetch)
        return loader_like(
            self._loader, fetch, _unchanged, sampler=_RequestSampler(), batch_size=None
        )


def _fork(
    requests: Iterator[BatchRequest], wanted: Iterator[bool]
) -> tuple[Iterator[bool], Generator[BatchRequest, None, None]]:
    """Whether each is wanted, and those that are. A `tee` would keep all for an idle rank."""
    everyones: deque[bool] = deque()
    mine: deque[BatchRequest] = deque()
    # One past the run's end tells whether its last step ends the epoch.
    pairs = zip(requests, itertools.chain(wanted, [False]), strict=False)

    def drain(queue: deque[Any]) -> Generator[Any, None, None]:
        while True:
            if queue:
                yield queue.popleft()
            elif (pair := next(pairs, None)) is None:
                return
            else:
                request, is_wanted = pair
                everyones.append(is_wanted)
                if is_wanted:
                    mine.append(request)

    return drain(everyones), drain(mine)


class _IndexedCursor(Cursor):
    def __init__(
        self, wanted: Iterator[bool], batches: Generator[Any, None, None], taken: int, order: int
    ) -> None:
        self.taken = taken
        self.order = order
        self._batches = batches
        self._wanted = wanted
        self._seen: deque[bool] = deque()

    def available(self, most: int) -> int:
        if len(self._seen) < most:
            self._seen.extend(itertools.islice(self._wanted, most - len(self._seen)))
        return min(most, len(self._seen))

    def take(self) -> Any:
        self.taken += 1
        return next(self._batches) if self._seen.popleft() else None

    def close(self) -> None:
        self._batches.close()


class _Numbers:
    """The sampler of a list of batches, which may have another length in each epoch."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class _RequestSampler:
    """A sampler whose contents can change from one epoch to the next."""

    requests: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.requests)


class _Fetch:
    """Loads the batch that a request names. In a worker, it is the dataset."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._batched = batched
        self._generators = Generators()
        self._epoch: int | None = None
        plain = type(dataset) is TensorDataset and collate is default_collate and batched
        self._by_columns = plain and all(_is_plain(column) for column in dataset.tensors)
        self._may_draw = not (
            self._by_columns or (type(dataset) in _SEQUENCES and collate is _unchanged)
        )

    def forget(self) -> None:
        self.dataset, self._collate = None, _unchanged

    def here(self, request: BatchRequest) -> Any:
        if not self._may_draw:
            return self._batch(request.key)
        with self._generators:
            self._generators.seed(request.epoch.batch_seed(request.number))
            return self._batch(request.key)

    def __getitem__(self, request: BatchRequest) -> Any:
        if request.epoch.number != self._epoch:  # A persistent worker has its own copy.
            self._epoch = request.epoch.number
            set_epoch(self.dataset, self._epoch)
        self._generators.seed(request.epoch.batch_seed(request.number))
        return self._batch(request.key)

    def _batch(self, key: Any) -> Any:
        if not self._batched:
            return self._collate(self.dataset[key])
        if self._by_columns and type(key) is list and key and type(key[0]) is int and min(key) >= 0:
            rows = torch.from_numpy(np.array(key))
            return [column.index_select(0, rows) for column in self.dataset.tensors]
        if getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(key))
        return self._collate([self.dataset[index] for index in key])


def _is_stateless(sampler: Any) -> bool:
    kind = type(sampler)
    return kind in (*_SEQUENCES, _Numbers) or kind.__module__.startswith(_ORDINARY_ITERATION)


def _is_plain(column: Any) -> bool:
    dense = type(column) is torch.Tensor and column.layout is torch.strided
    return bool(dense and column.is_cpu and column.is_contiguous())


def _own(key: Any) -> Any:
    return key.copy() if type(key) is list else key


def _unchanged(batch: Any) -> Any:
    return batch
