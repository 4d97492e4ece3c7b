"""Dividing a tensor evenly among processes, and putting the shares together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.group.transport.base import Transport
from paceline.tensors.memory import is_dense
from paceline.tensors.sharded import ShardedValue

_ALIGNMENT = 16  # Elements. Fused optimizers are slower on a tensor that is not aligned.


@dataclass(frozen=True, slots=True)
class Share:
    """One process's range of a tensor's elements, in the order in which they lie in memory.

    Attributes:
        order: the tensor's axes, outermost in memory first.
        width: of every process's range. The last one's also takes what is left over.
    """

    shape: torch.Size
    order: tuple[int, ...]
    width: int
    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor, rank: int, size: int) -> "Share | None":
        """None where the tensor is too small to divide, or has gaps."""
        width = tensor.numel() // (size * _ALIGNMENT) * _ALIGNMENT
        if not width or not is_dense(tensor):
            return None
        order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        stop = tensor.numel() if rank == size - 1 else (rank + 1) * width
        return cls(tensor.shape, order, width, rank * width, stop)

    def flatten(self, whole: Tensor) -> Tensor:
        """A view of the tensor that was divided."""
        return whole.detach().permute(self.order).view(-1)

    def view(self, whole: Tensor) -> Tensor:
        return self.flatten(whole)[self.start : self.stop]

    def take(self, like: Tensor) -> Tensor:
        """The same elements of a tensor of this shape, with any strides. It may be a copy."""
        return like.detach().permute(self.order).reshape(-1)[self.start : self.stop]


class SavedShare(ShardedValue):
    """A share's values, as a checkpoint sees them: parts of a tensor of the whole shape."""

    def __init__(self, share: Share, values: Tensor) -> None:
        stored = ShardedValue.flat([share.shape[axis] for axis in share.order], share.start, values)
        back = [share.order.index(axis) for axis in range(len(share.order))]
        shards = [([at[axis] for axis in back], part.permute(back)) for at, part in stored.shards]
        super().__init__(share.shape, values.dtype, shards)
        self.share = share
        self.values = values

    def __setstate__(self, state: dict[str, Any]) -> None:
        SavedShare.__init__(self, state["share"], state["values"])  # The rest are views of these.


def exchange(transport: Transport, tensors: Sequence[Tensor], shares: Sequence[Share]) -> None:
    """Give every process every other's share of `tensors`, which have one dtype, in one message."""
    size = transport.size
    flats = [share.flatten(tensor) for tensor, share in zip(tensors, shares, strict=True)]
    # All send as much as the last process has, so that one copy puts a tensor's shares in place.
    sent = [
        flat[share.start : share.start + len(flat) - (size - 1) * share.width]
        for flat, share in zip(flats, shares, strict=True)
    ]
    message = torch.cat(sent) if len(sent) > 1 else sent[0]
    rows = transport.all_gather(message.view(torch.uint8)).view(message.dtype)
    columns = rows.split([len(part) for part in sent], dim=1)
    for flat, share, received in zip(flats, shares, columns, strict=True):
        even = size * share.width
        flat[:even].view(size, -1).copy_(received[:, : share.width])
        if even < len(flat):
            flat[even:].copy_(received[-1, share.width :])
