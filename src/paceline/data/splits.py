"""Telling that a loader already gives each process a share of its own."""

import warnings
from typing import Any

from torch.utils.data import DistributedSampler

from paceline.data.source import parts_of
from paceline.group import Group

# The attributes in which samplers and datasets keep the number of shares, and their own.
_MARKS = (("num_replicas", "rank"), ("num_processes", "process_index"))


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
