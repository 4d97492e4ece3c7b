"""Building a model without memory, and putting it on one device. Offloading is not supported."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.tensors import parameter_like
from paceline.checkpoint.format.weight_files import parse_size
from paceline.compat.checkpoint import files
from paceline.compat.data import loops
from paceline.compat.shim.unsupported import refusal

DeviceMap = Mapping[str, Any]


def init_empty_weights(
    include_buffers: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Parameters made in this block take no memory."""
    return init_on_device(torch.device("meta"), include_buffers)


@contextlib.contextmanager
def init_on_device(device: torch.device, include_buffers: bool | None = None) -> Iterator[None]:
    if include_buffers:
        with torch.device(device):
            yield
        return

    def move(module: nn.Module, name: str, parameter: Any) -> Any:
        if parameter is None or parameter.device == torch.device(device):
            return None  # As it is, which keeps a tied weight tied.
        return parameter_like(parameter, parameter.to(device))

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def set_module_tensor_to_device(
    module: nn.Module,
    tensor_name: str,
    device: Any,
    value: Tensor | None = None,
    dtype: torch.dtype | None = None,
    fp16_statistics: Tensor | None = None,
    tied_params_map: Any = None,
    non_blocking: bool = False,
    clear_cache: bool = True,
) -> None:
    """Move or replace one parameter or buffer, one on the meta device too."""
    if fp16_statistics is not None or tied_params_map is not None:
        raise refusal("set_module_tensor_to_device with fp16_statistics or tied_params_map")
    path, _, name = tensor_name.rpartition(".")
    owner = module.get_submodule(path)
    old = getattr(owner, name)
    if value is None and old.is_meta and torch.device(device).type != "meta":
        raise ValueError(f"{tensor_name} is on the meta device, so it needs a value.")
    if value is not None and value.shape != old.shape:
        raise ValueError(f"{tensor_name} has shape {tuple(old.shape)}, not {tuple(value.shape)}.")
    wanted = dtype if dtype is not None and old.is_floating_point() else old.dtype
    data = (old if value is None else value).to(device, wanted, non_blocking)
    if name in owner._parameters:
        owner._parameters[name] = parameter_like(old, data)
    else:
        owner._buffers[name] = data


def _only_device(device_map: DeviceMap | str) -> Any:
    if device_map in ("auto", "balanced", "sequential") and torch.accelerator.device_count() < 2:
        return loops.world().device
    places = {device_map} if isinstance(device_map, str) else set(device_map.values())
    if len(places) != 1 or places & {"disk", "auto", "balanced", "balanced_low_0", "sequential"}:
        raise refusal(
            f"A device_map over {sorted(map(str, places))}",
            "Name one device, or shard the model with FSDP.",
        )
    return places.pop()


def dispatch_model(
    model: Any,
    device_map: DeviceMap,
    main_device: Any = None,
    state_dict: Any = None,
    offload_dir: Any = None,
    offload_index: Any = None,
    offload_buffers: bool = False,
    skip_keys: Any = None,
    preload_module_classes: Any = None,
    force_hooks: bool = False,
) -> Any:
    """The options for offloading mean nothing on one device."""
    model.to(_only_device(device_map))
    model.hf_device_map = dict(device_map)
    return model


def load_checkpoint_in_model(
    model: nn.Module,
    checkpoint: str | os.PathLike[str],
    device_map: DeviceMap | str | None = None,
    offload_folder: Any = None,
    dtype: torch.dtype | str | None = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: list[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    if keep_in_fp32_modules or broadcast_from_rank0:
        raise refusal("Loading with keep_in_fp32_modules or broadcast_from_rank0")
    device = None if device_map is None else _only_device(device_map)
    kind = getattr(torch, dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    weights = files.retied(files.read_weights(Path(checkpoint)), model)
    own = model.state_dict(keep_vars=True)
    if strays := sorted(weights.keys() ^ own.keys()):
        words = f"These weights are in only one of the model and {checkpoint}: {strays}."
        if strict:
            raise ValueError(words)
        warnings.warn(words, stacklevel=2)
    made: dict[int, Tensor] = {}
    for name in weights.keys() & own.keys():
        old = own[name]
        path, _, short = name.rpartition(".")
        if id(old) in made:
            setattr(model.get_submodule(path), short, made[id(old)])
        elif old.is_meta or device is not None or kind is not None:
            place = ("cpu" if old.is_meta else old.device) if device is None else device
            set_module_tensor_to_device(model, name, place, weights[name], kind)
            made[id(old)] = getattr(model.get_submodule(path), short)
        else:
            old.detach().copy_(weights[name])


def load_checkpoint_and_dispatch(
    model: nn.Module,
    checkpoint: str | os.PathLike[str],
    device_map: DeviceMap | str | None = None,
    max_memory: Any = None,
    no_split_module_classes: Any = None,
    offload_folder: Any = None,
    offload_buffers: bool = False,
    dtype: torch.dtype | str | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: Any = None,
    preload_module_classes: Any = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> nn.Module:
    if max_memory is not None:
        raise refusal("max_memory", "Leave it out, or shard the model with FSDP.")
    load_checkpoint_in_model(
        model,
        checkpoint,
        device_map,
        dtype=dtype,
        strict=strict,
        broadcast_from_rank0=broadcast_from_rank0,
    )
    return model if device_map is None else model.to(_only_device(device_map))


# transformers plans `device_map="auto"` with the next three, even where one device is enough.


def get_max_memory(max_memory: dict[Any, Any] | None = None) -> dict[Any, int]:
    """Free bytes by device."""
    if max_memory is not None:
        return {place: size and parse_size(size) for place, size in max_memory.items()}
    free: dict[Any, int] = {}
    for index in range(torch.cuda.device_count()):
        free[index] = torch.cuda.mem_get_info(index)[0]
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return free | {"mps" if torch.mps.is_available() else "cpu": whole}


def get_max_layer_size(
    modules: list[tuple[str, Any]], module_sizes: Mapping[str, int], no_split_module_classes: Any
) -> tuple[int, list[str]]:
    """The size and the names of the largest parts that cannot be divided."""

    def layers(name: str, module: Any) -> list[str]:
        children = list(module.named_children()) if isinstance(module, nn.Module) else []
        if not children or type(module).__name__ in no_split_module_classes:
            return [name]
        return [found for part, child in children for found in layers(f"{name}.{part}", child)]

    names = [found for name, module in modules for found in layers(name, module)]
    largest = max((module_sizes[name] for name in names), default=0)
    return largest, [name for name in names if module_sizes[name] == largest]


def clean_device_map(device_map: dict[str, Any], module_name: str = "") -> dict[str, Any]:
    return {"": _only_device(device_map)} if device_map else device_map


# Nothing is ever offloaded, so libraries that allow for it find nothing to do.


def has_offloaded_params(module: nn.Module) -> bool:
    return False


def remove_hook_from_module(module: nn.Module, recurse: bool = False) -> nn.Module:
    return module


remove_hook_from_submodules = functools.partial(remove_hook_from_module, recurse=True)


@contextlib.contextmanager
def align_module_device(module: nn.Module, execution_device: Any = None) -> Iterator[None]:
    """With `execution_device`, the module's own parameters are there during the block."""
    moved = [] if execution_device is None else list(module.named_parameters(recurse=False))
    for name, _ in moved:
        set_module_tensor_to_device(module, name, execution_device)
    try:
        yield
    finally:
        module._parameters.update(moved)
