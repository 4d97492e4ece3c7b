"""Arithmetic on rectangular parts of a tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from paceline.tensors.sharded import Index

CHUNK_BYTES = 16 * 2**20  # The most that is stored, or read, as one block.


class Region(NamedTuple):
    offsets: Index
    sizes: Index

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def slices(self, origin: Index | None = None) -> tuple[slice, ...]:
        """The index that picks it out of a tensor that begins at `origin`."""
        starts = (
            [a - b for a, b in zip(self.offsets, origin, strict=True)] if origin else self.offsets
        )
        return tuple(slice(at, at + size) for at, size in zip(starts, self.sizes, strict=True))

    def __str__(self) -> str:
        return f"[{','.join(f'{span.start}:{span.stop}' for span in self.slices())}]"


class Overlap(NamedTuple):
    stored: int
    in_stored: Region
    wanted: int
    in_wanted: Region


def cut(region: Region, itemsize: int) -> Iterator[Region]:
    """Parts of at most `CHUNK_BYTES`, in row-major order."""
    offsets, sizes = region
    if region.numel * itemsize <= CHUNK_BYTES:
        if region.numel:
            yield region
        return
    dim = next(dim for dim, size in enumerate(sizes) if size > 1)
    rows = max(1, CHUNK_BYTES // (region.numel // sizes[dim] * itemsize))
    for start in range(0, sizes[dim], rows):
        part = Region(
            (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :]),
            (*sizes[:dim], min(rows, sizes[dim] - start), *sizes[dim + 1 :]),
        )
        yield from cut(part, itemsize)


def overlaps(stored: Sequence[Region], wanted: Sequence[Region]) -> list[Overlap]:
    """Where each wanted region meets each stored one, from the corner of either."""
    if len(stored) == 1 and list(stored) == list(wanted):
        whole = Region((0,) * len(stored[0].sizes), stored[0].sizes)
        return [Overlap(0, whole, 0, whole)]
    # Imported late: it takes a second, which a run that only starts afresh need not pay.
    from torch.distributed.checkpoint import metadata, planner_helpers

    chunk: Any = metadata.ChunkStorageMetadata
    described: Any = metadata.TensorStorageMetadata
    found = planner_helpers.create_read_items_for_chunk_list(
        "",
        described(None, None, [chunk(*region) for region in stored]),
        [chunk(*region) for region in wanted],
    )
    stored_at = {region.offsets: number for number, region in enumerate(stored)}
    wanted_at = {region.offsets: number for number, region in enumerate(wanted)}
    return [
        Overlap(
            stored_at[tuple(item.storage_index.offset or ())],
            Region(tuple(item.storage_offsets), tuple(item.lengths)),
            wanted_at[tuple(item.dest_index.offset or ())],
            Region(tuple(item.dest_offsets), tuple(item.lengths)),
        )
        for item in found
    ]


def tiles(regions: Sequence[Region], shape: Index) -> bool:
    """Whether the regions cover a tensor of this shape, each element once."""
    inside = all(
        len(offsets) == len(sizes) == len(shape)
        and all(0 <= at <= n - size < n for at, size, n in zip(offsets, sizes, shape, strict=True))
        for offsets, sizes in regions
    )
    if not inside or sum(region.numel for region in regions) != math.prod(shape):
        return False
    if all(region.sizes[1:] == shape[1:] for region in regions):
        bands = itertools.pairwise(sorted(regions))
        return all(a.offsets[0] + a.sizes[0] == b.offsets[0] for a, b in bands)
    return len(overlaps(regions, regions)) == len(regions)
