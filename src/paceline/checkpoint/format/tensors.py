"""Live tensors: which can be stored, and which are the same one."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from paceline._torch.tensors import local, storage_id
from paceline.checkpoint.format.values import Place, spell
from paceline.tensors.sharded import ShardedValue, is_dtensor


def is_sharded(value: object) -> bool:
    return isinstance(value, ShardedValue) or is_dtensor(value)


def is_raw(tensor: Tensor) -> bool:
    """Whether its memory is its elements' bytes, in order, on the CPU."""
    plain = type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())
    return plain and tensor.is_cpu and tensor.is_contiguous()


def identity(tensor: Tensor | ShardedValue) -> Hashable:
    """Equal for tied weights, which `state_dict()` returns as separate views of one memory."""
    if isinstance(tensor, ShardedValue):
        return id(tensor)
    part = _unwrapped(local(tensor))
    view = (part.storage_offset(), part.stride(), part.is_conj(), part.is_neg())
    return storage_id(part), view, tensor.shape, tensor.dtype, getattr(tensor, "placements", None)


def held(tensor: Tensor | ShardedValue, place: Place) -> ShardedValue:
    """This process's parts of a tensor, each a plain view of the live memory."""
    if isinstance(tensor, Tensor):
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{spell(place)} has no shape yet. Run the model once first.")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(
                f"{spell(place)} is a sparse, nested or quantized tensor, which a checkpoint "
                "cannot store. Have state_dict() return the dense tensors that it is made of."
            )
    try:
        sharded = ShardedValue.of(tensor)
    except ValueError as error:
        raise ValueError(f"{spell(place)}: {error}") from None
    if all(type(part) is Tensor and not part.is_meta for _, part in sharded.shards):
        return sharded
    shards = [(offsets, _unwrapped(part)) for offsets, part in sharded.shards]
    for _, part in shards:
        if part.is_meta:
            raise ValueError(
                f"{spell(place)} is on the meta device, and so has no memory. "
                "Call to_empty(device=...) on its module first."
            )
        if hasattr(part, "__tensor_flatten__"):
            raise TypeError(
                f"{spell(place)} is a {type(part).__name__}, which a checkpoint cannot store. "
                "Have state_dict() return the plain tensors that it is made of."
            )
    return ShardedValue(sharded.shape, sharded.dtype, shards)


def _unwrapped(tensor: Any) -> Tensor:
    """The inside of a subclass that only wraps one tensor, as torchao's float8 weights do."""
    while hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        alike = [one for one in inner if (one.shape, one.dtype) == (tensor.shape, tensor.dtype)]
        # Beside it there may be a cached scale, which is computed from it.
        if len(alike) != 1 or any(one.numel() > 1 for one in inner if one is not alike[0]):
            break
        tensor = alike[0]
    plain: Tensor = tensor
    return plain
