"""Collectives with a gradient.

Each backward pass is the exact adjoint. So the gradients, once summed over the members, are those
of the sum of all members' losses.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.group.communicator import Communicator
from paceline.tensors.memory import as_bytes


def all_to_all(
    comm: Communicator, what: str, rows: Tensor, sent: Sequence[int], coming: Sequence[int]
) -> Tensor:
    """Send each member its `sent` rows, in turn. Gives the `coming` rows, by sender."""
    received: Tensor = _AllToAll.apply(rows, comm, what, sent, coming)  # type: ignore[no-untyped-call]
    return received


def swap(
    comm: Communicator, what: str, parts: Sequence[Tensor], dim: int, sizes: Sequence[int]
) -> Tensor:
    """Send `parts[rank]` to that member, and join what comes along `dim`, where it has `sizes`."""
    own = parts[comm.rank]
    shapes = [(*own.shape[:dim], size, *own.shape[dim:][1:]) for size in sizes]
    message, coming = torch.cat([part.reshape(-1) for part in parts]), list(map(math.prod, shapes))
    received = all_to_all(comm, what, message, [part.numel() for part in parts], coming)
    return torch.cat(list(map(Tensor.view, received.split(coming), shapes)), dim)


def all_gather(
    comm: Communicator, what: str, part: Tensor, dim: int, sizes: Sequence[int]
) -> Tensor:
    """The members' parts, which have `sizes` along `dim`, joined there."""
    return swap(comm, what, [part] * comm.size, dim, sizes)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        comm: Communicator,
        what: str,
        sent: Sequence[int],
        coming: Sequence[int],
    ) -> Tensor:
        ctx.way_back = comm, f"the gradient of {what}", coming, sent
        width = math.prod(rows.shape[1:]) * rows.itemsize
        lengths = ([count * width for count in counts] for counts in (sent, coming))
        with comm.tracked(what):
            received = comm.tensors.all_to_all(as_bytes(rows.contiguous()), *lengths)
        # Not a view, which the caller could not change in place.
        return received.view(rows.dtype).view(sum(coming), *rows.shape[1:]).data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        comm, what, sent, coming = ctx.way_back
        return all_to_all(comm, what, gradient, sent, coming), None, None, None, None
