"""Numbers that tell whether a tensor is the same, without storing it."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.format.regions import Region, cut
from paceline.checkpoint.format.values import dtype_name
from paceline.tensors.sharded import Index, ShardedValue

Partial = dict[Index, int]  # Each of a rank's shards, by its offsets.

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_COST = 64  # As an element's size, it makes `cut` give blocks that stay in a CPU's cache.


def roundings(dtype: torch.dtype) -> list[str]:
    """A tensor's own dtype, then those to which another strategy or a file may have rounded it."""
    narrower = {torch.float64: ["float32"], torch.float32: []}
    return [
        dtype_name(dtype),
        *narrower.get(dtype, []),
        *["bfloat16", "float16"] * (dtype in narrower),
    ]


def partial_fingerprint(value: ShardedValue, dtype: torch.dtype) -> Partial:
    """The sum of each element's bits times a number for its place, so that shards add up."""
    found = {}
    for offsets, part in value.shards:
        total = torch.zeros((), dtype=torch.int64, device=part.device)
        for block in cut(Region(offsets, tuple(part.shape)), _BLOCK_COST):
            terms = _bits(part[block.slices(offsets)].to(dtype)).to(torch.int64, copy=True)
            terms = terms.sum(-1) if dtype.is_complex else terms
            for dim, span in reversed(list(enumerate(block.slices()))):
                terms = terms.mul_(_factors(dim, value.shape[dim], part.device)[span]).sum(-1)
            total += terms
        found[offsets] = int(total)
    return found


def fingerprint(partials: Iterable[Partial]) -> str:
    """Of all ranks' shards. One that several hold counts once."""
    distinct = {shard for partial in partials for shard in partial.items()}
    return f"{sum(term for _, term in distinct) % 2**64:016x}"


def quick_sums(values: Mapping[str, ShardedValue]) -> dict[str, list[int]]:
    """To notice a change to this rank's shards, at the speed of reading them."""
    sums = {key: [quick_sum(part) for _, part in value.shards] for key, value in values.items()}
    return {key: list(map(int, some)) for key, some in sums.items()}


def quick_sum(part: Tensor) -> Tensor:
    bits = _bits(part)
    if bits.is_contiguous() and not _misaligned((int(bits.storage_offset()), bits.numel()), bits):
        return bits.view(-1).view(torch.int32).sum(dtype=torch.int32)  # It needs no conversion.
    return bits.sum(dtype=torch.int64)


def _misaligned(counts: Sequence[int], tensor: Tensor) -> bool:
    return any(count * tensor.itemsize % 4 for count in counts)


def _bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


@functools.lru_cache(maxsize=64)
def _factors(dim: int, size: int, device: torch.device) -> Tensor:
    """Odd numbers from SplitMix64. The checkpoint format fixes them."""
    state = (np.arange(1, size + 1, dtype=np.uint64) + (dim << 48)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> shift)) * np.uint64(factor)
    return torch.from_numpy(((state ^ (state >> 31)) | 1).view(np.int64)).to(device)
