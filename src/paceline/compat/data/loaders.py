"""Prepared loaders."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from paceline.compat.data import loops, sources
from paceline.compat.data.sharding import Rule, SeedableRandomSampler, split_size
from paceline.compat.data.sources import Loader, LoaderSource, Order
from paceline.compat.shim.unsupported import refusal
from paceline.tensors.device import to_device
from paceline.tensors.rng import Generators

_ORDER_KEY = "paceline_order"


class DataLoaderShard(DataLoader[Any]):
    """This process's batches of a loader, whose other attributes show through."""

    _is_accelerate_prepared = True

    def __init__(
        self,
        original: Loader,
        source: LoaderSource,
        order: Order,
        *,
        total_batch_size: int | None,
        device: torch.device | None,
        use_stateful_dataloader: bool,
    ) -> None:
        self._original = original
        self._source = source
        self._order = order
        self._position: dict[str, Any] = {}  # Shared with the copies that skip batches.
        self.total_batch_size = total_batch_size
        self.device = device
        self.use_stateful_dataloader = use_stateful_dataloader
        self.skip_batches = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "batch_sampler" and isinstance(self._source, sources.IndexedShare):
            return self._source.loader.batch_sampler
        return getattr(self._original, name)

    @property
    def base_dataloader(self) -> Loader:
        return self._source.loader

    @property
    def total_dataset_length(self) -> int:
        dataset: Any = self._original.dataset
        return len(dataset)

    @property
    def iteration(self) -> int:
        return self._order.epoch

    @property
    def end_of_dataloader(self) -> bool:
        loop = loops.current_loop()
        return loop is not None and loop.loader is self and loop.is_last

    @property
    def remainder(self) -> int:
        """How many samples of the present global batch are no padding; -1 if it has none."""
        loop = loops.current_loop()
        keep = loop.layout.keep if loop is not None and loop.loader is self else None
        return -1 if keep is None else keep

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def get_sampler(self) -> Any:
        return _sampler_of(self._original)

    def __len__(self) -> int:
        """The number of batches, which is the same on every process."""
        return max(0, len(self._source) - self.skip_batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        with self._order.beginning():
            batches = self._source.read(self.skip_batches)
            ahead = next(batches, None)
        with loops.looping(self) as loop:
            while ahead is not None:
                batch, found = ahead
                self._note_position()
                # One batch ahead, so that the body of the loop can know that it is the last.
                ahead = next(batches, None)
                if ahead is None:
                    found = self._source.final(found)
                    self._order.reach_last_batch()
                    self._note_position()
                if loop.begin_batch(found, is_last=ahead is None):
                    yield batch if self.device is None else to_device(batch, self.device)
                loop.end_batch()
        self._order.end()

    def _note_position(self) -> None:
        reads = loops.world().is_main or not isinstance(self._source, sources.Dispatched)
        if self.use_stateful_dataloader and reads:
            self._position.update(self._stateful().state_dict())

    def _stateful(self) -> Any:
        if not self.use_stateful_dataloader:
            raise TypeError(
                "This loader does not keep its position. "
                "Pass DataLoaderConfiguration(use_stateful_dataloader=True) to the Accelerator."
            )
        return self._source.loader

    def state_dict(self) -> dict[str, Any]:
        self._stateful()
        return self.snapshot()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        position = dict(state_dict)
        order = position.pop(_ORDER_KEY, None)
        self._stateful().load_state_dict(position)
        if position.get("_iterator_finished"):
            # torchdata would start twice for the next epoch, and draw a seed each time.
            with Generators():
                self._stateful().state_dict()
        if order is not None:
            self._order.load_state_dict(order)
        self._position.clear()
        self._position.update(position)

    def snapshot(self) -> dict[str, Any]:
        """For `save_state`. Every loader has an order, and a stateful one a position too."""
        return self._position | {_ORDER_KEY: self._order.state_dict()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        if self.use_stateful_dataloader:
            self.load_state_dict(snapshot)
        else:
            self._order.load_state_dict(snapshot[_ORDER_KEY])


class DataLoaderDispatcher(DataLoaderShard):
    """A prepared loader that only the main process reads."""


def prepare_data_loader(
    dataloader: Loader,
    device: torch.device | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Sequence[str] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    slice_fn_for_dispatch: Callable[..., Any] | None = None,
    use_seedable_sampler: bool = False,
    data_seed: int | None = None,
    non_blocking: bool = False,
    use_stateful_dataloader: bool = False,
    torch_device_mesh: Any = None,
) -> DataLoaderShard:
    """`non_blocking` changes nothing: a copy to a GPU never makes the host wait."""
    if torch_device_mesh is not None:
        raise refusal("prepare_data_loader(torch_device_mesh=...)")
    world = loops.world()
    count = world.size if num_processes is None else num_processes
    rank = world.rank if process_index is None else process_index
    is_stream = isinstance(dataloader.dataset, IterableDataset)
    dispatch = put_on_device and is_stream if dispatch_batches is None else dispatch_batches
    loader = _with_seedable_sampler(dataloader, data_seed) if use_seedable_sampler else dataloader
    sampler, shared = _sampler_of(loader), None
    source: LoaderSource
    if dispatch and count > 1:
        source = sources.Dispatched(loader, split_batches, slice_fn_for_dispatch)
    elif is_stream:
        source = _stream_source(loader, count, rank, split_batches)
        shared = getattr(loader.dataset, "generator", None)
    elif isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        source = sources.IndexedShare(loader, 1, 0, split=False)
    else:
        source = sources.IndexedShare(loader, count, rank, split_batches)
        source.shard.with_dummies = count == world.size
        if count > 1 and hasattr(sampler, "generator"):
            shared = _shared_generator(sampler)
    source.even = even_batches
    if use_stateful_dataloader:
        source.loader = sources.stateful(source.loader)
    datasets = [loader.dataset, source.loader.dataset]
    size = loader.batch_size or getattr(loader.batch_sampler or loader.sampler, "batch_size", None)
    return (DataLoaderDispatcher if dispatch else DataLoaderShard)(
        loader,
        source,
        Order([loader, sampler, loader.batch_sampler, *datasets], shared, rng_types or ()),
        total_batch_size=size and (size if split_batches else size * count),
        device=(device or world.device) if put_on_device else None,
        use_stateful_dataloader=use_stateful_dataloader,
    )


def _stream_source(loader: Loader, count: int, rank: int, split: bool) -> LoaderSource:
    if count == 1:
        return LoaderSource(loader)
    dataset: Any = loader.dataset
    has_files = isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))
    if has_files and not split and dataset.n_shards >= count:
        own = dataset.shard(num_shards=count, index=rank)
        return sources.OwnShare(sources.variant(loader, dataset=own))
    size = split_size(loader.batch_size, count) if split else loader.batch_size
    rule = Rule(processes=count, size=size, drop_last=loader.drop_last)
    return sources.SharedStream(loader, rule, rank)


def _sampler_of(loader: Loader) -> Any:
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(batches, "sampler", batches)


def _shared_generator(sampler: Any) -> torch.Generator | None:
    """One generator for the shuffle, which the processes can then agree on."""
    if isinstance(sampler, SeedableRandomSampler):
        return None
    if sampler.generator is None:
        seed = int(torch.empty((), dtype=torch.int64).random_())
        sampler.generator = torch.Generator().manual_seed(seed)
    return sampler.generator if isinstance(sampler.generator, torch.Generator) else None


def _with_seedable_sampler(loader: Loader, seed: int | None) -> Loader:
    old = _sampler_of(loader)
    if not isinstance(old, RandomSampler):
        return loader
    if seed is None:
        seed = loops.together().broadcast("the preparing of a loader", torch.initial_seed())
    new = SeedableRandomSampler(
        old.data_source, old.replacement, old._num_samples, old.generator, data_seed=seed
    )
    changes: dict[str, Any] = {}
    for place in ("sampler", "batch_sampler"):
        found = getattr(loader, place)
        if found is old:
            changes[place] = new
        elif getattr(found, "sampler", None) is old:
            changes[place] = copy.copy(found)
            changes[place].sampler = new
    return sources.variant(loader, **changes)


def skip_first_batches(dataloader: Loader, num_batches: int = 0) -> Loader:
    """The same loader without its first batches. Those of an indexed dataset are never loaded."""
    if isinstance(dataloader, DataLoaderShard):
        shorter = copy.copy(dataloader)
    else:
        shorter = prepare_data_loader(dataloader, num_processes=1, process_index=0)
    shorter.skip_batches += num_batches
    return shorter
