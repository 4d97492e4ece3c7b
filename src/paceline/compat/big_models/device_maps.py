"""Reading, tidying and checking a device map, and the memory that one may use."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.compat.big_models import sizes
from paceline.tensors.nested import listed

DeviceMap = Mapping[str, Any]
Memory = Mapping[Any, Any]  # Bytes, or text such as "5GB", by place.

_HOST_PLACES = ("mps", "cpu", "disk")
_SHARE_FOR_WEIGHTS = 0.9  # Of a lone accelerator's free memory. Activations need the rest.


def place_of(name: str, device_map: DeviceMap) -> Any:
    """That of the innermost key that holds `name`, or None."""
    return next((device_map[key] for key in sizes.lineage(name) if key in device_map), None)


def check_device_map(model: nn.Module, device_map: DeviceMap) -> None:
    """Raise if a weight has no place, and warn of keys that name nothing."""
    weights = model.state_dict(keep_vars=True)
    known = {name for name, _ in model.named_modules(remove_duplicate=False)}
    known |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    if strays := [key for key in device_map if key not in known and key not in weights]:
        warnings.warn(
            f"The model has nothing named {listed(strays)}, so those keys of the device_map have "
            "no effect. See model.named_modules() for the names.",
            stacklevel=2,
        )
    check_places(weights, device_map)


def check_places(names: Iterable[str], device_map: DeviceMap) -> None:
    if missing := [name for name in names if place_of(name, device_map) is None]:
        raise ValueError(
            f"The device_map has no place for {listed(missing)}. Name each of them or a module "
            'around it. The key "" stands for the whole model.'
        )


def clean_device_map(device_map: dict[str, Any], module_name: str = "") -> dict[str, Any]:
    """In place: one key for each module whose parts all have the same place."""
    prefix = module_name and f"{module_name}."
    inside = [key for key in device_map if key.startswith(prefix)]
    places = [device_map[key] for key in inside]
    own = [device_map[module_name]] if module_name in device_map else []
    if len(inside) > 1 and len({*places, *own}) == 1:
        for key in inside:
            del device_map[key]
        device_map[module_name] = places[0]
        return device_map
    deeper = [key.removeprefix(prefix) for key in inside if "." in key.removeprefix(prefix)]
    for child in dict.fromkeys(key.partition(".")[0] for key in deeper):
        clean_device_map(device_map, prefix + child)
    return device_map


def get_max_memory(max_memory: Memory | None = None) -> dict[Any, int]:
    """Bytes by place, in the order in which places are filled. By default, all that is free."""
    if max_memory is None:
        if torch.mps.is_available():
            return {"mps": _free_host_memory()}
        return {**_free_accelerator_memory(), "cpu": _free_host_memory()}
    indices = sorted(place for place in max_memory if isinstance(place, int))
    order = [*indices, *(place for place in _HOST_PLACES if place in max_memory)]
    if unknown := [place for place in max_memory if place not in order]:
        raise ValueError(
            f"max_memory names {listed(unknown)}. Its keys are an accelerator's index, such as 0, "
            f"or {listed(_HOST_PLACES)}."
        )
    limits = {place: sizes.convert_file_size_to_int(max_memory[place]) for place in order}
    if isinstance(max_memory, dict):  # transformers goes on to compare the values that it passed.
        max_memory |= {place: limits[place] for place in order if type(max_memory[place]) is str}
    return limits


def _free_accelerator_memory() -> dict[Any, int]:
    free = {}
    for index in range(torch.accelerator.device_count()):
        try:
            free[index] = torch.accelerator.get_memory_info(index)[0]
        except RuntimeError as error:
            warnings.warn(
                f"Accelerator {index} does not report its free memory ({error}), so it gets no "
                f'weights. To use it, pass max_memory={{{index}: "8GB", "cpu": ...}}.',
                stacklevel=3,
            )
    return free


def _free_host_memory() -> int:
    report = Path("/proc/meminfo")
    if report.exists() and (found := re.search(r"MemAvailable:\s*(\d+)", report.read_text())):
        return int(found[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_balanced_memory(
    model: nn.Module,
    max_memory: Memory | None = None,
    no_split_module_classes: Any = None,
    dtype: Any = None,
    special_dtypes: Mapping[str, Any] | None = None,
    low_zero: bool = False,
) -> dict[Any, int]:
    """A `max_memory` that spreads the model evenly. `low_zero` spares the first accelerator."""
    limits = get_max_memory(max_memory)
    usable = [place for place, limit in limits.items() if isinstance(place, int) and limit > 0]
    if len(usable) < 2:
        if usable and max_memory is None:
            limits[usable[0]] = int(limits[usable[0]] * _SHARE_FOR_WEIGHTS)
        return limits
    by_name = sizes.compute_module_sizes(model, dtype, special_dtypes)
    sharing = usable[1:] if low_zero else usable
    share = by_name[""] // len(sharing) + _slack(model, by_name, no_split_module_classes)
    for place in sharing[:-1]:  # The last keeps its limit, and takes whatever is left over.
        limits[place] = int(min(share, limits[place]))
    if low_zero:
        rest = by_name[""] - sum(limits[place] for place in sharing)
        limits[usable[0]] = int(min(max(rest, 0), limits[usable[0]]))
    return limits


def _slack(model: nn.Module, by_name: dict[str, int], no_split_module_classes: Any) -> int:
    """Whole layers never fill a share exactly, so each share gets room for a little over one."""
    no_split = sizes.class_names(no_split_module_classes)
    blocks = [name for name, part in model.named_modules() if type(part).__name__ in no_split]
    tensors = set(sizes.get_module_leaves(by_name))
    leaves = sizes.get_module_leaves({name: 0 for name in by_name if name not in tensors})
    mean = sum(by_name[name] for name in leaves) // max(len(leaves), 1)
    return int(1.25 * max([mean, *(by_name.get(name, 0) for name in blocks)]))
