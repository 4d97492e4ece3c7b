"""The state at one moment: its values as JSON, and its tensors copied to reused memory."""

import ctypes
import mmap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.format.tensors import held, identity, is_raw, is_sharded
from paceline.checkpoint.format.values import Encoder, Place, spell
from paceline.checkpoint.planning import Chunk, Outline, SavePlan, outline_of
from paceline.tensors.device import copy_to_host, has_own_memory, pinned_bytes
from paceline.tensors.sharded import PerProcess, ShardedValue

# A power of two, to which torch rounds pinned memory up.
_SLAB_BYTES = 256 * 2**20
_ALIGNMENT = 64


class _Own(Encoder):
    """Collects the tensors of values that this process has for itself."""

    prefix = "process"

    def __init__(self) -> None:
        self.tensors: dict[str, ShardedValue] = {}
        self.outlines: dict[str, Outline] = {}
        # Each tensor is kept, so that a later one cannot take its identity.
        self._seen: dict[Hashable, tuple[str, object]] = {}

    def tensor(self, tensor: Tensor | ShardedValue, place: Place) -> str:
        if is_sharded(tensor):
            raise TypeError(f"{spell(place)} is sharded, so it does not belong in a PerProcess.")
        return self._add(tensor, place)

    def per_process(self, value: Any, place: Place) -> int:
        raise TypeError(f"{spell(place)} is a PerProcess inside another. Keep the outer one.")

    def _add(self, tensor: Tensor | ShardedValue, place: Place) -> str:
        value, same = held(tensor, place), identity(tensor)
        if same not in self._seen:
            key = "/".join(map(str, (self.prefix, *place)))
            while key in self.tensors:
                key += "'"
            self._seen[same] = key, tensor
            self.tensors[key] = value
            self.outlines[key] = outline_of(value, sharded=is_sharded(tensor))
        return self._seen[same][0]


class _Common(_Own):
    """Collects the tensors that all processes have, or hold between them."""

    prefix = "state"

    def __init__(self) -> None:
        super().__init__()
        self.own = _Own()
        self.own_values: list[Any] = []
        self.own_places: list[str] = []

    def tensor(self, tensor: Tensor | ShardedValue, place: Place) -> str:
        return self._add(tensor, place)

    def per_process(self, value: Any, place: Place) -> int:
        self.own_values.append(self.own.encode(value, place))
        self.own_places.append(spell(place))
        return len(self.own_values) - 1


class Survey:
    """A walk through the state dicts, which copies no tensor and talks to no other process."""

    def __init__(
        self, trees: Mapping[str, Any], notes: Mapping[str, Any], random: Mapping[str, Any]
    ) -> None:
        self.notes = {kind: by_name for kind, by_name in notes.items() if by_name}
        self.common = common = _Common()
        self.own = common.own
        self.state = {name: common.encode(tree, (name,)) for name, tree in trees.items()}
        self.random = self.own.encode(random, ("random",))

    def contents(self) -> list[str]:
        """What must be alike on every process."""
        tensors = (
            f"{key} ({'sharded ' if one.held is not None else ''}{one.dtype}, {one.shape})"
            for key, one in self.common.outlines.items()
        )
        return [*self.state, *tensors, *(f"{at} (PerProcess)" for at in self.common.own_places)]


@dataclass(frozen=True)
class Snapshot:
    """This process's files. `state` counts on the main process only."""

    state: dict[str, Any]
    process: dict[str, Any]
    tensors: dict[str, Tensor]


def snapshot_of_own(values: Mapping[Place, Any], random: Mapping[str, Any], rank: int) -> Snapshot:
    """The files of a rank that writes nothing but these, its `PerProcess` values."""
    trees = {str(place): PerProcess(value) for place, value in values.items()}
    nothing = SavePlan.for_one({}, rank)
    return StagingBuffers(torch.device("cpu")).snapshot(Survey(trees, {}, random), nothing, rank)


class StagingBuffers:
    """Memory that every save reuses: touching fresh pages takes longer than the copy itself."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = has_own_memory(device)
        self._slabs: list[Tensor] = []

    def snapshot(self, survey: Survey, plan: SavePlan, rank: int) -> Snapshot:
        """The last snapshot must have been written, since this one takes its memory."""
        own = SavePlan.for_one(survey.own.outlines, rank)
        value = survey.common.tensors | survey.own.tensors
        sources = {
            chunk.name: _source(value[chunk.key], chunk) for chunk in (*plan.mine, *own.mine)
        }
        process = {"values": survey.common.own_values, "random": survey.random}
        return Snapshot(
            {"state": survey.state, "tensors": plan.table, **survey.notes},
            process | {"tensors": own.table},
            self._copy(sources),
        )

    def _copy(self, sources: dict[str, Tensor]) -> dict[str, Tensor]:
        sizes = [-(-source.nbytes // _ALIGNMENT) * _ALIGNMENT for source in sources.values()]
        remaining, slab, used = sum(sizes), -1, 0
        copies, pairs = {}, []
        for (name, source), size in zip(sources.items(), sizes, strict=True):
            while slab < 0 or used + size > self._slabs[slab].numel():
                slab, used = slab + 1, 0
                if slab == len(self._slabs) or self._slabs[slab].numel() < size:
                    self._slabs[slab : slab + 1] = [self._allocate(remaining)]
            memory = self._slabs[slab][used : used + source.nbytes]
            copies[name] = memory.view(source.dtype).view(source.shape)
            if is_raw(source) and torch.get_num_threads() == 1:
                # A tenth faster than torch's copy on one thread.
                ctypes.memmove(memory.data_ptr(), source.data_ptr(), source.nbytes)
            else:
                pairs.append((copies[name], source))
            used, remaining = used + size, remaining - size
        copy_to_host(pairs)
        return copies

    def _allocate(self, wanted: int) -> Tensor:
        size = min(_SLAB_BYTES, 1 << (wanted - 1).bit_length())
        with torch.inference_mode(False):  # A later save may be outside it.
            if self._pinned:
                return pinned_bytes(size)
            # A shared mapping: private pages would fault again after a loader forks its workers.
            return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)


def _source(value: ShardedValue, chunk: Chunk) -> Tensor:
    offsets, part = value.shards[chunk.shard]
    if part.shape == chunk.region.sizes:
        return part
    return part[chunk.region.slices(offsets)]
