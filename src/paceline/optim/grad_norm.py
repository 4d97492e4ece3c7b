"""The norm of a whole model's gradient, however it is spread over the ranks."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.group import Communicator
from paceline.optim.gradients import HALF
from paceline.tensors.device import Number, is_readable, widest_float

_LONGEST_SUM = 1 << 18


class LocalGradients(NamedTuple):
    """Plain tensors on one device, whose values `copies` ranks hold alike."""

    tensors: list[Tensor]
    copies: int


def global_norm(parts: Sequence[LocalGradients], comm: Communicator, sharded: bool) -> Number:
    """The same on every rank, and not finite if any part is not. A tensor on an accelerator.

    Every rank calls it. Gradients that are not `sharded` need no sum, but the user may have edited
    them, and not alike on all ranks. Then the largest norm counts.
    """
    square = sum(_squared_norm(some) / (copies if sharded else 1) for some, copies in parts if some)
    if comm.size == 1:
        return square.sqrt() if isinstance(square, Tensor) else math.sqrt(square)
    if comm.device.type == "cpu":
        message = torch.tensor([square, 1], dtype=torch.float64, device="cpu")
    else:  # Kernels, where `tensor` would be a copy that waits for the stream.
        message = torch.ones(2, dtype=widest_float(comm.device), device=comm.device)
        message[0].mul_(square)
    if not sharded:  # A maximum keeps or drops a NaN by its rank.
        message.nan_to_num_(math.inf, math.inf)
    comm.tensors.all_reduce(message, "sum" if sharded else "max")
    if is_readable(message):
        return math.sqrt(message.tolist()[0])
    total, ranks = message  # An aborted sum leaves a finite part, so the ranks were counted too.
    return (torch.where(ranks == comm.size, total, math.nan) if sharded else total).sqrt()


def ordered_norm(gradients: Iterable[tuple[int, Tensor]], slots: int, comm: Communicator) -> Number:
    """As `global_norm`, and with the same bits wherever the gradients are. Infinite, never NaN.

    Each is measured whole, by any ranks, and has a slot. The slots are added in one way.
    """
    squares = torch.zeros(slots + comm.size, dtype=torch.float64, device=comm.device)
    squares[slots + comm.rank].fill_(1)  # An aborted collective leaves the others' at 0.
    for slot, gradient in gradients:
        squares[slot].add_(_squared_norm([gradient.reshape(-1)]))
    comm.tensors.all_reduce(squares.nan_to_num_(math.inf, math.inf), "max")
    norm = torch.where(squares[slots:].all(), squares[:slots].sum().sqrt(), math.inf)
    return norm.item() if is_readable(norm) else norm


def cpu_norm(gradients: list[Tensor]) -> float:
    return math.sqrt(_squared_norm(gradients))


def _squared_norm(gradients: list[Tensor]) -> Number:
    if is_readable(gradients[0]):
        return sum(map(_squared_on_cpu, gradients), 0.0)
    half = all(gradient.dtype in HALF for gradient in gradients)
    norms = torch._foreach_norm(gradients, 2, dtype=torch.float32 if half else None)
    return torch.stack(norms).to(widest_float(gradients[0].device)).square().sum()


def _squared_on_cpu(gradient: Tensor) -> float:
    if gradient.dtype in HALF or gradient.is_complex():
        wider = torch.promote_types(gradient.dtype, torch.float32)
        length = torch.linalg.vector_norm(gradient, dtype=wider).item()
        return float(length * length)
    flat = gradient.reshape(-1)
    # Several times as fast as torch's norm. A long sum in float32 would lose digits.
    parts = flat.split(_LONGEST_SUM) if flat.numel() > _LONGEST_SUM else (flat,)
    return sum(part.dot(part).item() for part in parts)
