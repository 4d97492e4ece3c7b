"""Telling that a loader is split between ranks already, or gives other batches than elsewhere."""

import contextlib
import functools
import gc
import inspect
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

from paceline.data.passes import Pass
from paceline.data.shards import Shards
from paceline.data.source import length_of, parts_of
from paceline.group import Communicator, Group, comm_of
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import named_fields
from paceline.tensors.rng import derive_seed

_SUBSET_HEAD = 64
_SAMPLED_INDICES, _SAMPLED_ROWS = 4096, 16
_MOST_PARTS, _MOST_DEPTH = 64, 8  # Of a wrapper. More than so many are its data.
# The attributes in which samplers and datasets keep the number of shares, and their own.
_MARKS = (("num_replicas", "rank"), ("num_processes", "process_index"))


def fingerprint_keys(keys: list[Any], loader: Any) -> int:
    """Of a sampler's first keys. A Subset, as from `random_split`, decides what they mean."""
    subsets = [part.indices[:_SUBSET_HEAD] for part in parts_of(loader) if type(part) is Subset]
    return derive_seed(re.sub(r" at 0x\w+|(?<=device=')\w+:\d+", "", repr([keys, subsets])))


def fingerprint_data(loader: Any) -> dict[str, int]:
    """Of the indices that pick its rows, and of what its datasets hold for each. It loads none."""
    indices, rows = [], []
    for part in parts_of(loader):
        attributes = getattr(part, "__dict__", {})
        indices.append(_sample(attributes.get("indices"), _SAMPLED_INDICES))
        table: Any = attributes.get("_indices")
        if hasattr(table, "column"):  # Hugging Face datasets.
            indices.append(table.column(0).slice(0, _SAMPLED_INDICES).to_pylist())
        if length := length_of(part) if isinstance(part, Dataset) else None:
            held = [attributes[name] for name in sorted(attributes) if name != "indices"]
            columns = [*held, *(part.tensors if isinstance(part, TensorDataset) else ())]
            rows += [_sample(one, _SAMPLED_ROWS, length) for one in columns]
        rows.append(_sample(part, 1 if part is loader else _SAMPLED_ROWS))
    found = {"indices": fingerprint_batch(indices), "rows": 0}
    with contextlib.suppress(RecursionError):  # Records may refer to each other.
        found["rows"] = fingerprint_batch(rows)
    return found


def _sample(values: Any, count: int, length: int | None = None) -> list[Any]:
    is_table = type(values).__module__.startswith("pandas") and hasattr(values, "iloc")
    is_dense = type(values) is torch.Tensor and values.layout is torch.strided
    if not (is_table or is_dense or type(values) in (list, tuple, np.ndarray)):
        return []
    size = length_of(values)
    if not size or size != (length or size):
        return []
    values = values.index if is_table else values
    return [values[index] for index in range(0, size, -(-size // count))]


def has_subset(loader: Any) -> bool:
    subsets = (part for part in parts_of(loader) if isinstance(part, Subset))
    return any(not isinstance(subset.indices, range) for subset in subsets)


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
        if isinstance(part, Pass):  # From `shard`.
            return part.ranks == comm_of(group).ranks
        shares, _ = _share(part)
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


def check_shard(loader: Any, index: int, count: int, comm: Communicator) -> None:
    """A shard of a `Shards` must be the same whichever rank opens it."""
    for part in parts_of(loader):
        if (stage := getattr(part, "__name__", None)) in ("split_by_node", "single_node_only"):
            raise ValueError(
                f"Shard {index} is a WebDataset with nodesplitter={stage}, which depends on the "
                "number of processes. Build it with nodesplitter=None."
            )
        # No error: the index of the shard may have led to the same numbers.
        if comm.size > 1 and (comm.size, comm.rank) == _share(part) != (count, index):
            warnings.warn(
                f"Shard {index}'s {type(part).__name__} takes share {comm.rank} of {comm.size}, "
                "like the process that opened it. If it is split by rank, most of its samples are "
                "lost. Split it by the shard's index alone.",
                stacklevel=2,
            )


def wraps_split(stream: Any, group: Group) -> bool:
    """Whether a stream is made from others, by a class or a generator, that are all split."""
    seen: dict[int, Any] = {}

    def sources(value: Any, depth: int) -> set[bool]:
        """For the innermost loaders in `value`, whether each is split."""
        if id(value) in seen or depth > _MOST_DEPTH or not _may_lead_to_data(value):
            return set()
        seen[id(value)] = value
        if isinstance(value, Shards):  # Its shards may be split, but together they are whole.
            return {False}
        if isinstance(value, Iterable) and is_split(value, group):
            return {True}
        if isinstance(value, DataLoader) and not isinstance(value.dataset, IterableDataset):
            return {False}
        found = {one for part in _held_by(value) for one in sources(part, depth + 1)}
        return found or ({False} if isinstance(value, IterableDataset) else set())

    return sources(stream, 0) == {True}


def _may_lead_to_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | set | frozenset | deque):
        return len(value) <= _MOST_PARTS
    if isinstance(value, str | bytes | type | torch.Tensor | np.ndarray | torch.nn.Module):
        return False
    is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
    return is_function or isinstance(value, Iterable | Dataset)


def _held_by(value: Any) -> list[Any]:
    if inspect.isgenerator(value):
        if (frame := value.gi_frame) is None:
            return []
        scopes = frame.f_globals, getattr(frame.f_locals.get("self"), "__dict__", {})
        named = [one for scope in scopes for one in _named(frame.f_code, scope)]
        return [*frame.f_locals.values(), *named]
    if inspect.isfunction(value):
        cells = [one for cell in value.__closure__ or () for one in gc.get_referents(cell)]
        return [*cells, *(value.__defaults__ or ()), *_named(value.__code__, value.__globals__)]
    if inspect.ismethod(value):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return list(value.values())
    if hasattr(value, "__dict__") and not isinstance(value, list | tuple):
        return [*vars(value).values(), getattr(type(value), "__iter__", None)]
    return gc.get_referents(value)  # A container, or an iterator such as `map`.


def _named(code: Any, variables: dict[str, Any]) -> list[Any]:
    """The loaders among `variables` that some code names. Its functions may lead anywhere."""
    found = (variables.get(name) for name in code.co_names)
    return [one for one in found if isinstance(one, Iterable) and not isinstance(one, dict)]


def _share(part: Any) -> tuple[int, Any]:
    """The number of shares into which it splits its data, and which of them it gives."""
    attributes = getattr(part, "__dict__", {})
    for count, index in _MARKS:
        if isinstance(attributes.get(count), int) and index in attributes:
            return attributes[count], attributes[index]
    split = attributes.get("_distributed")  # Hugging Face datasets.
    return int(getattr(split, "world_size", 1)), getattr(split, "rank", 0)


def _warn_of_padding(sampler: Any) -> None:
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        extra = sampler.total_size - len(sampler.dataset)
        if extra > 0:
            warnings.warn(
                f"The loader's DistributedSampler repeats {extra} of {len(sampler.dataset)} "
                "samples to make its shares equal. Remove it, and each sample will count once.",
                stacklevel=5,
            )
