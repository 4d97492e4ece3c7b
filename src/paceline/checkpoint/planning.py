"""Who writes what. A part that several processes hold goes to the one with the least to write."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from paceline.checkpoint.format.regions import Region, cut, tiles
from paceline.checkpoint.format.values import dtype_name
from paceline.tensors.sharded import Index, ShardedValue

# Smaller plain tensors come from the main process, as the values beside them do.
_WORTH_BALANCING_BYTES = 64 * 2**10


class Outline(NamedTuple):
    dtype: torch.dtype
    shape: Index
    held: tuple[Region, ...] | None  # None for a plain tensor, which every process has whole.


@dataclass(frozen=True)
class Chunk:
    key: str
    region: Region
    shard: int  # Which of the writer's shards it lies in.

    @cached_property
    def name(self) -> str:
        return f"{self.key}{self.region}"


def outline_of(value: ShardedValue, *, sharded: bool) -> Outline:
    held = (Region(offsets, tuple(part.shape)) for offsets, part in value.shards)
    return Outline(value.dtype, tuple(value.shape), tuple(held) if sharded else None)


def holdings(outlines: Mapping[str, Outline]) -> list[tuple[Region, ...]]:
    """What the other processes cannot know: this one's shards of each sharded tensor."""
    return [outline.held for outline in outlines.values() if outline.held is not None]


@dataclass(frozen=True)
class SavePlan:
    """Good for as long as every process's outlines stay the same."""

    outlines: Mapping[str, Outline]
    mine: list[Chunk]
    table: dict[str, Any]  # As state.json has it; only on the main process.

    @classmethod
    def for_one(cls, outlines: Mapping[str, Outline], rank: int) -> "SavePlan":
        chunks = [chunk for key, one in outlines.items() for chunk in _whole(key, one)]
        return cls(outlines, chunks, _table(outlines, [(rank, chunk) for chunk in chunks]))

    @classmethod
    def for_all(
        cls,
        outlines: Mapping[str, Outline],
        held: Sequence[list[tuple[Region, ...]]],
        rank: int,
        files: Sequence[int] | None = None,
    ) -> "SavePlan":
        """Every process comes to the same division, from all processes' `holdings`.

        `files` are the numbers of the writers' files, where those are not their ranks.
        """
        loads = [0] * len(held)
        given: list[tuple[int, Chunk]] = []

        def give(writer: int, chunk: Chunk) -> None:
            loads[writer] += chunk.region.numel * outlines[chunk.key].dtype.itemsize
            given.append((writer, chunk))

        sharded = [key for key, outline in outlines.items() if outline.held is not None]
        for key, by_rank in zip(sharded, zip(*held, strict=True), strict=True):
            for shard, holders in _holders(key, outlines[key], by_rank).items():
                for region in cut(shard, outlines[key].dtype.itemsize):
                    writer = min(holders, key=loads.__getitem__)
                    give(writer, Chunk(key, region, holders[writer]))

        balanced = []
        for key, outline in outlines.items():
            for chunk in _whole(key, outline) if outline.held is None else ():
                if math.prod(outline.shape) * outline.dtype.itemsize < _WORTH_BALANCING_BYTES:
                    give(0, chunk)
                else:
                    balanced.append((chunk.region.numel * outline.dtype.itemsize, chunk))
        lightest = sorted((load, writer) for writer, load in enumerate(loads))
        for size, chunk in sorted(balanced, key=lambda item: -item[0]):
            load, writer = lightest[0]
            heapq.heapreplace(lightest, (load + size, writer))
            give(writer, chunk)

        mine = [chunk for writer, chunk in given if writer == rank]
        if files is not None:
            given = [(files[writer], chunk) for writer, chunk in given]
        return cls(outlines, mine, _table(outlines, given) if rank == 0 else {})


def _whole(key: str, outline: Outline) -> list[Chunk]:
    whole = Region((0,) * len(outline.shape), outline.shape)
    return [Chunk(key, region, 0) for region in cut(whole, outline.dtype.itemsize)]


def _holders(
    key: str, outline: Outline, by_rank: Sequence[tuple[Region, ...]]
) -> dict[Region, dict[int, int]]:
    """For each shard, the ranks that hold it, and which of their shards it is."""
    holders: dict[Region, dict[int, int]] = defaultdict(dict)
    for rank, shards in enumerate(by_rank):
        for number, shard in enumerate(shards):
            holders[shard][rank] = number
    if not tiles(list(holders), outline.shape):
        shown = ", ".join(map(str, list(holders)[:8])) or "nothing"
        raise ValueError(
            f"{key} has shape {outline.shape}, but the group's processes hold {shown} of it, which "
            "leaves gaps or overlaps. Give Checkpoints the whole group over which it is sharded."
        )
    return holders


def _table(outlines: Mapping[str, Outline], given: list[tuple[int, Chunk]]) -> dict[str, Any]:
    table: dict[str, Any] = {
        key: {"dtype": dtype_name(outline.dtype), "shape": outline.shape, "chunks": []}
        for key, outline in outlines.items()
    }
    for writer, chunk in given:
        table[chunk.key]["chunks"].append([writer, *chunk.region])
    return table
