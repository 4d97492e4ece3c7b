"""A verified checkpoint: its trees, with meta tensors that stand for the stored ones."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.checkpoint.format.manifest import (
    STATE,
    Manifest,
    OpenFolder,
    process_file,
    tensor_file,
)
from paceline.checkpoint.format.regions import CHUNK_BYTES, Region, cut, overlaps, tiles
from paceline.checkpoint.format.tensor_files import read_into, read_starts
from paceline.checkpoint.format.tensors import is_raw
from paceline.checkpoint.format.values import Decoder, dtype_named
from paceline.group import PerProcess
from paceline.tensors.sharded import Index, Shard
from paceline.urls import Location


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor on the disk, in chunks, each in the file of the process that wrote it."""

    key: str
    dtype: torch.dtype
    shape: Index
    regions: list[Region]
    writers: list[int]


class _Read(NamedTuple):
    """Whole rows of a chunk, of which `target` takes the part `wanted`."""

    writer: int
    start: int
    shape: Index
    dtype: torch.dtype
    wanted: tuple[slice, ...]
    target: Tensor


class Reader:
    """Reads for process `rank` of `size`, whatever their number was at the save."""

    def __init__(
        self, folder: OpenFolder, manifest: Manifest, rank: int = 0, size: int = 1
    ) -> None:
        self.folder = folder.path
        self.close = folder.close
        self._pinned = folder
        self._manifest = manifest
        self._rank, self._size = rank, size
        self._files: dict[str, _File] = {}
        self._starts: dict[int, dict[str, int]] = {}
        self._placeholders: dict[int, tuple[Tensor, StoredTensor]] = {}
        self._rows, self._block = _Scratch(), _Scratch()

    @property
    def names(self) -> list[str]:
        return list(self._file(STATE).document["state"])

    def tree(self, name: str) -> Any:
        file = self._file(STATE)
        return file.decode(file.document["state"][name])

    def notes(self, kind: str) -> dict[str, Any]:
        """By an object's name: its "frozen" weights that are left out, or its "adapters"."""
        return dict(self._file(STATE).document.get(kind, {}))

    def random_state(self) -> Any:
        file = self._file(process_file(self._rank % self._manifest.processes))
        return file.decode(file.document["random"])

    def stored(self, placeholder: object) -> StoredTensor | None:
        """What a meta tensor from `tree` stands for."""
        return self._placeholders.get(id(placeholder), (None, None))[1]

    def read(self, stored: StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.fill(stored, [Shard((0,) * tensor.ndim, tensor)] if tensor.numel() else [])
        return tensor

    def blocks(self, stored: StoredTensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """The tensor's elements in row-major order, a block at a time, all in one memory."""
        for region in cut(Region((0,) * len(stored.shape), stored.shape), dtype.itemsize):
            block = self._block.tensor(region.sizes, dtype)
            self.fill(stored, [Shard(region.offsets, block)])
            yield block

    def fill(self, stored: StoredTensor, shards: Sequence[Shard]) -> None:
        """Copy into parts of a tensor, reading only the stored rows that they need."""
        self.fill_all([(stored, shards)])

    def fill_all(self, fills: Iterable[tuple[StoredTensor, Sequence[Shard]]]) -> None:
        """In the files' own order, so that neighbours are fetched together."""
        reads = [read for stored, shards in fills for read in self._reads(stored, shards)]
        reads.sort(key=lambda read: (read.writer, read.start))
        self._pinned.expect(
            (tensor_file(read.writer), read.start, math.prod(read.shape) * read.dtype.itemsize)
            for read in reads
        )
        for writer, start, shape, dtype, wanted, target in reads:
            if is_raw(target) and (target.shape, target.dtype) == (shape, dtype):
                self._read_into(target, writer, start)
            else:
                rows = self._rows.tensor(shape, dtype)
                self._read_into(rows, writer, start)
                target.copy_(rows[wanted])

    def _reads(self, stored: StoredTensor, shards: Sequence[Shard]) -> Iterator[_Read]:
        wanted = [Region(offsets, tuple(part.shape)) for offsets, part in shards]
        for overlap in overlaps(stored.regions, wanted):
            chunk, writer = stored.regions[overlap.stored], stored.writers[overlap.stored]
            if writer not in self._starts:
                with self._pinned.reading(tensor_file(writer)) as file:
                    self._starts[writer] = read_starts(file)
            start = self._starts[writer][f"{stored.key}{chunk}"]
            target = shards[overlap.wanted].tensor[overlap.in_wanted.slices()]
            shape = (*overlap.in_stored.sizes[:1], *chunk.sizes[1:])
            if shape:
                row_bytes = chunk.numel // chunk.sizes[0] * stored.dtype.itemsize
                start += overlap.in_stored.offsets[0] * row_bytes
            # The rows begin where the overlap does; the other dimensions, at the chunk's edge.
            origin = (*overlap.in_stored.offsets[:1], *(0 for _ in shape[1:]))
            yield _Read(
                writer, start, shape, stored.dtype, overlap.in_stored.slices(origin), target
            )

    def _read_into(self, tensor: Tensor, writer: int, start: int) -> None:
        with self._pinned.reading(tensor_file(writer)) as file:
            read_into(tensor, file, start)

    def _placeholder(self, stored: StoredTensor) -> Tensor:
        meta = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        self._placeholders[id(meta)] = meta, stored
        return meta

    def _per_process(self, number: int) -> PerProcess:
        files = [self._file(process_file(rank)) for rank in range(self._manifest.processes)]
        saved = tuple(file.decode(file.document["values"][number]) for file in files)
        value = saved[self._rank] if self._rank < len(saved) else None
        return PerProcess(value, saved, saved[self._rank :: self._size])

    def _file(self, name: str) -> "_File":
        if name not in self._files:
            with self._pinned.reading(name) as file:
                document = json.loads(file.read(self._manifest.files[name].size))
            self._files[name] = _File(self, document, self.folder / name, self._manifest.processes)
        return self._files[name]


class _File(Decoder):
    """A JSON file: trees, and the table of the tensors that they name."""

    def __init__(self, reader: Reader, document: Any, path: Location, processes: int) -> None:
        self.document = document
        self._reader = reader
        self._path = path
        self._ranks = range(processes)
        self._placeholders: dict[str, Tensor] = {}

    def tensor(self, key: str) -> Tensor:
        if key not in self._placeholders:
            self._placeholders[key] = self._reader._placeholder(self._stored(key))
        return self._placeholders[key]

    def contents(self, key: str) -> Tensor:
        return self._reader.read(self._stored(key))

    def per_process(self, number: int) -> PerProcess:
        return self._reader._per_process(number)

    def _stored(self, key: str) -> StoredTensor:
        entry = self.document["tensors"][key]
        shape, writers = tuple(entry["shape"]), [writer for writer, _, _ in entry["chunks"]]
        regions = [Region(tuple(offsets), tuple(sizes)) for _, offsets, sizes in entry["chunks"]]
        if not tiles(regions, shape) or not all(writer in self._ranks for writer in writers):
            raise ValueError(f"{self._path} does not say where all of {key} is.")
        return StoredTensor(key, dtype_named(entry["dtype"]), shape, regions, writers)


class _Scratch:
    """Reused, since the allocator holds on to many times what short-lived blocks need."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def tensor(self, shape: Index, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._memory) < size:
            self._memory = torch.empty(max(size, CHUNK_BYTES), dtype=torch.uint8, device="cpu")
        return self._memory[:size].view(dtype).view(shape)
