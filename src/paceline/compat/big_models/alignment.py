"""The hook that brings a module's inputs and weights to the device on which it runs."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.modules import is_persistent
from paceline.compat.big_models import on_demand, placement, prefetch, ties
from paceline.compat.big_models.hooks import Arguments, CpuOffload, ModelHook, hooks_of
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils.structures import find_device, send_to_device
from paceline.tensors.device import to_device
from paceline.tensors.nested import listed, map_tensors

# These are never called, so the module around them looks after their weights.
CONTAINERS = (nn.ParameterList, nn.ParameterDict)

_META = torch.device("meta")
_swapping = threading.RLock()  # Threads may run one model at once. A hook's own would not pickle.


def _unlock() -> None:
    global _swapping
    _swapping = threading.RLock()


os.register_at_fork(after_in_child=_unlock)


def own_tensors(module: nn.Module, recurse: bool = False) -> dict[str, Tensor]:
    """The parameters and buffers that a hook on this module looks after, under all their names."""
    slots = {**module._parameters, **module._buffers}
    found = {name: tensor for name, tensor in slots.items() if tensor is not None}
    for key, child in module._modules.items():
        if child is not None and (recurse or isinstance(child, CONTAINERS)):
            found |= {f"{key}.{name}": one for name, one in own_tensors(child, recurse).items()}
    return found


def can_offload(module: nn.Module, name: str, offload_buffers: bool) -> bool:
    """A buffer that is not persistent is in no checkpoint, so it always stays."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    return key in owner._parameters or (offload_buffers and is_persistent(owner, key))


def refuse_bitsandbytes(name: str, tensor: Tensor) -> None:
    """Their scales lie beside the elements, and would be left behind."""
    if type(tensor).__module__.startswith("bitsandbytes"):
        raise refusal(f"Offloading {name}, a bitsandbytes weight,", "Keep its module on a GPU.")


def _uncompiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, but without importing the compiler until it is used."""

    @functools.wraps(method)
    def call(*args: Any) -> Any:
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(*args)

    return call


class AlignDevicesHook(ModelHook):
    """Sends the inputs to `execution_device`, and with `io_same_device` the output back.

    With `offload`, the weights are on the meta device between calls, and come from `weights_map`.
    One that `weights_map` lacks stays.
    `place_submodules` extends the hook to the weights of the modules inside.
    """

    def __init__(
        self,
        execution_device: Any = None,
        offload: bool = False,
        io_same_device: bool = False,
        weights_map: Mapping[str, Tensor] | None = None,
        offload_buffers: bool = False,
        place_submodules: bool = False,
        skip_keys: str | list[str] | None = None,
        tied_params_map: placement.TiedCopies | None = None,
    ) -> None:
        # peft and transformers rebuild a hook from the attributes that are named like arguments.
        self.execution_device = execution_device
        self.offload = offload
        self.io_same_device = io_same_device
        self.weights_map = weights_map
        self.offload_buffers = offload_buffers
        self.place_submodules = place_submodules
        self.skip_keys = skip_keys
        self.tied_params_map = tied_params_map
        self.input_device: torch.device | None = None
        self.original_devices: dict[str, torch.device] = {}  # Of the weights that it offloads.
        self._emptied: dict[str, Tensor] = {}  # Their meta tensors, while the values are in.
        self._users = 0

    def __repr__(self) -> str:
        names = "execution_device offload io_same_device offload_buffers place_submodules skip_keys"
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names.split())
        return f"{type(self).__name__}({settings})"

    def init_hook(self, module: nn.Module) -> nn.Module:
        tensors = own_tensors(module, self.place_submodules)
        if self.offload:
            self._start_offloading(module, tensors)
        for tensor, names in ties.names_by_tensor(tensors.items()):
            if self.offload and names[0] in self.original_devices:
                placement.set_module_tensor_to_device(module, names[0], _META)
            elif self.execution_device is not None and not (self.offload and tensor.is_meta):
                device, copies = self.execution_device, self.tied_params_map
                placement.set_module_tensor_to_device(
                    module, names[0], device, tied_params_map=copies
                )
            for name in names[1:]:
                placement.put(module, name, placement.tensor_at(module, names[0]))
        return module

    def _start_offloading(self, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        if self.execution_device is None:  # It runs where it is.
            places = (one.device for one in tensors.values() if not one.is_meta)
            self.execution_device = next(places, None if not tensors else torch.device("cpu"))
        leaving = {n: t for n, t in tensors.items() if can_offload(module, n, self.offload_buffers)}
        for name, tensor in leaving.items():
            refuse_bitsandbytes(name, tensor)
        weights = self.weights_map
        if weights is None:
            weights = {name: one.detach().cpu() for name, one in leaving.items() if not one.is_meta}
        if missing := [name for name in leaving if name not in weights and leaving[name].is_meta]:
            raise ValueError(
                f"The {type(module).__name__}'s {listed(missing)} cannot be offloaded, as there "
                "would be no values to bring back. Put them in weights_map."
            )
        self.weights_map = weights
        self.original_devices = {n: tensor.device for n, tensor in leaving.items() if n in weights}
        module._parameters = watched = on_demand.Parameters(module._parameters)
        watched.source = self

    def stand_in(self, name: str, empty: Tensor) -> Tensor:
        if name not in self.original_devices:
            return empty
        device = self.execution_device
        return on_demand.OnDemand.of(empty, lambda: self.read(name).to(device, empty.dtype))

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        if self.io_same_device and (args or kwargs):  # diffusers also calls it in mid-forward.
            self.input_device = find_device([args, kwargs])
        if self.execution_device is not None:
            args = _sent(args, self.execution_device, None)
            kwargs = _sent(kwargs, self.execution_device, self.skip_keys)
        if self.offload:
            self.onload(module, self.execution_device)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        if self.offload:
            self.release(module)
        if self.io_same_device and self.input_device is not None:
            output = _sent(output, self.input_device, self.skip_keys)
        return output

    def _forward_failed(self, module: nn.Module) -> None:
        if self.offload:
            self.release(module)

    def detach_hook(self, module: nn.Module) -> nn.Module:
        """Each weight goes back where it was. One that had no values stays without."""
        self.forget(module)
        origins = {name: at for name, at in self.original_devices.items() if at != _META}
        for old, names in self._groups(module):
            if names[0] in origins:
                new = placement.replacement(names[0], old, origins[names[0]], self.read(names[0]))
                for name in names:
                    placement.put(module, name, new)
        return module

    def forget(self, module: nn.Module) -> None:
        """Leave the module with plain meta tensors."""
        self._empty(module)
        if isinstance(module._parameters, on_demand.Parameters):
            module._parameters = dict(module._parameters.items())

    def read(self, name: str) -> Tensor:
        assert self.weights_map is not None
        return self.weights_map[name]

    def _groups(self, module: nn.Module) -> list[tuple[Tensor, list[str]]]:
        """Each offloaded weight's present tensor, with its names."""
        named = ((name, placement.tensor_at(module, name)) for name in self.original_devices)
        return ties.names_by_tensor(named)

    def bytes_ahead(self, module: nn.Module) -> int:
        if not self.offload or self._is_read_in_part(module):
            return 0
        return sum(old.numel() * old.element_size() for old, _ in self._groups(module))

    def _is_read_in_part(self, module: nn.Module) -> bool:
        """A look-up on the CPU reads only its own rows from the file."""
        return isinstance(module, nn.Embedding) and _exact(self.execution_device).type == "cpu"

    def fetch(self, module: nn.Module) -> prefetch.Weights:
        device, groups = torch.device(self.execution_device), self._groups(module)
        if self._is_read_in_part(module):
            return {names[0]: self.read(names[0]) for _, names in groups}
        return {
            names[0]: prefetch.staged(self.read(names[0]), old.dtype, device)
            for old, names in groups
        }

    @_uncompiled
    def onload(self, module: nn.Module, device: Any) -> None:
        """Put the weights into the module, until as many calls of `release` have followed."""
        with _swapping:
            if not self._users:
                self._fill(module, _exact(device))
            self._users += 1

    def _fill(self, module: nn.Module, device: torch.device) -> None:
        running = prefetch.current_pass()
        is_expected = running is not None and device == _exact(self.execution_device)
        fetched = running.take(module, self) if running and is_expected else {}
        filled: dict[str, Tensor] = {}
        for old, names in self._groups(module):
            if not old.is_meta:
                continue  # Something has put values there, as `to_empty` or an assignment does.
            name = names[0]
            value = to_device(fetched[name], device) if name in fetched else self.read(name)
            new = placement.replacement(name, old, device, value)
            if new.requires_grad and torch.is_grad_enabled():
                new.register_post_accumulate_grad_hook(_warn_of_lost_gradient)
            filled |= dict.fromkeys(names, new)
        for name, new in filled.items():  # Only now, so that an error leaves none behind.
            self._emptied[name] = placement.tensor_at(module, name)
            placement.put(module, name, new)

    @_uncompiled
    def release(self, module: nn.Module) -> None:
        with _swapping:
            self._users -= 1
            if self._users <= 0:
                self._empty(module)
        if (running := prefetch.current_pass()) is not None:
            running.leave(_exact(self.execution_device))

    def _empty(self, module: nn.Module) -> None:
        for name, empty in self._emptied.items():
            placement.put(module, name, empty)
        self._emptied, self._users = {}, 0


def _warn_of_lost_gradient(weight: Tensor) -> None:
    warnings.warn(
        "An offloaded weight got a gradient, which is dropped with it: such weights do not train. "
        "Freeze them with requires_grad_(False), or shard the model with FSDP instead.",
        stacklevel=1,
    )


def _exact(device: Any) -> torch.device:
    """With its index, as a tensor's own device has."""
    found = torch.device(device)
    is_exact = found.index is not None or found.type in ("cpu", "meta")
    return found if is_exact else torch.empty(0, device=found).device


def _sent(value: Any, device: Any, skip_keys: str | list[str] | None) -> Any:
    """`value` itself if it is there already, so that a module may still add to a caller's list."""
    device, elsewhere = _exact(device), []

    def look(part: Any) -> Any:
        if not isinstance(part, Tensor) or part.device != device:
            elsewhere.append(part)
        return part

    map_tensors(look, value)
    return send_to_device(value, device, skip_keys=skip_keys) if elsewhere else value


def offloading_hook(module: nn.Module) -> AlignDevicesHook | None:
    hooks = (hook for hook in hooks_of(module) if isinstance(hook, AlignDevicesHook))
    return next((hook for hook in hooks if hook.offload), None)


def is_spread(model: nn.Module) -> bool:
    """Whether hooks offload its weights, or run it on several devices. Then nothing may move it."""
    hooks = [hook for module in model.modules() for hook in hooks_of(module)]
    aligning = [hook for hook in hooks if isinstance(hook, AlignDevicesHook)]
    devices = {_exact(one.execution_device) for one in aligning if one.execution_device is not None}
    offloads = any(hook.offload for hook in aligning)
    return offloads or len(devices) > 1 or any(isinstance(hook, CpuOffload) for hook in hooks)


def has_offloaded_params(module: nn.Module) -> bool:
    """Whether the module's own hook offloads. It does not look at the modules inside."""
    return offloading_hook(module) is not None


@contextlib.contextmanager
def align_module_device(module: nn.Module, execution_device: Any = None) -> Iterator[None]:
    """During the block the module's own parameters have values, on `execution_device` if given."""
    with contextlib.ExitStack() as stack:
        if (hook := offloading_hook(module)) is not None:
            device = hook.execution_device if execution_device is None else execution_device
            hook.onload(module, device)
            stack.callback(hook.release, module)
        if execution_device is not None:
            for name, old in list(module.named_parameters(recurse=False)):
                new = placement.replacement(name, old, execution_device)
                if new is not old:
                    placement.put(module, name, new)
                    stack.callback(_put_back, module, name, old)
        yield


def _put_back(module: nn.Module, name: str, old: Tensor) -> None:
    """With whatever the block has made of its values, in the object that an optimizer may hold."""
    new = placement.tensor_at(module, name)
    if not new.is_meta:
        old.data = new.detach().to(old.device)
    placement.put(module, name, old)


def offloaded_weights(model: nn.Module) -> Iterator[tuple[str, AlignDevicesHook, str]]:
    """For each: its name in the model, its hook, and its name in that hook."""
    for path, module in model.named_modules(remove_duplicate=False):
        if (hook := offloading_hook(module)) is not None:
            for name in hook.original_devices:
                yield f"{path}.{name}" if path else name, hook, name


def get_state_dict_offloaded_model(model: nn.Module) -> dict[str, Any]:
    """`state_dict()` with all its values, on the CPU. Those on disk are views of their files."""
    put_aside, values = {}, {}
    try:
        # Into the model, since its `state_dict` may rename them.
        for path, hook, name in offloaded_weights(model):
            if (old := placement.tensor_at(model, path)).is_meta:
                if id(old) not in values:
                    values[id(old)] = placement.replacement(path, old, "cpu", hook.read(name))
                put_aside[path] = old
                placement.put(model, path, values[id(old)])
        state = model.state_dict()
    finally:
        for path, old in put_aside.items():
            placement.put(model, path, old)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise RuntimeError(
            f"{listed(empty)} are on the meta device and not offloaded, so they have no values. "
            "Load the model's weights first."
        )
    on_cpu: dict[object, Tensor] = {}  # Tied weights stay one tensor.
    for name, tensor in tensors.items():
        if not tensor.is_cpu:
            key = (tensor.device, tensor.data_ptr() or name, tensor.shape, tensor.stride())
            state[name] = on_cpu[key] = on_cpu[key] if key in on_cpu else tensor.cpu()
    return state


def get_state_dict_from_offload(
    module: nn.Module,
    module_name: str,
    state_dict: dict[str, Any],
    device_to_put_offload: Any = "cpu",
) -> dict[str, Any]:
    """Fill in the module's entries of `state_dict`. `module_name` is one of their keys."""
    path = module_name.rpartition(".")[0]
    with align_module_device(
        module, device_to_put_offload if has_offloaded_params(module) else None
    ):
        for name, value in module.state_dict().items():
            if (key := f"{path}.{name}" if path else name) in state_dict:
                state_dict[key] = value
    return state_dict


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    """With values, where `state_dict` would give an offloaded weight's empty stand-in."""
    is_offloaded = any(map(has_offloaded_params, model.modules()))
    return get_state_dict_offloaded_model(model) if is_offloaded else model.state_dict()
