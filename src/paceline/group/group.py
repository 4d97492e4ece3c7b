"""`Group`: some ranks and their collective calls. `Grid`: a job's ranks laid out on axes."""

import contextlib
import functools
import itertools
import random
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
import torch
import torch.distributed as dist

from paceline.group import reduction
from paceline.group.communicator import Communicator
from paceline.group.packing import NOTHING, pack, unpack
from paceline.group.subgroups import along, mesh_of
from paceline.tensors.rng import checked_seed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
Sliceable = TypeVar("Sliceable", bound=Sequence[Any] | torch.Tensor | np.ndarray[Any, Any])

_NO_ITEM = object()
_ALONE: Any = None  # For a `Grid` that is built by hand.


class Group:
    """Processes that work together. `paceline.init()` returns the group of them all.

    Every member makes the same calls in the same order; where they do not, all raise
    `OutOfStepError`. The attributes and `split` never communicate.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def local_rank(self) -> int:
        """This process's number among all of the job's on its machine."""
        return self._comm.context.local_rank

    @property
    def device(self) -> torch.device:
        return self._comm.device

    @property
    def is_main(self) -> bool:
        return self._comm.rank == 0

    @property
    def launched(self) -> bool:
        """Whether a launcher started this job, even with one process."""
        return self._comm.context.launched

    @property
    def node(self) -> "Group":
        """The members on this process's machine."""
        return group_of(self._comm.node)

    @property
    def alone(self) -> "Group":
        """This process by itself."""
        return group_of(self._comm.alone)

    @property
    def process_group(self) -> dist.ProcessGroup:
        """torch's own group of these processes. Under a plain `python`, first use starts it."""
        return self._comm.process_group

    def barrier(self) -> None:
        """Return once every member has called it. It does not wait for work queued on a GPU."""
        self._comm.barrier("barrier")

    def broadcast(self, value: T) -> T:
        """The main process's `value`, on every member."""
        received: T = self._comm.broadcast("broadcast", value)
        return received

    def reduce(self, value: T, op: Literal["sum", "mean", "min", "max"] = "sum") -> T:
        """Combine every member's number, tensor or array into a new one, without a gradient."""
        combined: T = reduction.reduce(self._comm, value, op)
        return combined

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """The main process runs the block, and then the others do, say to share a download."""
        if not self.is_main:
            self._comm.barrier("main_first")
        yield
        if self.is_main:
            self._comm.barrier("main_first")

    @overload
    def split(self, items: Sliceable) -> Sliceable: ...  # type: ignore[overload-overlap]
    @overload
    def split(self, items: Iterable[T]) -> list[T]: ...
    def split(self, items: Any) -> Any:
        """This process's share, `items[rank::size]`. `gather` puts the shares back together."""
        if isinstance(items, Mapping | str | bytes | set | frozenset):
            raise TypeError(
                f"split takes an ordered sequence of items, not a {type(items).__name__}. "
                "Pass a list, in the same order on every process."
            )
        if isinstance(items, list | tuple | range | torch.Tensor | np.ndarray):
            return items[self.rank :: self.size]
        if hasattr(items, "__getitem__") and hasattr(items, "__len__"):
            by_position = getattr(items, "iloc", items)
            return [by_position[index] for index in range(self.rank, len(items), self.size)]
        return list(itertools.islice(items, self.rank, None, self.size))

    def gather(self, items: Iterable[T], to: Literal["all", "main"] = "all") -> list[T]:
        """Every member's items in one list, interleaved by rank: the inverse of `split`.

        Members may bring any number of items, of any kind. `gather([x])` is a list by rank.
        Tensors arrive on the CPU. With `to="main"`, the others receive nothing, and get `[]`.
        """
        if not isinstance(to, str) or to not in ("all", "main"):
            raise ValueError(f"to={to!r}: use 'all' or 'main'.")
        single = isinstance(items, torch.Tensor | np.ndarray | Mapping | str | bytes)
        if single or not isinstance(items, Iterable):
            raise TypeError(
                f"gather takes an iterable of items, not a bare {type(items).__name__}. "
                "For one value from each process, write gather([value])."
            )
        packed = pack(items, for_gather=True)
        if to == "all":
            shares = self._comm.exchange("gather", packed)
        else:
            parts = [packed, *[NOTHING] * (self.size - 1)]
            shares = self._comm.all_to_all("gather(to='main')", parts)
        turns = itertools.zip_longest(*map(unpack, shares), fillvalue=_NO_ITEM)
        gathered: list[Any] = [item for turn in turns for item in turn if item is not _NO_ITEM]
        return gathered

    def grid(
        self, *, tensor: int = 1, context: int = 1, pipeline: int = 1, expert: int = 1
    ) -> "Grid":
        """Lay the processes out so that several run one model together.

        Args:
            tensor: how many split each layer.
            context: how many split each sequence.
            pipeline: how many hold a stage each.
            expert: how many of the data axis, which has the rest, split each mixture's experts.
        """
        sizes = {"tensor": tensor, "context": context, "pipeline": pipeline, "expert": expert}
        given = [
            f"{name}={size!r}" for name, size in sizes.items() if name == "tensor" or size != 1
        ]
        comm, left = self._comm, self.size
        comm.barrier(f"grid({', '.join(given)})")
        for name, size in sizes.items():
            fitting = [one for one in range(1, left + 1) if left % one == 0]
            if isinstance(size, bool) or not isinstance(size, int) or size not in fitting:
                rest = "" if left == self.size else " left by the other axes"
                raise ValueError(
                    f"{name}={size!r}: it must divide the number of processes{rest}, which is "
                    f"{left}. Use one of {fitting}, or start another number of processes."
                )
            left //= size
        # Neighbours share a machine, so the axes that talk the most come last.
        shape = pipeline, left, expert, context, tensor
        return Grid(
            world=self,
            data=group_of(along(comm, shape, 1, 2)),
            tensor=group_of(along(comm, shape, 4)),
            context=group_of(along(comm, shape, 3)),
            pipeline=group_of(along(comm, shape, 0)),
            expert=group_of(along(comm, shape, 2)),
        )

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A Group cannot be pickled. Keep its rank and size instead.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Grid:
    """What `world.grid` returns. Give it to `Engine` in place of the world.

    Attributes:
        world: all of its processes. Checkpoints and trackers take this.
        data: this process and those that hold the same part of the model, but get other batches.
            Shard batches, gather and compute metrics over this.
        tensor: this process and those that get the same batches, and split each layer with it.
        context: this process and those that get the same batches, and split each sequence.
        pipeline: this process and those that get the same batches, and hold the other stages.
        expert: this process and those of the data axis that hold the other experts.
    """

    world: Group
    data: Group
    tensor: Group
    context: Group = _ALONE
    pipeline: Group = _ALONE
    expert: Group = _ALONE

    def __post_init__(self) -> None:
        for name in ("context", "pipeline", "expert"):
            if getattr(self, name) is _ALONE:
                object.__setattr__(self, name, self.world.alone)

    @functools.cached_property
    def mesh(self) -> "DeviceMesh":
        """torch's view of it, with "data", "tensor", and any "pipeline" and "context" dimension."""
        axes = self._axes("pipeline", "data", "context", "tensor")
        return mesh_of(**{name: comm_of(group) for name, group in axes.items()})

    def _axes(self, *names: str) -> dict[str, Group]:
        groups = {name: getattr(self, name) for name in names}
        return {
            n: group for n, group in groups.items() if group.size > 1 or n in ("data", "tensor")
        }

    def __repr__(self) -> str:
        axes = self._axes("data", "tensor", "context", "pipeline", "expert")
        return f"Grid({', '.join(f'{name}={group.size}' for name, group in axes.items())})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grid":
        return self


def group_of(comm: Communicator) -> Group:
    """Asking twice gives the same object."""
    return comm.context.attachment(dict[Communicator, Group]).setdefault(comm, Group(comm))


def comm_of(group: Group) -> Communicator:
    """For Paceline's other parts: what lies under a group."""
    if isinstance(getattr(group, "data", None), Group):
        raise TypeError(
            "The first argument must be a Group; only Engine takes a Grid. Pass grid.data to "
            "Steps, gather or metrics, and grid.world to save or to log."
        )
    if not isinstance(group, Group):
        raise TypeError(
            f"The first argument must be a Group, not a {type(group).__name__}. "
            "Pass what paceline.init() returned."
        )
    return group._comm


def seed(world: Group, value: int | None = None) -> int:
    """Seed Python, NumPy and torch alike on every process, and return the seed.

    Every process calls it. The main process's `value` counts; it is drawn where that is None.
    """
    chosen = secrets.randbits(32) if value is None else checked_seed(value)
    agreed: int = comm_of(world).broadcast("seed", chosen)
    random.seed(agreed)
    np.random.seed(agreed if agreed < 2**32 else divmod(agreed, 2**32))
    torch.manual_seed(agreed)
    return agreed
