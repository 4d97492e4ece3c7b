"""What torch saved: a folder of torch.distributed.checkpoint's, or files of `torch.save`'s.

Either becomes a tree in which each tensor is a `Chunked`, and is read only when it is needed.
No code from a file runs. torch's own reader unpickles `.metadata` without any limit.
"""

import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.format.manifest import Manifest
from paceline.checkpoint.format.reader import Reader, StoredTensor
from paceline.checkpoint.format.regions import Region, overlaps, tiles
from paceline.checkpoint.format.tensors import identity
from paceline.checkpoint.format.uploaded import UploadedFolder
from paceline.checkpoint.format.values import is_named_tuple
from paceline.checkpoint.storage.pinning import PinnedFolder
from paceline.tensors.nested import refill
from paceline.tensors.rng import global_rng_state
from paceline.tensors.sharded import Shard, ShardedValue
from paceline.urls import Location, Url, read_span, size_of

METADATA = ".metadata"


@dataclass(frozen=True, eq=False)
class Chunked(StoredTensor):
    """`chunk(n)` gives the contents of `regions[n]`."""

    chunk: Callable[[int], Tensor]

    def fill(self, shards: Sequence[Shard]) -> None:
        wanted = [Region(offsets, tuple(part.shape)) for offsets, part in shards]
        for overlap in overlaps(self.regions, wanted):
            source = self.chunk(overlap.stored)[overlap.in_stored.slices()]
            shards[overlap.wanted].tensor[overlap.in_wanted.slices()].copy_(source)


class TorchReader(Reader):
    """Offers such trees, by name, to whatever reads Paceline's own checkpoints."""

    def __init__(self, path: Location, trees: Mapping[str, Any]) -> None:
        at = path if path.is_dir() else path.parent
        folder = UploadedFolder(at) if isinstance(at, Url) else PinnedFolder(at)
        super().__init__(folder, Manifest(0, 1, {}))
        self.folder = path
        self._trees = trees
        self._metas: dict[Chunked, Tensor] = {}

    @property
    def names(self) -> list[str]:
        return list(self._trees)

    def tree(self, name: str) -> Any:
        return _map(self._meta, Chunked, [self._trees[name]])

    def notes(self, kind: str) -> dict[str, Any]:
        return {}

    def random_state(self) -> Any:
        """The files hold none, so the generators stay as they are."""
        return global_rng_state(torch.device("cpu"))

    def fill_all(self, fills: Iterable[tuple[StoredTensor, Sequence[Shard]]]) -> None:
        for stored, shards in fills:
            assert isinstance(stored, Chunked)
            stored.fill(shards)

    def _meta(self, place: str, stored: Sequence[Chunked]) -> Tensor:
        if stored[0] not in self._metas:
            self._metas[stored[0]] = self._placeholder(stored[0])
        return self._metas[stored[0]]


def is_torch_folder(path: Location) -> bool:
    return (path / METADATA).is_file()


def read_folder(folder: Location) -> dict[str, Any]:
    """The state dict that torch.distributed.checkpoint saved. Raises ValueError or OSError."""
    with io.BytesIO((folder / METADATA).read_bytes()) as file:
        try:
            return _Folder(folder, _MetadataUnpickler(file).load()).tree()
        except _MALFORMED as error:
            raise ValueError(
                f"{folder / METADATA} is damaged, or is not torch.distributed.checkpoint's: {error}"
            ) from error


def named_trees(state: dict[str, Any]) -> dict[str, Any]:
    """Its dicts by their keys. Weights may also lie at the top, and are then called "model"."""
    trees = {key: item for key, item in state.items() if isinstance(item, dict)}
    if weights := {key: item for key, item in state.items() if isinstance(item, Chunked)}:
        trees.setdefault("model", weights)
    return trees


def join_states(states: Sequence[Any], origin: Path) -> Any:
    """One tree from what `torch.load` gave for each rank's file, or for the only one.

    Their DTensors are joined. Everything else is the first one's.
    """
    seen: dict[Hashable, Chunked] = {}

    def joined(place: str, tensors: Sequence[Tensor]) -> Chunked:
        shards = (shard for one in reversed(tensors) for shard in ShardedValue.of(one).shards)
        parts = {Region(offsets, tuple(part.shape)): part for offsets, part in shards}
        first = tensors[0]
        if not tiles(list(parts), tuple(first.shape)):
            raise ValueError(
                f"{origin} holds only a part of {place}, which was sharded when it was saved. The "
                "other processes' shards are missing."
            )
        read = list(parts.values()).__getitem__
        found = Chunked(place, first.dtype, tuple(first.shape), list(parts), [], read)
        # Not single numbers: FSDP gives all of a unit's parameters one `step`, and each must count.
        return seen.setdefault(identity(first), found) if first.ndim and first.numel() else found

    return _map(joined, Tensor, states)


def _map(
    change: Callable[[str, Sequence[Any]], Any], kind: type, trees: Sequence[Any], place: str = ""
) -> Any:
    """The first tree, with each value of this kind made from all the trees' values there."""
    first = trees[0]

    def below(key: Any) -> Any:
        return _map(change, kind, [tree[key] for tree in trees], f"{place}[{key!r}]")

    if isinstance(first, kind):
        return change(place, trees)
    if isinstance(first, dict):
        return refill(first, {key: below(key) for key in first})
    if type(first) in (list, tuple) or is_named_tuple(first):
        return getattr(first, "_make", type(first))([below(index) for index in range(len(first))])
    return first


_MALFORMED = (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError)
_RECORDS = {
    "torch.distributed.checkpoint.metadata": """
        Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata
        ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING
    """,
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed._shard.sharded_tensor.metadata": "TensorProperties MEM_FORMAT_ENCODING",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
}


class _Record:
    """Stands for each of those, and only keeps its fields: nothing of torch's is even called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, "").split():
            return type(name, (_Record,), {})  # A new class, since a pickle can set its attributes.
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code.")


class _Folder:
    def __init__(self, path: Location, metadata: Any) -> None:
        self._path = path
        self._entries = metadata.fields["state_dict_metadata"]
        self._places = metadata.fields.get("planner_data") or {}
        self._spans: dict[tuple[str, Any], tuple[Location, int, int]] = {}
        self._last: tuple[Any, Any] = None, None
        ends: dict[Location, int] = {}
        for index, span in metadata.fields["storage_data"].items():
            name, start, size = map(span.fields.get, ("relative_path", "offset", "length"))
            if Path(name).name != name or name == "..":
                raise ValueError(f"{path / METADATA} names {name!r}, which is outside {path}.")
            if transforms := span.fields.get("transform_descriptors"):
                raise ValueError(f"{path} was saved through {transforms}, which is not supported.")
            self._spans[index.fields["fqn"], index.fields.get("offset")] = path / name, start, size
            ends[path / name] = max(ends.get(path / name, 0), start + size)
        for file, end in ends.items():
            if (found := size_of(file)) < end:
                raise ValueError(f"{file} has {found} bytes in place of {end}.")

    def tree(self) -> dict[str, Any]:
        """torch flattens the state dict, and notes the keys and indices that led to each value."""
        root = _Node()
        for key in self._places or self._entries:
            if key not in self._entries:
                continue
            *outer, last = self._places.get(key, (key,))
            node = root
            for part in outer:
                node = node.setdefault(part, _Node())
            is_tensor = type(self._entries[key]).__name__ == "TensorStorageMetadata"
            node[last] = self._tensor(key) if is_tensor else self._load(key, None)
        return dict(_with_lists(root))

    def _tensor(self, key: str) -> Chunked:
        fields = self._entries[key].fields
        properties, shape = fields["properties"].fields, fields["size"]
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        chunks = (Region(one.fields["offsets"], one.fields["sizes"]) for one in fields["chunks"])
        regions = [region for region in dict.fromkeys(chunks) if region.numel]
        is_stored = all((key, region.offsets) in self._spans for region in regions)
        if not (isinstance(dtype, torch.dtype) and is_stored and tiles(regions, shape)):
            raise ValueError(f"{self._path / METADATA} does not say where all of {key} is.")
        return Chunked(key, dtype, shape, regions, [], partial(self._chunk, key, regions))

    def _chunk(self, key: str, regions: list[Region], number: int) -> Tensor:
        region = regions[number]
        if self._last[0] != (key, region):  # A large chunk is asked for once for each block.
            self._last = None, None
            self._last = (key, region), self._load(key, region.offsets)
        chunk = self._last[1]
        if not isinstance(chunk, Tensor) or chunk.shape != region.sizes:
            raise ValueError(
                f"{self._path} does not hold {key}{region} as {METADATA} describes it."
            )
        return chunk.detach()

    def _load(self, key: str, offsets: Any) -> Any:
        path, start, size = self._spans[key, offsets]
        contents = io.BytesIO(read_span(path, start, size))
        try:
            return torch.load(contents, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ValueError(
                f"In {path}, {key} is damaged, or holds objects other than tensors and plain "
                "values. If you trust it, name their classes with "
                "torch.serialization.add_safe_globals."
            ) from error


class _Node(dict[Any, Any]):
    """A dict or a list on the way to the saved values."""


def _with_lists(node: Any) -> Any:
    """In a path, a number is an index into a list: torch turns a dict's keys into text."""
    if not isinstance(node, _Node):
        return node
    items = {key: _with_lists(item) for key, item in node.items()}
    if items and set(items) == set(range(len(items))):
        return [items[index] for index in range(len(items))]
    return items
