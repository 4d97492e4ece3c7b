"""Functions over the tensors in nested lists, tuples and mappings. None of them communicates."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.tensors.nested import map_tensors, refill


@dataclass
class TensorInformation:
    shape: torch.Size
    dtype: torch.dtype


def is_tensor_information(tensor_info: Any) -> bool:
    return isinstance(tensor_info, TensorInformation)


def is_torch_tensor(tensor: Any) -> bool:
    return isinstance(tensor, Tensor)


def is_namedtuple(data: Any) -> bool:
    return isinstance(data, tuple) and hasattr(data, "_fields")


def honor_type(obj: Any, generator: Iterable[Any]) -> Any:
    """A list or tuple of `obj`'s own type."""
    return type(obj)(*generator) if is_namedtuple(obj) else type(obj)(generator)


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = is_torch_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    def visit(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return honor_type(value, [visit(item) for item in value])
        if isinstance(value, Mapping):
            return refill(value, {key: visit(item) for key, item in value.items()})
        if test_type(value):
            return func(value, *args, **kwargs)
        if error_on_other_type:
            raise TypeError(
                f"Found a {type(value).__name__} where only tensors, and lists, tuples and dicts "
                "of them, are allowed."
            )
        return value

    return visit(data)


def leaves(data: Any) -> list[Any]:
    """Everything that is no list, tuple or mapping, in the order of `recursively_apply`."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        return [leaf for item in data for leaf in leaves(item)]
    return [data]


def tensors_in(data: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(data) if isinstance(leaf, Tensor)]


def send_to_device(
    tensor: Any, device: Any, non_blocking: bool = False, skip_keys: Any = None
) -> Any:
    """Move everything that has a `to` method, apart from the values under `skip_keys`."""
    skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys or []
    send = functools.partial(
        send_to_device, device=device, non_blocking=non_blocking, skip_keys=skipped
    )
    if skipped and isinstance(tensor, Mapping):
        moved = {key: item if key in skipped else send(item) for key, item in tensor.items()}
        return refill(tensor, moved)
    if skipped and type(tensor) in (list, tuple):
        return honor_type(tensor, map(send, tensor))

    def move(part: Any) -> Any:
        is_tensor = isinstance(part, Tensor)
        return part.to(device, non_blocking=non_blocking) if is_tensor else part.to(device)

    return map_tensors(move, tensor)


def find_batch_size(data: Any) -> int:
    """The length of the first tensor."""
    found = tensors_in(data)
    if not found:
        raise TypeError(f"A {type(data).__name__} without tensors does not tell its batch size.")
    return len(found[0])


def ignorant_find_batch_size(data: Any) -> int | None:
    """As `find_batch_size`, but None where that would raise."""
    found = tensors_in(data)
    return len(found[0]) if found and found[0].ndim else None


def get_shape(data: Any) -> Any:
    return recursively_apply(lambda tensor: list(tensor.shape), data)


def get_data_structure(data: Any) -> Any:
    """`data` with a `TensorInformation` for each tensor."""
    return recursively_apply(lambda tensor: TensorInformation(tensor.shape, tensor.dtype), data)


def initialize_tensors(data_structure: Any) -> Any:
    """The other way round: with an unfilled tensor for each `TensorInformation`."""

    def allocate(wanted: TensorInformation) -> Tensor:
        return torch.empty(wanted.shape, dtype=wanted.dtype)

    return recursively_apply(allocate, data_structure, test_type=is_tensor_information)


def find_device(data: Any) -> torch.device | None:
    return next((tensor.device for tensor in tensors_in(data)), None)


def listify(data: Any) -> Any:
    return recursively_apply(Tensor.tolist, data)


def slice_tensors(
    data: Any,
    tensor_slice: slice,
    process_index: int | None = None,
    num_processes: int | None = None,
) -> Any:
    return recursively_apply(lambda tensor: tensor[tensor_slice], data)


def pad_input_tensors(tensor: Any, batch_size: int, num_processes: int, dim: int = 0) -> Any:
    """Repeat each tensor's last sample until the processes can have equally many."""
    if batch_size < 1 or num_processes < 1:
        raise ValueError(
            f"batch_size={batch_size} and num_processes={num_processes}: both must be at least 1."
        )
    missing = -batch_size % num_processes

    def pad(value: Tensor) -> Tensor:
        if value.shape[dim] != batch_size:
            raise ValueError(
                f"A tensor of shape {tuple(value.shape)} does not have batch_size={batch_size} "
                f"samples along dim={dim}. Pass only the batched tensors."
            )
        return torch.cat([value, *[value.narrow(dim, batch_size - 1, 1)] * missing], dim)

    return recursively_apply(pad, tensor, error_on_other_type=True)


def concatenate(data: Sequence[Any], dim: int = 0) -> Any:
    """Join structures of one shape, tensor by tensor."""
    first = data[0]
    if isinstance(first, list | tuple):
        return honor_type(first, (concatenate(items, dim) for items in zip(*data, strict=True)))
    if isinstance(first, Mapping):
        return refill(first, {key: concatenate([item[key] for item in data], dim) for key in first})
    if not isinstance(first, Tensor):
        if len(data) == 1:
            return first
        raise TypeError(f"Only tensors can be concatenated, not a {type(first).__name__}.")
    return torch.cat(list(data), dim)


def convert_to_fp32(tensor: Any) -> Any:
    """With every half-precision tensor in float32."""

    def is_half(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)

    return recursively_apply(Tensor.float, tensor, test_type=is_half)
