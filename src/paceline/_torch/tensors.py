"""What lies under a tensor."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T", bound=Tensor)


def local(tensor: Tensor) -> Tensor:
    """A DTensor's own shard, outside autograd; any other tensor as it is."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


def take_contents(tensor: Tensor, other: Tensor) -> None:
    """`data = other`, which torch refuses for a tensor on the meta device. `other` is spoilt."""
    torch._C._swap_tensor_impl(tensor, other)


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one memory. Unlike the address, it tells empty tensors apart."""
    return int(tensor.untyped_storage()._cdata)


def parameter_like(parameter: nn.Parameter, data: Tensor) -> nn.Parameter:
    """Of the same class and attributes, without calling a subclass's constructor."""
    made = Tensor._make_subclass(type(parameter), data.detach(), parameter.requires_grad)
    vars(made).update(vars(parameter))
    return made


def is_bad_fork(device_module: ModuleType) -> bool:
    return bool(device_module._is_in_bad_fork())


def without_memory(kind: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor of a subclass whose `__torch_dispatch__` serves every operator."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def map_operands(kind: type[T], change: Callable[[T], Any], operands: Any) -> Any:
    return tree_map_only(kind, change, operands)


def operands_of(operands: Any) -> list[Any]:
    """All that lies in nested tuples, lists and dicts."""
    return tree_leaves(operands)


def written_operands(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator changes in place."""
    written = [
        args[at] if at < len(args) else kwargs.get(one.name)
        for at, one in enumerate(op._schema.arguments)
        if one.alias_info and one.alias_info.is_write
    ]
    return tree_leaves(written)
