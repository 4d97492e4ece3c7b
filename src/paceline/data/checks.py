"""Telling that a loader is split between ranks already, or gives other batches than elsewhere."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DistributedSampler, Subset

from paceline.data.source import parts_of
from paceline.group import Group
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import named_fields
from paceline.tensors.rng import derive_seed

_SUBSET_HEAD = 64
# The attributes in which samplers and datasets keep the number of shares, and their own.
_MARKS = (("num_replicas", "rank"), ("num_processes", "process_index"))


def fingerprint_keys(keys: list[Any], loader: Any) -> int:
    """Of a sampler's first keys. A Subset, as from `random_split`, decides what they mean."""
    subsets = [part.indices[:_SUBSET_HEAD] for part in parts_of(loader) if type(part) is Subset]
    return derive_seed(re.sub(r" at 0x\w+|cuda:\d+", "", repr([keys, subsets])))


def fingerprint_batch(batch: Any) -> int:
    """Of its tensors, arrays, text and numbers. Other objects may differ harmlessly."""
    digest = xxhash.xxh3_64()
    for content in _contents(batch):
        digest.update(content)
    return digest.intdigest() >> 1


def _contents(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        special = value.is_nested or value.is_quantized or value.is_meta
        wraps = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if value.layout is torch.strided and not (special or wraps) and value.numel():
            plain = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
            yield as_bytes(plain.contiguous()).numpy().data
    elif isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield value if isinstance(value, bytes) else ascii(value).encode()
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _contents(part)
    else:
        parts = value if isinstance(value, Mapping) else named_fields(value)
        for name in sorted(parts, key=str):  # Keys that came from a set are in any order.
            yield from _contents(parts[name])


def is_split(loader: Any, group: Group) -> bool:
    for part in parts_of(loader):
        if getattr(part, "__name__", None) == "split_by_node":  # A WebDataset stage.
            return True
        shares = _shares(part)
        if shares <= 1:
            continue
        if shares < group.size:
            raise ValueError(
                f"The loader's {type(part).__name__} splits the data {shares} ways, but there are "
                f"{group.size} processes, so samples would count twice. Remove it: Paceline shards "
                "the batches itself."
            )
        if isinstance(part, DistributedSampler) and group.is_main:
            _warn_of_padding(part)
        return True
    return False


def _shares(part: Any) -> int:
    attributes = getattr(part, "__dict__", {})
    for count, index in _MARKS:
        if isinstance(attributes.get(count), int) and index in attributes:
            return int(attributes[count])
    return int(getattr(attributes.get("_distributed"), "world_size", 1))  # Hugging Face datasets.


def _warn_of_padding(sampler: Any) -> None:
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        extra = sampler.total_size - len(sampler.dataset)
        if extra > 0:
            warnings.warn(
                f"The loader's DistributedSampler repeats {extra} of {len(sampler.dataset)} "
                "samples to make its shares equal. Remove it, and each sample will count once.",
                stacklevel=5,
            )
