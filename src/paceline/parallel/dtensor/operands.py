"""The tensors among an operator's arguments, and how each is spread over the ranks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from paceline._torch.dtensor import rewrap
from paceline._torch.tensors import local
from paceline.tensors.sharded import fill, parts_of


def shard_of(whole: Tensor, like: DTensor) -> Tensor:
    """What this rank would hold of `whole`, were it sharded as `like`. It may be a view."""
    places = [place for _, place in parts_of(like)]
    if len(places) == 1:
        return whole[places[0]]
    share = rewrap(DTensor, whole.new_empty(local(like).shape), like)
    fill(share, whole)
    return local(share)


def is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def spans_batches(tensor: DTensor) -> bool:
    """Whether ranks with different batches hold its parts."""
    return "shard" in (tensor.device_mesh.mesh_dim_names or ())


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor) and not is_replicated(value)


def is_alike(value: Any, lead: DTensor) -> bool:
    return value is lead or (
        isinstance(value, DTensor)
        and (value.shape, value.placements) == (lead.shape, lead.placements)
        and value.device_mesh == lead.device_mesh
    )


def is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def tensors_in(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from (one for one in value if isinstance(one, Tensor))
        elif isinstance(value, Tensor):
            yield value


def for_each_tensor(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`change` for each tensor in an operator's argument or result."""
    # A closure that called itself would be a cycle, and keep the operands until a collection.
    return functools.partial(_changed, change)


def _changed(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_changed(change, one) for one in value)
    return change(value) if isinstance(value, Tensor) else value
