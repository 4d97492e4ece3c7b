"""Markers for state that differs between ranks: shards of one tensor, or each rank's own value."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from paceline._torch import tensors

Index = tuple[int, ...]


class Shard(NamedTuple):
    """`tensor` is the part of a larger one that begins at `offsets`."""

    offsets: Index
    tensor: Tensor


class ShardedValue:
    """Stands in a `state_dict()` for a tensor of `shape`, of which this process holds `shards`.

    Every process has one under the same key, with no shards where it holds nothing. Together the
    shards cover the tensor; any two are either the same shard or do not overlap. They are views of
    live memory, which a checkpoint reads and fills in place, however it was divided when saved.
    For tied weights, put one `ShardedValue` object under both keys.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        shards: Sequence[tuple[Sequence[int], Tensor]] = (),
    ) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.shards = tuple(Shard(tuple(at), part.detach()) for at, part in shards if part.numel())
        for offsets, part in self.shards:
            inside = len(offsets) == part.ndim == len(shape) and all(
                0 <= start <= whole - size
                for start, size, whole in zip(offsets, part.shape, shape, strict=True)
            )
            if not inside or part.dtype != dtype:
                raise ValueError(
                    f"A {part.dtype} shard of shape {tuple(part.shape)} at {offsets} is not a part "
                    f"of a {dtype} tensor of shape {tuple(shape)}."
                )

    @classmethod
    def flat(cls, shape: Sequence[int], start: int, local: Tensor) -> "ShardedValue":
        """Where `local` is `whole.flatten()[start : start + len(local)]`. It may be empty."""
        if local.ndim != 1 or (len(local) and not 0 <= start <= math.prod(shape) - len(local)):
            raise ValueError(
                f"A tensor of shape {tuple(local.shape)} from element {start} on is not a flat "
                f"range of one of shape {tuple(shape)}."
            )
        spans = list(_flat_spans(tuple(shape), start, start + len(local)))
        parts = local.detach().split([math.prod(sizes) for _, sizes in spans]) if spans else ()
        shards = [(at, part.view(sizes)) for (at, sizes), part in zip(spans, parts, strict=True)]
        return cls(shape, local.dtype, shards)

    @classmethod
    def of(cls, tensor: "Tensor | ShardedValue") -> "ShardedValue":
        """What this process holds of a DTensor, or the whole of a plain tensor."""
        if isinstance(tensor, ShardedValue):
            return tensor
        sharded = cls(tensor.shape, tensor.dtype)  # These shards need no checking.
        if is_dtensor(tensor):
            sharded.shards = tuple(_local_shards(tensor))
        elif tensor.numel():
            sharded.shards = (Shard((0,) * tensor.ndim, tensor.detach()),)
        return sharded

    def __repr__(self) -> str:
        held = [(offsets, tuple(part.shape)) for offsets, part in self.shards]
        return f"ShardedValue({tuple(self.shape)}, {self.dtype}, {held})"


def is_dtensor(value: object) -> TypeGuard[Tensor]:
    # By its attribute, since importing DTensor takes a second.
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_split(tensor: Any) -> bool:
    """Whether the ranks of a grid's tensor axis hold different parts of it."""
    names = (tensor.device_mesh.mesh_dim_names or ()) if is_dtensor(tensor) else ()  # type: ignore[attr-defined]
    return "tensor" in names and not tensor.placements[names.index("tensor")].is_replicate()


def count_parts(tensor: Any) -> int:
    """How many different parts of it the ranks hold."""
    if not hasattr(tensor, "placements"):
        return 1
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in axes if not placement.is_replicate())


def is_expert(tensor: Any) -> bool:
    """Whether the ranks of a grid's expert axis hold different parts of it."""
    return is_dtensor(tensor) and "expert" in (tensor.device_mesh.mesh_dim_names or ())  # type: ignore[attr-defined]


def plain_if_replicated(tensor: Any) -> Any:
    """Such as the norm of a sharded weight, which is a DTensor that every rank has whole."""
    is_whole = is_dtensor(tensor) and all(one.is_replicate() for one in tensor.placements)  # type: ignore[attr-defined]
    return tensors.local(tensor.clone()) if is_whole else tensor


def _flat_spans(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """A flat range as (offsets, sizes): the end of one row, whole rows, the start of another."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for offsets, sizes in _flat_spans(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start += end - within


def _local_shards(tensor: Any) -> list[Shard]:
    mesh, local = tensor.device_mesh, tensors.local(tensor).detach()
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            f"A DTensor placed as {tensor.placements} has yet to be summed. Redistribute it first."
        )
    coordinate = mesh.get_coordinate()
    if coordinate is None or not local.numel():
        return []
    splits = tuple(
        (placement.dim % tensor.ndim, int(getattr(placement, "split_factor", 1)), count, place)
        for placement, count, place in zip(tensor.placements, mesh.shape, coordinate, strict=True)
        if not placement.is_replicate()
    )
    runs = _runs(tuple(tensor.shape), splits)
    expected = tuple(sum(size for _, _, size in along) for along in runs)
    if expected != local.shape:
        raise ValueError(
            f"A DTensor of shape {tuple(tensor.shape)} placed as {tensor.placements} should hold "
            f"{expected} on this process, but holds {tuple(local.shape)}."
        )
    if all(len(along) == 1 for along in runs):
        return [Shard(tuple(along[0][0] for along in runs), local)]
    return [
        Shard(
            tuple(start for start, _, _ in corner),
            local[tuple(slice(here, here + size) for _, here, size in corner)],
        )
        for corner in itertools.product(*runs)
    ]


@functools.lru_cache(maxsize=4096)
def _runs(shape: Index, splits: tuple[Index, ...]) -> list[list[Index]]:
    """By dimension, each run of adjacent indices held here: (start, local start, length).

    torch reports only a shard's first offset, and a strided shard may have several runs.
    """
    runs: list[list[Index]] = [[(0, 0, size)] for size in shape]
    for dim in {split[0] for split in splits}:
        held = torch.arange(shape[dim], device="cpu")
        for _, strides, count, place in (split for split in splits if split[0] == dim):
            shares = [stride.chunk(count)[place : place + 1] for stride in held.chunk(strides)]
            held = torch.cat([held[:0], *itertools.chain(*shares)])
        edges = [0, *((held.diff() != 1).nonzero().flatten() + 1).tolist(), len(held)]
        runs[dim] = [(int(held[a]), a, b - a) for a, b in itertools.pairwise(edges) if b > a]
    return runs


@dataclass(frozen=True)
class PerProcess:
    """Wraps the part of a `state_dict()` that each process has for itself.

    A checkpoint stores every process's `value`. Loading hands back all of them as `saved`, by the
    rank that saved them, since the number of processes may have changed. `value` is then this
    rank's, or None where there was no such rank, and `share` is `saved[rank::size]`.

    `alike=True` says that the value changes on all processes in the same steps, as a generator's
    state does. A save on failure can then tell what a lost process had from what the others have.
    """

    value: Any
    saved: tuple[Any, ...] | None = None
    share: tuple[Any, ...] | None = None
    alike: bool = field(default=False, kw_only=True, compare=False, repr=False)


def inherited(loaded: PerProcess) -> tuple[Any, ...]:
    """The saved values that this process takes over. Each goes to exactly one process."""
    return (loaded.value,) if loaded.share is None else loaded.share


def parts_of(target: Tensor | ShardedValue) -> Iterator[tuple[Tensor, tuple[slice, ...]]]:
    """What this process holds of `target`, each part with its place in the whole."""
    for offsets, part in ShardedValue.of(target).shards:
        sizes = zip(offsets, part.shape, strict=True)
        yield part, tuple(slice(start, start + size) for start, size in sizes)


@torch.no_grad()
def fill(target: Tensor | ShardedValue, whole: Tensor) -> None:
    """Copy in this process's parts. It touches no others, so a mapped file reads only those."""
    for part, place in parts_of(target):
        part.copy_(whole[place])


def call_on_whole(hook: Callable[[Tensor], Any], placements: Any, gradient: Any) -> Any:
    """A script's gradient hook, for a parameter that may be a DTensor with these `placements`."""
    if not is_dtensor(gradient):
        return hook(gradient)
    placed = gradient.redistribute(placements=placements)  # type: ignore[attr-defined]
    if (returned := hook(placed.full_tensor())) is None:
        return None
    fill(changed := torch.empty_like(placed), returned)
    return changed
