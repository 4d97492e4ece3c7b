"""Building a model without memory, and moving or replacing its tensors one at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.modules import is_persistent
from paceline._torch.tensors import parameter_like
from paceline.compat.big_models.sizes import as_dtype
from paceline.compat.shim.unsupported import refusal

TiedCopies = dict[int, dict[Any, Tensor]]  # By a tied weight's address, then by device.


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


def normalize_device(device: Any) -> Any:
    """As it is, since torch itself takes an index to mean the machine's kind of accelerator."""
    return device


def check_device_same(first_device: torch.device, second_device: torch.device) -> bool:
    """A device without an index counts as the first of its kind."""
    first, second = torch.device(first_device), torch.device(second_device)
    return (first.type, first.index or 0) == (second.type, second.index or 0)


def get_non_persistent_buffers(
    module: nn.Module, recurse: bool = False, fqns: bool = False
) -> set[str]:
    """The buffers that `state_dict` leaves out. With `fqns`, under their full names."""
    owners = module.named_modules() if recurse else [("", module)]
    return {
        f"{path}.{name}" if fqns and path else name
        for path, owner in owners
        for name in owner._buffers
        if not is_persistent(owner, name)
    }


def slot_of(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a parameter or buffer, and its key there."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    for holder in (owner._parameters, owner._buffers):
        if holder.get(key) is not None:
            return holder, key
    raise ValueError(f"The {type(module).__name__} has no parameter or buffer named {name}.")


def tensor_at(module: nn.Module, name: str) -> Tensor:
    holder, key = slot_of(module, name)
    tensor: Tensor = dict.__getitem__(holder, key)  # Never what `on_demand` puts in its place.
    return tensor


def put(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Unlike `setattr`, it is not redirected by `init_empty_weights`."""
    holder, key = slot_of(module, name)
    holder[key] = tensor


def replacement(
    name: str,
    old: Tensor,
    device: Any,
    value: Tensor | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> Tensor:
    """What takes the place of `old`: a parameter for a parameter, and `old` if nothing changes."""
    if value is None and old.is_meta and torch.device(device).type != "meta":
        raise ValueError(f"{name} is on the meta device, so it needs a value.")
    if value is not None and value.shape != old.shape:
        raise ValueError(f"{name} has shape {tuple(old.shape)}, not {tuple(value.shape)}.")
    wanted = dtype if dtype is not None and old.is_floating_point() else old.dtype
    with torch.no_grad():
        data = (old if value is None else value).to(device, wanted, non_blocking)
    if data is old or not isinstance(old, nn.Parameter):
        return data
    if type(data) in (Tensor, nn.Parameter) and issubclass(type(old), nn.Parameter):
        return parameter_like(old, data)
    # A quantized weight keeps its class, and whatever its own `to` has made of its scales.
    return data if issubclass(type(data), nn.Parameter) else nn.Parameter(data, old.requires_grad)


def set_module_tensor_to_device(
    module: nn.Module,
    tensor_name: str,
    device: Any,
    value: Tensor | None = None,
    dtype: torch.dtype | str | None = None,
    fp16_statistics: Tensor | None = None,
    tied_params_map: TiedCopies | None = None,
    non_blocking: bool = False,
    clear_cache: bool = True,
) -> None:
    """Move or replace one parameter or buffer, one on the meta device too."""
    if fp16_statistics is not None:
        raise refusal("set_module_tensor_to_device with fp16_statistics")
    old = tensor_at(module, tensor_name)
    address = (old if value is None else value).data_ptr() if tied_params_map else 0
    copies = (tied_params_map or {}).get(address, {})
    if device not in copies:
        copies[device] = replacement(tensor_name, old, device, value, as_dtype(dtype), non_blocking)
    put(module, tensor_name, copies[device])
