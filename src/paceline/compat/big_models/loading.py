"""Filling a model from a checkpoint by its device map, one tensor at a time."""

import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.format.values import dtype_name
from paceline.compat import constants
from paceline.compat.big_models import alignment, offloaded, placement, ties
from paceline.compat.big_models.device_maps import (
    DeviceMap,
    Memory,
    check_places,
    get_balanced_memory,
    place_of,
)
from paceline.compat.big_models.dispatch import dispatch_model
from paceline.compat.big_models.hooks import remove_hook_from_submodules
from paceline.compat.big_models.offloaded import Index, OffloadedWeightsLoader, PathLike
from paceline.compat.big_models.planning import infer_auto_device_map
from paceline.compat.big_models.sizes import as_dtype
from paceline.compat.checkpoint import files
from paceline.compat.shim.unsupported import refusal
from paceline.tensors.nested import listed

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _weight_files(path: Path) -> list[Path]:
    """Of a file of weights, an index of several, or the folder that holds either."""
    if path.is_dir():
        names = (constants.SAFE_WEIGHTS_NAME, constants.WEIGHTS_NAME)
        usual = [path / f"{name}{end}" for name in names for end in ("", ".index.json")]
        found = [one for one in usual if one.exists()][:1] or sorted(path.glob("*.index.json"))
        if len(found) != 1:
            raise FileNotFoundError(
                f"{path} holds no {' or '.join(names)}, and {len(found)} indexes. Pass the one "
                "file or index to load."
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    index = json.loads(path.read_text())
    shards: Any = index.get("weight_map", index) if isinstance(index, dict) else {"": None}
    if not all(
        isinstance(name, str) and (path.parent / name).is_file() for name in shards.values()
    ):
        raise ValueError(f"{path} is not an index of files that lie beside it. Fetch them again.")
    return [path.parent / name for name in dict.fromkeys(shards.values())]


def _open(checkpoint: PathLike) -> OffloadedWeightsLoader:
    """Its tensors by name. They are views of the files, except in torch's oldest format."""
    pickled: dict[str, Tensor] = {}
    index: Index = {}
    for path in _weight_files(Path(checkpoint)):
        if path.suffix == ".safetensors":
            file = {"safetensors_file": str(path.absolute())}
            index |= {name: {**file, "weight_name": name} for name in offloaded.read_header(path)}
        else:
            pickled |= files.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path))
    return OffloadedWeightsLoader(pickled, index=index)


def load_state_dict(checkpoint_file: PathLike, device_map: DeviceMap | None = None) -> Any:
    """Each tensor of a safetensors file on its device, or on the CPU if it has none."""
    if Path(checkpoint_file).suffix != ".safetensors":
        return files.load(checkpoint_file, map_location="cpu")
    found = {}
    for name, tensor in _open(checkpoint_file).items():
        place = place_of(name, device_map or {})
        found[name] = tensor.to("cpu" if place in (None, "disk") else place, copy=True)
    return found


def _resolve(
    model: nn.Module,
    device_map: DeviceMap | str | None,
    max_memory: Memory | None = None,
    offload_buffers: bool = False,
    **options: Any,
) -> DeviceMap | None:
    """A map for the name of a strategy or of one device."""
    if not isinstance(device_map, str):
        return device_map
    if device_map not in _STRATEGIES:
        try:
            return {"": device_map if device_map == "disk" else str(torch.device(device_map))}
        except RuntimeError:
            raise ValueError(
                f"device_map is {device_map!r}. Pass a dict, a device, or {listed(_STRATEGIES)}."
            ) from None
    if device_map != "sequential":
        low_zero = device_map == "balanced_low_0"
        max_memory = get_balanced_memory(model, max_memory, low_zero=low_zero, **options)
    return infer_auto_device_map(model, max_memory, offload_buffers=offload_buffers, **options)


def _match(
    model: nn.Module, weights: OffloadedWeightsLoader, checkpoint: PathLike, strict: bool
) -> list[tuple[Any, list[str], str]]:
    """Each tensor that the checkpoint has, with its names and the name that it is stored under."""
    own = model.state_dict(keep_vars=True)
    matched, strays = [], [name for name in weights if name not in own]
    for tensor, names in ties.names_by_tensor(own.items()):
        if stored := [name for name in names if name in weights]:
            matched.append((tensor, names, stored[0]))
        else:
            strays += names
    if strays:
        words = f"These weights are in only one of the model and {checkpoint}: {sorted(strays)}."
        if strict:
            raise ValueError(words)
        warnings.warn(words, stacklevel=4)
    for tensor, _, name in matched:
        if isinstance(tensor, Tensor) and (shape := weights[name].shape) != tensor.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, not {tuple(shape)} as in {checkpoint}."
            )
    return matched


def _load(
    model: nn.Module,
    checkpoint: PathLike,
    device_map: DeviceMap | None,
    folder: PathLike | None,
    dtype: torch.dtype | None,
    *,
    offload_buffers: bool,
    strict: bool,
    in_float32: list[str],
    copies_to_folder: bool,
) -> Index:
    """Gives the index of the weights that are left on disk. No value changes before all checks."""
    weights = _open(checkpoint)
    if next(alignment.offloaded_weights(model), None) is not None:
        if device_map is not None:
            raise ValueError(
                "This model is offloaded already, so its hooks would go on reading the old "
                "weights. Load into a new one from init_empty_weights."
            )
        remove_hook_from_submodules(model)  # Without a map, all of it is to be in memory.
    matched = _match(model, weights, checkpoint, strict)
    if device_map is not None:
        check_places((name for _, names, _ in matched for name in names), device_map)
    on_disk = {
        name
        for tensor, names, _ in matched
        for name in names
        if place_of(name, device_map or {}) == "disk" and isinstance(tensor, Tensor)
        if alignment.can_offload(model, name, offload_buffers)
    }
    if on_disk and folder is None and (copies_to_folder or weights.state_dict):
        raise ValueError(f"The device_map puts {listed(on_disk)} on disk. Pass an offload_folder.")
    index: Index = {}
    written: Index = {}
    for old, names, stored in matched:
        value = weights[stored]
        if not isinstance(old, Tensor):
            model.get_submodule(stored.rpartition(".")[0]).set_extra_state(value)
            continue
        is_kept = dtype == torch.float16 and any(f".{key}." in f".{stored}." for key in in_float32)
        wanted = torch.float32 if is_kept else dtype
        wanted = wanted if wanted is not None and old.is_floating_point() else old.dtype
        kept = {n: _device(old, place_of(n, device_map or {})) for n in names if n not in on_disk}
        if kept and not copies_to_folder:  # `dispatch_model` follows, and must find them tied.
            kept = dict.fromkeys(names, next(iter(kept.values())))
        made: dict[Any, Tensor] = {}
        for name in names:
            place = kept.get(name, "meta")
            if place not in made:
                made[place] = _filled(name, old, place, value, wanted)
            if made[place] is not old:
                placement.put(model, name, made[place])
            if name not in on_disk:
                continue
            # A copy in the folder saves a cast at every call.
            is_usable = stored in weights.index and value.dtype == wanted and not copies_to_folder
            if folder is None or is_usable:
                index[name] = weights.index[stored] | {"dtype": dtype_name(wanted)}
            else:
                offloaded.offload_weight(value.to(wanted), name, folder, written)
    if folder is not None:
        offloaded.save_offload_index(written, folder)
    return index | written


def _device(old: Tensor, place: Any) -> Any:
    if place is None:
        return "cpu" if old.is_meta else old.device
    return "cpu" if place == "disk" else place


def _filled(name: str, old: Tensor, device: Any, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`old` itself where it can take the values, since an optimizer may hold it."""
    if old.dtype == dtype and old.device == torch.device(device):
        old.detach().copy_(value)
        return old
    return placement.replacement(name, old, device, value.to(device, dtype, copy=True), dtype)


def load_checkpoint_in_model(
    model: nn.Module,
    checkpoint: PathLike,
    device_map: DeviceMap | str | None = None,
    offload_folder: PathLike | None = None,
    dtype: torch.dtype | str | None = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: list[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """The weights for "disk" are copied to `offload_folder`, where `dispatch_model` finds them."""
    if offload_8bit_bnb or broadcast_from_rank0:
        raise refusal("Loading with offload_8bit_bnb or broadcast_from_rank0")
    _load(
        model,
        checkpoint,
        _resolve(model, device_map, dtype=dtype),
        offload_folder,
        as_dtype(dtype),
        offload_buffers=offload_buffers,
        strict=strict,
        in_float32=keep_in_fp32_modules or [],
        copies_to_folder=True,
    )


def load_checkpoint_and_dispatch(
    model: nn.Module,
    checkpoint: PathLike,
    device_map: DeviceMap | str | None = None,
    max_memory: Memory | None = None,
    no_split_module_classes: Any = None,
    offload_folder: PathLike | None = None,
    offload_buffers: bool = False,
    dtype: torch.dtype | str | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> nn.Module:
    """The weights for "disk" stay in the checkpoint's safetensors files, and are read there."""
    if broadcast_from_rank0:
        raise refusal("Loading with broadcast_from_rank0")
    options = {"no_split_module_classes": no_split_module_classes, "dtype": dtype}
    places = _resolve(model, device_map, max_memory, offload_buffers, **options)
    index = _load(
        model,
        checkpoint,
        places,
        offload_folder,
        as_dtype(dtype),
        offload_buffers=offload_buffers,
        strict=strict,
        in_float32=[],
        copies_to_folder=False,
    )
    if places is not None:
        dispatch_model(
            model,
            places,
            offload_dir=offload_folder,
            offload_index=index,
            offload_buffers=offload_buffers,
            skip_keys=skip_keys,
            preload_module_classes=preload_module_classes,
            force_hooks=force_hooks,
        )
    return model
