"""Telling, from its start, that a loader gives other batches than it does elsewhere or did once."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Subset

from paceline.data.source import parts_of
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import named_fields
from paceline.tensors.rng import derive_seed

_SUBSET_HEAD = 64


def of_keys(keys: list[Any], loader: Any) -> int:
    """Of a sampler's first keys. A Subset, as from `random_split`, decides what they mean."""
    subsets = [part.indices[:_SUBSET_HEAD] for part in parts_of(loader) if type(part) is Subset]
    return derive_seed(re.sub(r" at 0x\w+|cuda:\d+", "", repr([keys, subsets])))


def of_batch(batch: Any) -> int:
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
