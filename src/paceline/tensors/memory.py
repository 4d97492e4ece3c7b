"""How tensors lie in memory."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory; every back end can send that, whatever the dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills its memory without gaps, in any order of axes."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def bundles(tensors: Iterable[Tensor], most_bytes: float) -> Iterator[list[Tensor]]:
    bundle: list[Tensor] = []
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
