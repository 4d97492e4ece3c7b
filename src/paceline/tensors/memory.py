"""How tensors lie in memory."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory; every back end can send that, whatever the dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills its memory without gaps, in any order of axes."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def may_overlap(tensor: Tensor) -> bool:
    """Whether two of its elements may lie in one place, as in an expanded tensor."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def bundles(tensors: Iterable[T], most_bytes: float) -> Iterator[list[T]]:
    bundle: list[T] = []
    size = 0
    for tensor in tensors:
        if tensor.layout is not torch.strided or not tensor.numel():
            continue
        if bundle and size + tensor.nbytes > most_bytes:
            yield bundle
            bundle, size = [], 0
        bundle.append(tensor)
        size += tensor.nbytes
    if bundle:
        yield bundle
