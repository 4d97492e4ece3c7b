"""Making a device map: fill the accelerators in order, then the CPU, then the disk."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from paceline.compat.big_models import sizes, ties
from paceline.compat.big_models.device_maps import Memory, clean_device_map, get_max_memory
from paceline.compat.big_models.sizes import Part

_log = logging.getLogger(__name__)


class _Unplaced:
    """The parts that have no place yet, in the model's order."""

    def __init__(
        self, parts: list[Part], by_name: Mapping[str, int], no_split: Any, tied: list[list[str]]
    ) -> None:
        self.parts = dict(parts)
        self._by_name, self._no_split, self._tied = by_name, sizes.class_names(no_split), tied
        self._largest: dict[str, int] = {}

    def size(self, names: list[str]) -> int:
        return sum(self._by_name.get(name, 0) for name in names)

    def with_ties(self, name: str) -> list[str]:
        """That part, then those that share a weight with it, directly or through others."""
        groups = [
            [key for tied in names for key in sizes.lineage(tied) if key in self.parts]
            for names in self._tied
        ]
        found = [name]
        for member in found:
            for group in groups:
                if member in group:
                    found += [key for key in dict.fromkeys(group) if key not in found]
        return found

    def largest_layer(self, without: str) -> int:
        """As in Accelerate, a tensor that a split module held is no layer."""
        for name, part in self.parts.items():
            if name not in self._largest:
                size, _ = sizes.get_max_layer_size([(name, part)], self._by_name, self._no_split)
                self._largest[name] = size if isinstance(part, nn.Module) or "." not in name else 0
        return max((self._largest[name] for name in self.parts if name != without), default=0)

    def split(self, name: str) -> bool:
        """Put its parts in its place, unless it is a layer."""
        if sizes.is_layer(self.parts[name], self._no_split):
            return False
        parts = list(self.parts.items())
        at = list(self.parts).index(name)
        parts[at : at + 1] = sizes.parts_of(self.parts[name], name)
        self.parts = dict(parts)
        return True

    def first_within(self, limit: float) -> str | None:
        """The first part that fits, at any depth. The modules around it are split."""
        before, too_large = self.parts, set()
        while (name := next((key for key in self.parts if key not in too_large), None)) is not None:
            if 0 < self.size(self.with_ties(name)) <= limit:
                break
            if not self.split(name):
                too_large.add(name)
        self.parts = before
        if name is not None:
            for outer in reversed(list(sizes.lineage(name))[1:]):
                if outer in self.parts:
                    self.split(outer)
        return name


def infer_auto_device_map(
    model: nn.Module,
    max_memory: Memory | None = None,
    no_split_module_classes: Any = None,
    dtype: Any = None,
    special_dtypes: Mapping[str, Any] | None = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
) -> dict[str, Any]:
    """A place for each part of the model, which may be on the meta device.

    The first accelerator and the CPU keep room for the largest layer that comes after their own,
    since offloaded layers pass through them. Tied weights get one place.
    """
    limits: dict[Any, float] = {**get_max_memory(max_memory), "disk": math.inf}
    tied = ties.find_tied_parameters(model)
    if not tied and ties.check_tied_parameters_in_config(model):
        warnings.warn(
            "The model's config ties weights that the model has not tied, so they count twice. "
            "Call model.tie_weights() first.",
            stacklevel=2,
        )
    by_name = sizes.compute_module_sizes(model, dtype, special_dtypes)
    unplaced = _Unplaced(sizes.parts_of(model), by_name, no_split_module_classes, tied)
    accelerators = [place for place in limits if place not in ("cpu", "disk")]
    device_map: dict[str, Any] = {}
    free = {}
    for place, limit in limits.items():
        is_passed_through = place in (*accelerators[:1], "cpu")
        names, free[place] = _fill(unplaced, limit, is_passed_through, fallback_allocation)
        device_map |= dict.fromkeys(names, place)
        if verbose:
            print(f"{place} gets {unplaced.size(names):,} bytes: {', '.join(names) or 'nothing'}")
        if unplaced.parts and not names:
            _log.info("No layer of the model fits into the %d bytes of device %s.", limit, place)
    if accelerators and not offload_buffers:
        buffers = sizes.compute_module_sizes(model, dtype, special_dtypes, buffers_only=True)
        by_place: Counter[Any] = Counter()
        for name, place in device_map.items():
            by_place[place] += buffers[name]
        needed = by_place["cpu"] + by_place["disk"]
        if needed > max(0, *(free[place] for place in accelerators)):
            warnings.warn(
                f"The offloaded layers have {needed:,} bytes of buffers, which stay on an "
                "accelerator, and none has that much left. Pass offload_buffers=True.",
                stacklevel=2,
            )
    return clean_device_map(device_map) if clean_result else device_map


def _fill(
    unplaced: _Unplaced, limit: float, keeps_room: bool, looks_further: bool
) -> tuple[list[str], float]:
    """Take parts from the front while they fit. Gives their names, and the bytes left over."""
    taken: list[str] = []
    room = 0
    while unplaced.parts:
        name = next(iter(unplaced.parts))
        names = unplaced.with_ties(name)
        room = unplaced.largest_layer(without=name) if keeps_room else 0
        if unplaced.size(names) > limit - room:
            fits_alone = unplaced.size([name]) <= limit - room
            if any(unplaced.split(one) for one in [*(names[1:] if fits_alone else ()), name]):
                continue
            if unplaced.size(taken) or not looks_further:
                break
            room = max(room, unplaced.size(names))
            if (smaller := unplaced.first_within(limit - room)) is None:
                break
            names = unplaced.with_ties(smaller)
        limit -= unplaced.size(names)
        taken += names
        for one in names:
            del unplaced.parts[one]
    return taken, limit - room


def fallback_allocate(
    modules: list[Part],
    module_sizes: Mapping[str, int],
    size_limit: int | str,
    no_split_module_classes: Any = None,
    tied_parameters: list[list[str]] | None = None,
) -> tuple[str | None, Any, list[Part]]:
    """The name of the first part that fits, that part, and all the other parts."""
    unplaced = _Unplaced(modules, module_sizes, no_split_module_classes, tied_parameters or [])
    limit = (
        sizes.convert_file_size_to_int(size_limit) if isinstance(size_limit, str) else size_limit
    )
    name = unplaced.first_within(limit)
    found = None if name is None else unplaced.parts.pop(name)
    return name, found, list(unplaced.parts.items())
