"""Making a model run by its device map."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.checkpoint.format.values import dtype_name
from paceline.compat.big_models import alignment, attaching, hooks, offloaded, placement, ties
from paceline.compat.big_models.alignment import AlignDevicesHook
from paceline.compat.big_models.device_maps import DeviceMap, check_device_map, place_of
from paceline.compat.big_models.offloaded import Index, OffloadedWeightsLoader, PathLike
from paceline.compat.big_models.sizes import lineage
from paceline.tensors.nested import listed


class _Placing(NamedTuple):
    """What becomes of one module that gets a hook."""

    name: str
    module: nn.Module
    device: Any  # Where it runs.
    is_whole: bool
    tensors: list[str]  # Those that its hook looks after, by their names in the model.
    offloaded: list[str]


class _Sources:
    """Finds each weight's values, and collects those that are offloaded."""

    def __init__(
        self,
        model: nn.Module,
        state_dict: Mapping[str, Tensor] | None,
        folder: PathLike | None,
        index: Mapping[str, Any] | None,
    ) -> None:
        self.groups = ties.names_by_tensor(alignment.own_tensors(model, recurse=True).items())
        self._folder, self._in_folder = folder, offloaded.read_offload_index(folder)
        # The folder stands for a model that lacks its values. Otherwise it is an earlier run's.
        empty = (name for tensor, names in self.groups if tensor.is_meta for name in names)
        if index is None and any(name in self._in_folder for name in empty):
            index = self._in_folder
        self._given = OffloadedWeightsLoader(state_dict or {}, folder, index or {})
        self._in_memory: dict[str, Tensor] = {}
        self._on_disk: Index = {}
        self._written: Index = {}
        self._replaced: list[str] = []

    def given_as(self, names: list[str]) -> str | None:
        """The name under which the caller has supplied a weight's values."""
        return next((name for name in names if name in self._given), None)

    def value(self, name: str) -> Tensor:
        return self._given[name] if name in self._given.state_dict else self._given[name].clone()

    def offload(self, tensor: Tensor, names: list[str], leaving: list[str], to_disk: bool) -> None:
        """`names` are all of the tensor's, and `leaving` those under which it is offloaded."""
        source = self.given_as([*leaving, *names])
        if source is not None and source not in self._given.state_dict:
            entry = {"weight_name": source, **self._given.index[source]}
            self._on_disk |= dict.fromkeys(leaving, entry)
        elif source is None and to_disk and self._folder is not None:
            entry = {"weight_name": leaving[0], **self._write(tensor, leaving[0], self._folder)}
            self._on_disk |= dict.fromkeys(leaving, entry)
        else:
            value = tensor.detach().cpu() if source is None else self._given[source]
            self._in_memory |= dict.fromkeys(leaving, value)

    def _write(self, tensor: Tensor, name: str, folder: PathLike) -> Any:
        entry = self._in_folder.get(name, {})
        path = offloaded.weight_path(folder, name)
        if "shape" in entry and path.exists():
            like = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
            if entry == like and path.stat().st_size == tensor.nbytes:
                there = offloaded.raw_bytes(offloaded.load_offloaded_weight(path, entry))
                if torch.equal(there, offloaded.raw_bytes(tensor)):
                    return entry
            self._replaced.append(name)
        offloaded.offload_weight(tensor, name, folder, self._written)
        return self._written[name]

    def finish(self) -> OffloadedWeightsLoader:
        if self._folder is not None:
            offloaded.save_offload_index(self._written, self._folder)
        if self._replaced:
            warnings.warn(
                f"{self._folder} held other values for {listed(self._replaced)}, and now holds the "
                "model's. To run on a folder's weights, build the model in init_empty_weights().",
                stacklevel=4,
            )
        return OffloadedWeightsLoader(self._in_memory, self._folder, self._on_disk)


def _plan(
    model: nn.Module,
    device_map: DeviceMap,
    main: Any,
    away: tuple[str, ...],
    offload_buffers: bool,
    preload_module_classes: list[str] | None,
) -> list[_Placing]:
    """The modules whose place is in `away` are offloaded, and run on `main`."""
    plan = []
    for name, module, is_whole in attaching.hookable(model, preload_module_classes):
        own = [f"{name}.{key}" if name else key for key in alignment.own_tensors(module, is_whole)]
        places = [place_of(key, device_map) for key in own or [name]]
        places = [place for place in places if place is not None]
        if name and not (places and (name in device_map or attaching.has_tensors(module))):
            continue
        if name and not own and type(module).forward is nn.Module.forward:
            continue  # A ModuleList is never called.
        device = next((place for place in places if place not in away), main)
        leaving = [key for key in own if place_of(key, device_map) in away]
        leaving = [key for key in leaving if alignment.can_offload(model, key, offload_buffers)]
        plan.append(_Placing(name, module, device, is_whole, own if places else [], leaving))
    return plan


def _place(
    model: nn.Module, plan: list[_Placing], device_map: DeviceMap, sources: _Sources
) -> tuple[OffloadedWeightsLoader, dict[str, Tensor]]:
    """Store the offloaded weights. Gives them, and the tensors that stay, each on its device."""
    devices = {name: one.device for one in plan for name in one.tensors}
    away = {name for one in plan for name in one.offloaded}
    staying = {}
    for tensor, names in sources.groups:
        source = sources.given_as(names)
        copies: dict[torch.device, Tensor] = {}
        for name in (name for name in names if name in devices and name not in away):
            if (device := torch.device(devices[name])) not in copies:
                # diffusers writes an offloaded module's buffers to disk, and leaves them unfilled.
                is_unfilled = tensor.is_meta or place_of(name, device_map) == "disk"
                value = sources.value(source) if source and is_unfilled else None
                copies[device] = placement.replacement(name, tensor, device, value)
            staying[name] = copies[device]
        # A weight that is tied to one that stays on its device need not leave.
        for name in away.intersection(names):
            if (device := torch.device(devices[name])) in copies:
                staying[name] = copies[device]
        if leaving := [name for name in names if name in away and name not in staying]:
            alignment.refuse_bitsandbytes(leaving[0], tensor)
            to_disk = all(place_of(name, device_map) == "disk" for name in leaving)
            sources.offload(tensor, names, leaving, to_disk)
    return sources.finish(), staying


def _check_sources(
    plan: list[_Placing], device_map: DeviceMap, sources: _Sources, has_disk: bool
) -> None:
    placed = {name for one in plan if str(one.device) != "meta" for name in one.tensors}
    away = {name for one in plan for name in one.offloaded}
    own = [(tensor, names) for tensor, names in sources.groups if not sources.given_as(names)]
    if empty := [names[0] for tensor, names in own if tensor.is_meta and placed & set(names)]:
        raise ValueError(
            f"{listed(empty)} are on the meta device, and no state_dict, offload_dir or "
            "offload_index has their values. Load them first, as load_checkpoint_and_dispatch does."
        )
    to_write = [n for _, names in own for n in names if place_of(n, device_map) == "disk"]
    if not has_disk and away.intersection(to_write):
        raise ValueError(f"The device_map puts {listed(to_write)} on disk. Pass an offload_dir.")


def _add_hooks(
    model: nn.Module,
    plan: list[_Placing],
    device_map: DeviceMap,
    sources: _Sources,
    offload_buffers: bool,
    skip_keys: Any = None,
    moves_all_inputs: bool = True,
) -> None:
    weights, staying = _place(model, plan, device_map, sources)
    for name, tensor in staying.items():
        placement.put(model, name, tensor)
    divided = {outer for key in device_map if key for outer in list(lineage(key))[1:]}
    divided |= {outer for one in plan if one.offloaded for outer in lineage(one.name)}
    for one in plan:
        if not (moves_all_inputs or one.tensors) and "." in one.name:
            continue
        offloads = any(name not in staying for name in one.offloaded)
        # A child of the model has a hook in any case, so that a call of it alone is a pass.
        hook = AlignDevicesHook(
            one.device if moves_all_inputs or one.tensors else None,
            offload=offloads,
            io_same_device=not one.name,
            weights_map=attaching.weights_under(weights, one.name) if offloads else None,
            offload_buffers=offload_buffers,
            place_submodules=one.is_whole or (one.name in device_map and one.name not in divided),
            skip_keys=skip_keys,
        )
        others = hooks.hooks_of(one.module)
        hooks.add_hook_to_module(one.module, hook)
        if others:  # They come second, and so find the weights and inputs in place.
            vars(one.module)["_hf_hook"] = hooks.SequentialHook(hook, *others)
    for _, names in sources.groups:  # Each hook has made meta tensors of its own.
        empty = [name for name in names if placement.tensor_at(model, name).is_meta]
        for name in empty[1:]:
            placement.put(model, name, placement.tensor_at(model, empty[0]))


def _undo_dispatch(model: nn.Module) -> None:
    """Take an earlier dispatch's hooks off. The weights come back, those on disk as views."""
    values: dict[int, tuple[Tensor, Tensor]] = {}
    restored = {}
    for path, hook, name in alignment.offloaded_weights(model):
        if id(old := placement.tensor_at(model, path)) not in values:
            value = hook.read(name) if old.is_meta else None
            values[id(old)] = old, placement.replacement(path, old, "cpu", value)
        restored[path] = values[id(old)][1]
    for module in model.modules():
        if (offloading := alignment.offloading_hook(module)) is not None:
            offloading.forget(module)
        others = [one for one in hooks.hooks_of(module) if not isinstance(one, AlignDevicesHook)]
        if len(others) < len(hooks.hooks_of(module)):
            vars(module)["_hf_hook"] = hooks.SequentialHook(*others)
            if not others:
                hooks.remove_hook_from_module(module)
    hooks.remove_guards(model)
    for path, tensor in restored.items():
        placement.put(model, path, tensor)


def dispatch_model(
    model: Any,
    device_map: DeviceMap,
    main_device: Any = None,
    state_dict: Mapping[str, Tensor] | None = None,
    offload_dir: PathLike | None = None,
    offload_index: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    force_hooks: bool = False,
) -> Any:
    """Put each module in its place. The offloaded ones run on `main_device`.

    That is by default the map's first accelerator. Without one, "cpu" means a module that stays.
    """
    # transformers leaves those out of its map on purpose.
    if getattr(model, "_no_placement_params", None) is None:
        check_device_map(model, device_map)
    given, places = dict(device_map), list(dict.fromkeys(device_map.values()))
    if main_device is None:
        main_device = next((one for one in places if str(one) not in ("cpu", "disk")), "cpu")
    device_map = {key: "cpu" if str(place) == "cpu" else place for key, place in given.items()}
    needs_hooks = force_hooks or len(places) > 1 or "disk" in places
    away = ("cpu", "disk") if needs_hooks and str(main_device) != "cpu" else ("disk",)
    for place in {main_device, *places} - {"disk"}:
        _check_place(place)
    _undo_dispatch(model)
    sources = _Sources(model, state_dict, offload_dir, offload_index)
    has_values = not any(tensor.is_meta for tensor, _ in sources.groups)
    if not needs_hooks and has_values:
        model.to(*places)
    else:
        plan = _plan(model, device_map, main_device, away, offload_buffers, preload_module_classes)
        has_disk = offload_dir is not None or offload_index is not None
        _check_sources(plan, device_map, sources, has_disk)
        if needs_hooks:
            _add_hooks(model, plan, device_map, sources, offload_buffers, skip_keys)
            for name in hooks.GUARDED_MOVES:
                guarded = functools.partial(_guarded_move, model, name)
                functools.update_wrapper(guarded, getattr(model, name))
                vars(model).setdefault(name, guarded)
        else:
            for name, tensor in _place(model, plan, device_map, sources)[1].items():
                placement.put(model, name, tensor)
    model.hf_device_map = given
    return model


def _check_place(place: Any) -> None:
    try:
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"{place!r} is not a device of this machine ({error}). A place is an accelerator's "
            'index or name, "cpu" or "disk".'
        ) from None


def _guarded_move(model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """A change of dtype is harmless, but a move takes weights from where the hooks expect them."""
    target = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    if method != "to" or not (target is None or isinstance(target, torch.dtype)):
        if next(alignment.offloaded_weights(model), None) is not None:
            raise RuntimeError(
                f"This model has offloaded weights, so `{method}` cannot move it. Its hooks move "
                "the inputs for you. For other places, call dispatch_model again."
            )
        warnings.warn(
            "This model's hooks still send its inputs to the devices of its device_map. Call "
            "remove_hook_from_submodules before you move it.",
            stacklevel=2,
        )
    return getattr(type(model), method)(model, *args, **kwargs)


def _offload_all(
    model: nn.Module,
    place: str,
    device: Any,
    offload_buffers: bool,
    preload_module_classes: list[str] | None,
    state_dict: Mapping[str, Tensor] | None = None,
    folder: PathLike | None = None,
) -> nn.Module:
    _undo_dispatch(model)
    if device is None:
        device = next((one.device for one in model.parameters() if not one.is_meta), "cpu")
    _check_place(device)
    sources, device_map = _Sources(model, state_dict, folder, None), {"": place}
    plan = _plan(model, device_map, device, (place,), offload_buffers, preload_module_classes)
    _check_sources(plan, device_map, sources, has_disk=True)
    _add_hooks(model, plan, device_map, sources, offload_buffers, moves_all_inputs=False)
    return model


def cpu_offload(
    model: nn.Module,
    execution_device: Any = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: list[str] | None = None,
) -> nn.Module:
    """Keep the weights in the CPU's memory. Each is on `execution_device` while its module runs."""
    options = execution_device, offload_buffers, preload_module_classes
    return _offload_all(model, "cpu", *options, state_dict=state_dict)


def disk_offload(
    model: nn.Module,
    offload_dir: PathLike,
    execution_device: Any = None,
    offload_buffers: bool = False,
    preload_module_classes: list[str] | None = None,
) -> nn.Module:
    """As `cpu_offload`, but to a folder. A model on the meta device gets that folder's weights."""
    options = execution_device, offload_buffers, preload_module_classes
    return _offload_all(model, "disk", *options, folder=offload_dir)


def cpu_offload_with_hook(
    model: nn.Module,
    execution_device: Any = None,
    prev_module_hook: hooks.UserCpuOffloadHook | None = None,
) -> tuple[nn.Module, hooks.UserCpuOffloadHook]:
    """The model moves to the device when it is called, and back at the handle's `offload()`."""
    hook = hooks.CpuOffload(execution_device, prev_module_hook)
    hooks.add_hook_to_module(model, hook, append=True)
    return model, hooks.UserCpuOffloadHook(model, hook)
