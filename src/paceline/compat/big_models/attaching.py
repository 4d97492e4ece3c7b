"""Putting an `AlignDevicesHook` on each module that needs one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from paceline.compat.big_models.alignment import CONTAINERS, AlignDevicesHook, own_tensors
from paceline.compat.big_models.hooks import add_hook_to_module, hooks_of
from paceline.compat.big_models.offloaded import PrefixedDataset
from paceline.compat.big_models.placement import TiedCopies
from paceline.compat.big_models.sizes import class_names

SkipKeys = str | list[str] | None


def hookable(
    module: nn.Module, preload_module_classes: list[str] | None, name: str = ""
) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module once, with its name and whether its hook looks after the modules inside too."""
    preloaded, seen = class_names(preload_module_classes), set()

    def walk(part: nn.Module, path: str) -> Iterator[tuple[str, nn.Module, bool]]:
        if id(part) in seen or isinstance(part, CONTAINERS):
            return
        seen.add(id(part))
        # torch's attention reads its `out_proj`'s weights without calling it.
        is_whole = type(part).__name__ in preloaded or isinstance(part, nn.MultiheadAttention)
        yield path, part, is_whole
        for key, child in () if is_whole else part.named_children():
            yield from walk(child, f"{path}.{key}" if path else key)

    return walk(module, name)


def weights_under(weights: Mapping[str, Tensor] | None, name: str) -> PrefixedDataset | None:
    return None if weights is None else PrefixedDataset(weights, name and f"{name}.")


def has_tensors(module: nn.Module) -> bool:
    return any(next(found, None) is not None for found in (module.parameters(), module.buffers()))


def attach_execution_device_hook(
    module: nn.Module,
    execution_device: Any,
    skip_keys: SkipKeys = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: TiedCopies | None = None,
) -> None:
    """On each module that has weights anywhere inside, and no hook yet."""
    for _, part, is_whole in hookable(module, preload_module_classes):
        if not hooks_of(part) and has_tensors(part):
            hook = AlignDevicesHook(
                execution_device,
                place_submodules=is_whole,
                skip_keys=skip_keys,
                tied_params_map=tied_params_map,
            )
            add_hook_to_module(part, hook)


def attach_align_device_hook(
    module: nn.Module,
    execution_device: Any = None,
    offload: bool = False,
    weights_map: Mapping[str, Tensor] | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: TiedCopies | None = None,
) -> None:
    """On each module that has weights of its own."""
    for name, part, is_whole in hookable(module, preload_module_classes, module_name):
        if own_tensors(part, is_whole):
            hook = AlignDevicesHook(
                execution_device,
                offload,
                weights_map=weights_under(weights_map, name),
                offload_buffers=offload_buffers,
                place_submodules=is_whole,
                skip_keys=skip_keys,
                tied_params_map=tied_params_map,
            )
            add_hook_to_module(part, hook, append=True)


def attach_align_device_hook_on_blocks(
    module: nn.Module,
    execution_device: Any = None,
    offload: bool | Mapping[str, bool] = False,
    weights_map: Mapping[str, Tensor] | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: TiedCopies | None = None,
) -> None:
    """`execution_device` and `offload` are each one value, or one for each block by its name."""
    devices = execution_device
    if not isinstance(devices, Mapping):
        devices = dict.fromkeys(offload if isinstance(offload, Mapping) else [module_name], devices)
    offloads = offload if isinstance(offload, Mapping) else dict.fromkeys(devices, offload)
    shared: dict[str, Any] = {"skip_keys": skip_keys, "tied_params_map": tied_params_map}
    for name, block in module.named_modules(prefix=module_name):
        if name not in devices:
            continue
        if offloads.get(name):
            weights = weights_map, offload_buffers, name, skip_keys, preload_module_classes
            attach_align_device_hook(block, devices[name], True, *weights, tied_params_map)
        if not (offloads.get(name) and hooks_of(block)):
            places_all = name in offloads and not offloads[name]
            hook = AlignDevicesHook(
                devices[name], io_same_device=not name, place_submodules=places_all, **shared
            )
            add_hook_to_module(block, hook)
        if name in offloads:
            attach_execution_device_hook(
                block, devices[name], preload_module_classes=preload_module_classes, **shared
            )
