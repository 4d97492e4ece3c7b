"""What a script's processes write down as they run. It is plain data, read without torch."""

import contextlib
import pickle
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar


class Summary(NamedTuple):
    """Of a tensor. `sample` is of evenly spaced elements, for where its bits may differ."""

    digest: int
    elements: int
    sample: list[float]


Summaries = dict[str, Summary]


@dataclass(frozen=True)
class Record:
    """`key` tells it from the others of its kind, alike on any number of processes."""

    key: Hashable


@dataclass(frozen=True)
class Building(Record):
    """An Engine, before it is built. `tensor` is the size of its tensor axis."""

    asks_bitwise: bool
    tensor: int


@dataclass(frozen=True)
class Accelerating(Record):
    """An `Accelerator`, whose steps hold that many `batches`. `is_raised`: not the script's own."""

    batches: int
    tensor: int
    is_raised: bool


@dataclass(frozen=True)
class Resumed(Record):
    step: int | None


@dataclass(frozen=True)
class Loader(Record):
    """As it is given to `Steps`. `generators` are the names of those of its own."""

    length: int | None
    generators: list[str]
    line: str


@dataclass(frozen=True)
class Loaded(Record):
    """A step, as `Steps` gave it. `batches` has a digest for each of this rank's positions."""

    loader: int
    step: int
    total: int
    batches: dict[int, int]
    reads_own: bool


@dataclass(frozen=True)
class Call(Record):
    """The start of a `backward`.

    Attributes:
        drew: whether the loop's body has used a global random generator.
        tolerance: how far rounding may take a result, as a share of it. 0 under `bitwise`.
    """

    engine: Hashable
    number: int
    updates: int  # That its engine has made.
    step: int
    line: str
    is_list: bool
    total: int
    batches: dict[int, int]
    drew: bool
    threads: int
    tolerance: float
    weights: Summaries
    buffers: Summaries


@dataclass(frozen=True)
class Collective(Record):
    """One that the script made within the `Call` of this key."""

    name: str
    line: str


@dataclass(frozen=True)
class Forward(Record):
    """A microbatch's call of the loss function.

    Attributes:
        draws: a digest of the global generators afterwards.
        variables: digests of those that the function can reach, beforehand.
        changed: the names of those that it changed.
    """

    call: Hashable
    position: int
    loss: float
    weight: float
    draws: int
    variables: dict[str, int]
    changed: list[str]


@dataclass(frozen=True)
class Reduced(Record):
    """The end of the `Call` of this key."""

    loss: float
    gradients: Summaries
    buffers: Summaries


@dataclass(frozen=True)
class Updated(Record):
    """An `Engine.step`. `gradients` and `settings` are as it found them."""

    engine: Hashable
    number: int
    call: Hashable
    drew: bool
    gradients: Summaries
    settings: dict[str, str]
    norm: float
    weights: Summaries


@dataclass(frozen=True)
class Stopped(Record):
    """The script has made enough updates, and is about to be ended."""


R = TypeVar("R", bound=Record)


class Writer:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / f"{rank}.records"

    def write(self, record: Record) -> None:
        """At once, since the process may be killed."""
        with self._path.open("ab") as file:
            file.write(pickle.dumps(record))


class Trace:
    """The records of one run. Only that run's own processes can have written to `folder`."""

    def __init__(self, folder: Path, processes: int, threads: int) -> None:
        self.processes = processes
        self.threads = threads  # As each process began.
        by_rank = [list(_read(folder / f"{rank}.records")) for rank in range(processes)]
        self._found: dict[tuple[type, Hashable], list[Record]] = {}
        for record in (record for records in by_rank for record in records):
            self._found.setdefault((type(record), record.key), []).append(record)
        # On a grid, the main process may not see every batch's loss, or any.
        losses: dict[Hashable, list[Forward]] = {}
        for first, *_ in self._found.values():
            if isinstance(first, Forward):
                losses.setdefault(first.call, []).append(first)
        self.timeline: list[Record] = []
        for record in (one for one in by_rank[0] if not isinstance(one, Forward)):
            found = losses.get(record.key, []) if isinstance(record, Call) else []
            self.timeline += [record, *sorted(found, key=lambda one: one.position)]

    def find(self, kind: type[R], key: Hashable) -> list[R]:
        """By rank."""
        return self._found.get((kind, key), [])  # type: ignore[return-value]

    def all(self, kind: type[R]) -> list[R]:
        """The main process's, and each batch's `Forward`."""
        return [record for record in self.timeline if isinstance(record, kind)]


def _read(path: Path) -> Iterator[Record]:
    """A process that failed may have written nothing, or half a record."""
    ends = FileNotFoundError, EOFError, pickle.UnpicklingError
    with contextlib.suppress(*ends), path.open("rb") as file:
        while True:
            yield pickle.load(file)
