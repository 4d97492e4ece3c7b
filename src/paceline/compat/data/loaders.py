"""Prepared loaders."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from paceline.compat.data import loops, sources
from paceline.compat.data.sharding import Rule, SeedableRandomSampler, split_size
from paceline.compat.data.sources import Loader, LoaderSource, Order
from paceline.compat.exact.draws import script_seed
from paceline.compat.exact.reading import exact_reading
from paceline.compat.shim.finder import is_exact
from paceline.data.source import length_of
from paceline.group import Grid
from paceline.tensors.device import to_device
from paceline.tensors.rng import Generators

_ORDER_KEY = "paceline_order"
_SPLIT = "split_batches"


class DataLoaderStateMixin:
    """Where a loop over the loader stands."""

    end_of_dataloader = False
    remainder = -1


class DataLoaderAdapter(DataLoader[Any]):
    """A loader that goes around another, whose attributes show through."""


class DataLoaderShard(DataLoaderAdapter, DataLoaderStateMixin):
    """This process's batches of a loader, whose other attributes show through.

    `prepare` gives it a `source` and an `order`. A script may build it as Accelerate's, from
    a dataset and the options of a `DataLoader`. It then shards nothing.
    """

    _is_accelerate_prepared = True
    _dispatches = _has_begun = False
    was_measured = False  # Whether the script has asked where it ends.

    def __init__(
        self,
        original: Any = None,
        source: Any = None,
        order: Any = None,
        *,
        total_batch_size: int | None = None,
        device: torch.device | None = None,
        use_stateful_dataloader: bool = False,
        **options: Any,
    ) -> None:
        self.skip_batches = options.pop("skip_batches", 0)
        if not isinstance(source, LoaderSource):
            given = ("split_batches",) if self._dispatches else ("device", "rng_types")
            pairs = zip(given, (source, order), strict=False)
            options |= {name: value for name, value in pairs if value is not None}
            device = options.pop("device", device)
            kind = sources.stateful_class() if use_stateful_dataloader else DataLoader
            dataset = options.pop("dataset", original)
            original, source, order = self._assembled(kind, dataset, **options)
            total_batch_size = _total_batch_size(original, source)
            device = loops.world().device if self._dispatches else device
        if use_stateful_dataloader:
            source.keep_position()
        self._original: Loader = original
        self._source: LoaderSource = source
        self._order: Order = order
        self._position: dict[str, Any] = {}  # Shared with the copies that skip batches.
        self.total_batch_size = total_batch_size
        self.device = device
        self.use_stateful_dataloader = use_stateful_dataloader

    def _assembled(
        self,
        kind: Callable[..., Loader],
        dataset: Any,
        *,
        rng_types: Sequence[str] | None = None,
        synchronized_generator: torch.Generator | None = None,
        split_batches: bool = False,
        slice_fn: Callable[..., Any] | None = None,
        iteration: int = 0,
        torch_device_mesh: Any = None,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        **options: Any,
    ) -> tuple[Loader, LoaderSource, Order]:
        loader = kind(dataset, **options)
        source, width = LoaderSource(loader), _width_of(torch_device_mesh)
        if self._dispatches and loops.world().size > width:
            read = sources.variant(loader, drop_last=loader.drop_last or _drop_last)
            source = sources.Dispatched(read, split_batches, slice_fn)
        source.width = width
        order = Order(_parts_of(loader, source), synchronized_generator, rng_types or ())
        order.epoch = iteration
        return loader, source, order

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask `isinstance` whether a loader keeps its position."""
        is_stateful = vars(self).get("use_stateful_dataloader")
        return type(self._source.loader) if is_stateful else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self),), vars(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "base_dataloader":
            return self._source.loader
        if name == "batch_sampler" and isinstance(self._source, sources.IndexedShare):
            return self._source.loader.batch_sampler
        return getattr(self._original, name)

    @property
    def total_dataset_length(self) -> int:
        dataset: Any = self._original.dataset
        return len(dataset)

    @property
    def iteration(self) -> int:
        return self._order.epoch

    @property
    def gradient_state(self) -> Any:
        from paceline.compat.state import GradientState

        return vars(self).setdefault("_gradient_state", GradientState())

    @property
    def end_of_dataloader(self) -> bool:  # type: ignore[override]
        self.was_measured = True
        return any(loop.is_last for loop in loops.open_loops() if loop.loader is self)

    @property
    def remainder(self) -> int:  # type: ignore[override]
        """How many samples of the last global batch are real: 0 if all, and -1 until it comes."""
        for loop in loops.open_loops():
            if loop.loader is self and (loop.layout.keep is not None or not loop.is_last):
                return -1 if loop.layout.keep is None else loop.layout.keep
        samples = length_of(self._original.dataset)
        batches = self._original.batch_sampler
        drops = self._original.drop_last or getattr(batches, "drop_last", False)
        if drops or not (self._has_begun and samples and self.total_batch_size):
            return -1
        return samples % self.total_batch_size

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def get_sampler(self) -> Any:
        return get_sampler(self._original)

    def __len__(self) -> int:
        """The number of batches, which is the same on every process."""
        self.was_measured = True
        return max(0, len(self._source) - self.skip_batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._has_begun = True
        with self._order.beginning():
            batches = self._source.read(self.skip_batches)
            ahead = next(batches, None)
        with loops.Loop(self, self._source.width, self._order.drawing).running() as loop:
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
                    batch = batch if self.device is None else to_device(batch, self.device)
                    yield batch if found.seed is None else loop.track(batch)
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
        return self._source.keeper

    def state_dict(self) -> dict[str, Any]:
        """Where every epoch has the same order, the position is all that it holds."""
        self._stateful()
        return self.snapshot() if self._order.may_vary else dict(self._position)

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


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class DataLoaderDispatcher(DataLoaderShard):
    """A prepared loader that only the main process reads."""

    _dispatches = True


class SkipDataLoader(DataLoaderShard):
    """A loader without its first batches."""

    def __init__(
        self,
        dataset: Any,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"skip_batches": skip_batches, "use_stateful_dataloader": use_stateful_dataloader}
        super().__init__(dataset, **kwargs)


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
    _grid: Grid | None = None,
    _number: int | None = None,
) -> DataLoaderShard:
    """`non_blocking` changes nothing: a copy to a GPU never makes the host wait.

    `_grid` and `_number` are an `Accelerator`'s layout, and how many loaders it has had so far.
    """
    world = loops.world()
    width = world.size // _grid.data.size if _grid else _width_of(torch_device_mesh)
    count = (world.size if num_processes is None else num_processes) // width
    rank = (world.rank if process_index is None else process_index) // width
    is_stream = isinstance(dataloader.dataset, IterableDataset)
    dispatch = put_on_device and is_stream if dispatch_batches is None else dispatch_batches
    loader = _with_seedable_sampler(dataloader, data_seed) if use_seedable_sampler else dataloader
    if is_exact() and count * width == world.size:
        data = (_grid or world.grid(tensor=width)).data if width > 1 else world
        source, order = exact_reading(loader, data, dispatch, split_batches, _number)
    else:
        sampler, shared, follows_main = get_sampler(loader), None, False
        if dispatch and count > 1:
            source = sources.Dispatched(loader, split_batches, slice_fn_for_dispatch)
        elif is_stream:
            source = _stream_source(loader, count, rank, split_batches)
            shared = getattr(loader.dataset, "generator", None)
        elif isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            source = sources.IndexedShare(loader, 1, 0, split=False)
        else:
            source = sources.IndexedShare(loader, count, rank, split_batches)
            source.shard.with_dummies = count * width == world.size
            if count * width > 1 and hasattr(sampler, "generator"):
                # A context axis alone keeps the shuffle of one process.
                is_alone = _grid is not None and _grid.context.size == world.size
                shared = _shared_generator(sampler, may_add=not (use_seedable_sampler or is_alone))
                follows_main = shared is None and not isinstance(sampler, SeedableRandomSampler)
        order = Order(_parts_of(loader, source), shared, rng_types or (), follows_main)
    source.even, source.width = even_batches, width
    size = _batch_size(loader)
    return (DataLoaderDispatcher if dispatch else DataLoaderShard)(
        loader,
        source,
        order,
        total_batch_size=size and (size if split_batches else size * count),
        device=(device or world.device) if put_on_device else None,
        use_stateful_dataloader=use_stateful_dataloader,
    )


def _width_of(mesh: Any) -> int:
    names = getattr(mesh, "mesh_dim_names", None) or ()
    return math.prod(mesh[name].size() for name in ("tp", "cp", "sp") if name in names)


def _parts_of(loader: Loader, source: LoaderSource) -> list[Any]:
    datasets = [loader.dataset, source.loader.dataset]
    return [loader, get_sampler(loader), loader.batch_sampler, *datasets]


def _batch_size(loader: Loader) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler or loader.sampler, "batch_size", None)


def _total_batch_size(loader: Loader, source: LoaderSource) -> int | None:
    """Of one that the script has put together, perhaps from a shard of its own."""
    size, parts = _batch_size(loader), (loader.batch_sampler, loader.dataset, source)
    counts = [
        getattr(part, "num_processes", 1) for part in parts if not getattr(part, _SPLIT, False)
    ]
    return size and size * max(counts)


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


def get_sampler(dataloader: Loader) -> Any:
    batches = dataloader.sampler if dataloader.batch_sampler is None else dataloader.batch_sampler
    return getattr(batches, "sampler", batches)


def _shared_generator(sampler: Any, may_add: bool) -> torch.Generator | None:
    """One generator for the shuffle, which the processes can then agree on."""
    if isinstance(sampler, SeedableRandomSampler):
        return None
    if sampler.generator is None and may_add:
        seed = int(torch.empty((), dtype=torch.int64).random_())
        sampler.generator = torch.Generator().manual_seed(seed)
    return sampler.generator if isinstance(sampler.generator, torch.Generator) else None


def _with_seedable_sampler(loader: Loader, seed: int | None) -> Loader:
    old = get_sampler(loader)
    if not isinstance(old, RandomSampler):
        return loader
    if seed is None:
        seed = loops.together().broadcast("the preparing of a loader", script_seed())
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
        source = _whole(dataloader)
        order = Order(_parts_of(dataloader, source), None, ())
        shorter = DataLoaderShard(
            dataloader, source, order, total_batch_size=_batch_size(dataloader)
        )
    shorter.skip_batches += num_batches
    return shorter


def _whole(loader: Loader) -> LoaderSource:
    if isinstance(loader.dataset, IterableDataset):
        return LoaderSource(loader)
    return sources.IndexedShare(loader, 1, 0, split=False)
