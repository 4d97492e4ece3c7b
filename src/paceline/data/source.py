"""What every kind of loader is reduced to: a source of epochs, read through a cursor."""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from paceline.tensors.rng import Generators, derive_seed

Reading = Literal["all", "main", "own"]


@dataclass(frozen=True)
class Epoch:
    """One pass over a loader, and the randomness that belongs to it."""

    seed: int
    number: int | None  # None leaves the loader's own epoch alone.
    owner: int | None = None  # The rank, where each process reads batches of its own.

    @property
    def order_seed(self) -> int:
        return derive_seed(self.seed, self.number or 0, "order")

    def batch_seed(self, batch: int) -> int:
        return derive_seed(self.seed, self.number or 0, self.owner, batch)


@dataclass(frozen=True)
class Place:
    """How far a source has been read within an epoch."""

    taken: int = 0
    state: Any = None  # The loader's own `state_dict()`,
    state_at: int = 0  # as it was after this many batches.
    ended: bool = False
    order: int | None = None  # The cursor's, to tell whether a resumed epoch is the same one.
    first_state: Any = None  # The loader's own, as the epoch began.
    coming: int | None = None  # The next batch's fingerprint, which only a save computes,
    ahead: tuple[Any, ...] = field(default=(), compare=False)  # from that batch.
    shards: "dict[int, Place] | None" = None  # Of a `Shards`: this rank's, by their index.


@dataclass(slots=True)
class GlobalBatch:
    """The consecutive batches of one step, counted over all ranks. Each is a microbatch."""

    batches: list[Any]  # This process's.
    counts: list[int]  # How many each process has.
    last: bool = False
    place: Place = field(default_factory=Place)  # Just after it.
    turn: int = 0  # The shard, or the rank that reads its own, which is first in the next one.


class Cursor(ABC):
    taken: int
    order: int | None  # A fingerprint of the epoch's start, once that has been read.
    shuffle: object = None  # Equal where the seed has put two datasets in one order.
    strays = False  # Whether a stream's own state has resumed it with other batches.

    @abstractmethod
    def available(self, most: int) -> int:
        """How many more batches there are, looking no further than `most`."""

    @abstractmethod
    def take(self) -> Any:
        """The next batch, once `available` has shown one; None for one that is not wanted."""

    def skip_to(self, number: int) -> bool:
        """Whether the epoch reaches that far."""
        while self.taken < number and self.available(1):
            self.take()
        return self.taken == number

    def remember(self) -> None:  # noqa: B027 (most cursors have nothing to remember)
        """Call before looking past the end of a step, so that `place` can still point there."""

    def place(self) -> Place:
        return Place(self.taken, order=self.order)

    @abstractmethod
    def close(self) -> None: ...


class Source(ABC):
    batches: int | None = None  # In an epoch, where the loader can tell.
    samples: int | None = None
    batch_size: int | None = None
    seeks = False  # Whether opening an epoch again, at any place, is cheap and gives the same.
    remembers = False  # Whether an epoch may depend on those before it, in a way that can resume.

    @abstractmethod
    def open(self, epoch: Epoch, start: Place, wanted: Iterator[bool]) -> Cursor:
        """`wanted` says whether this process needs each batch from `start` to the run's end."""

    def pass_over(self, epoch: Epoch) -> None:  # noqa: B027 (a stream is too dear to read again)
        """Leave the loader as reading `epoch` would, where later epochs may depend on that."""


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or int(value) < least:
        raise ValueError(f"{name}={value!r}: give a whole number, {least} or more.")
    return operator.index(value)


def is_loader(value: Any) -> bool:
    iterable = isinstance(value, Iterable) or is_numbered(value)
    return iterable and not isinstance(value, Mapping | str | bytes | set)


def is_numbered(loader: Any) -> bool:
    by_number = hasattr(loader, "__getitem__") and hasattr(loader, "__len__")
    return by_number and not hasattr(loader, "__iter__")


def parts_of(loader: Any) -> list[Any]:
    """A loader and the samplers, datasets and pipeline stages in it, each once."""
    found = {id(loader): loader}
    pending = [loader]
    while pending:
        attributes = getattr(pending.pop(), "__dict__", {})
        parts = [attributes.get(name) for name in ("sampler", "batch_sampler", "dataset")]
        for name in ("datasets", "pipeline"):
            if isinstance(attributes.get(name), list):
                parts += attributes[name]
        for part in parts:
            if part is not None and id(part) not in found:
                found[id(part)] = part
                pending.append(part)
    return list(found.values())


def set_epoch(loader: Any, epoch: int | None) -> None:
    if epoch is not None:
        for part in parts_of(loader):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # noqa: BLE001 (libraries say that they have no length by any kind of error)
        return None


class LoaderGenerators:
    """The global generators, and any that a loader or its samplers were given."""

    def __init__(self, loader: Any) -> None:
        self._global = Generators()
        found = (getattr(part, "__dict__", {}).get("generator") for part in parts_of(loader))
        self._own = list(dict.fromkeys(one for one in found if isinstance(one, torch.Generator)))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        states = [generator.get_state() for generator in self._own]
        try:
            with self._global:
                yield
        finally:
            for generator, state in zip(self._own, states, strict=True):
                generator.set_state(state)

    def seed(self, value: int) -> None:
        self._global.seed(value)
        for number, generator in enumerate(self._own):
            generator.manual_seed(derive_seed(value, number))
