"""A prepared loader that Paceline's own sharder reads: the batches are those of one process."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from paceline.compat.data import loops
from paceline.compat.data.loops import BatchLayout
from paceline.compat.data.sources import Batches, Loader, LoaderSource, Order, rows_of
from paceline.compat.exact import draws
from paceline.data.sharder import BatchSharder
from paceline.data.source import Epoch, GlobalBatch, Reading, length_of, parts_of
from paceline.group import Group, comm_of
from paceline.group.late_checks import user_level
from paceline.tensors.rng import derive_seed

_WHAT = "the preparing of a loader"
_unnumbered = itertools.count(-1, -1)


def exact_reading(
    loader: Loader, data: Group, dispatch: bool, split: bool, number: int | None
) -> tuple[LoaderSource, Order]:
    """Loaders with other `number`s draw otherwise. Every process calls it."""
    if split:
        raise ValueError(
            "split_batches=True changes each process's batch with their number, so exact=True "
            "cannot keep the result. Leave it out, and give the loader one process's batch size."
        )
    own = (getattr(part, "generator", None) for part in parts_of(loader))
    seeds = [one.initial_seed() for one in own if isinstance(one, torch.Generator)]
    seed = derive_seed(draws.script_seed(), next(_unnumbered) if number is None else number, seeds)
    seed = loops.together().broadcast(_WHAT, seed)
    is_stream = isinstance(loader.dataset, IterableDataset)
    source = ExactSource(loader, "main" if dispatch and is_stream else "all", ExactOrder(seed))
    if source.start(data).reads_own and loops.world().is_main:
        warnings.warn(
            "exact=True: this loader is split between the processes already, so its steps hold "
            "other batches on another number of them. Prepare a loader over all of the data.",
            stacklevel=user_level(),
        )
    return source, source.order


class ExactOrder(Order):
    """It follows from a seed and the epoch's number alone."""

    def __init__(self, seed: int) -> None:
        super().__init__((), None, ())
        self.seed = seed
        self._was_left = False

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._was_left = False

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        # A loop that is left early, as the longer one in a `zip` is, must not come again.
        self.set_epoch(self.epoch + self._was_left)
        self._was_left = True
        yield

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        return draws.lent()

    def end(self) -> None:
        self.set_epoch(self.epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"exact_seed": self.seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "exact_seed" not in state and "host" in state:
            warnings.warn(
                "exact=True: this state was saved inside an epoch without it, so the rest of "
                "that epoch has another order. Resume from the end of an epoch, or without exact.",
                stacklevel=user_level(),
            )
        self.set_epoch(state["epoch"])
        self.seed = state.get("exact_seed", self.seed)


class ExactSource(LoaderSource):
    def __init__(self, loader: Loader, reading: Reading, order: ExactOrder) -> None:
        super().__init__(loader)
        self.order = order
        self._reading = reading
        self._taken = self._resume_at = 0  # In batches, over all processes.

    def start(self, data: Group) -> BatchSharder:
        self._comm = comm_of(data)
        self._sharder = BatchSharder(_WHAT, data, self.loader, self._reading, self.order.seed)
        self._length = self._sharder.batches
        return self._sharder

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts again when it is first read."""
        return {name: one for name, one in vars(self).items() if name not in ("_comm", "_sharder")}

    def __len__(self) -> int:
        batches = len(self.loader) if self._length is None else self._length
        return -(-batches // (loops.world().size // self.width))

    def keep_position(self) -> None:
        """It always does."""

    @property
    def keeper(self) -> Any:
        return self

    def state_dict(self) -> dict[str, Any]:
        return {"exact_batches": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and "exact_batches" not in state:
            raise ValueError(
                "This loader's position was saved without exact=True. Resume it that way."
            )
        self._resume_at = state.get("exact_batches", 0)

    def read(self, skip: int) -> Batches:
        loops.fetch_idle()
        if "_sharder" not in vars(self):
            self.start(loops.world().grid(tensor=self.width).data)
        sharder, size = self._sharder, self._comm.size
        start, self._resume_at = self._resume_at + skip * size, 0
        epoch = Epoch(self.order.seed, self.order.epoch)
        sizes = functools.partial(itertools.repeat, size)
        passed = 0 if sharder.reads_own else start
        rounds = sharder.global_batches(epoch, sizes, find_last=True, skip=passed)
        with contextlib.closing(rounds):
            for found in itertools.islice(rounds, (start - passed) // size, None):
                self._taken = start + sum(found.counts)
                yield self._with_layout(found, derive_seed(epoch.order_seed, "body"), start)
                start = self._taken
                if sharder.reading != "all":
                    loops.fetch_idle()
        self._taken = 0

    def _with_layout(self, found: GlobalBatch, seed: int, start: int) -> tuple[Any, BatchLayout]:
        comm, size = self._comm, self.loader.batch_size
        batch = next(iter(found.batches), None)
        idle = tuple(rank for rank, count in enumerate(found.counts) if not count)
        sizes = (size,) * comm.size if size else None
        if idle or (found.last and size):
            loops.fetch_idle()
            sender = next(rank for rank, count in enumerate(found.counts) if count)
            own = self._rows(batch, start + comm.rank) if found.batches else size
            sent = own, batch if idle and comm.rank == sender else None
            rows, spares = zip(*comm.all_gather("the end of a loader", sent), strict=True)
            sizes = rows if size and all(rows) else None
            batch = batch if found.batches else spares[sender]
        return batch, BatchLayout(sizes, None, idle, bool(idle), seed, start)

    def _rows(self, batch: Any, position: int) -> int | None:
        """Counted where that is possible, since a batch may have several rows for each sample."""
        size, samples = self.loader.batch_size, length_of(self.loader.sampler)
        if not (size and samples) or self._sharder.reads_own:
            return rows_of(batch)
        return min(size, samples - position * size)
