"""Summing gradients in 16 bits, which halves what float32 ones send."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import nn

from paceline.group.transport import AllReduceBuffer, Transport, Wait

Compression = Literal["bf16", "fp16"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_WIDER = (torch.float32, torch.float64)


def check_compressible(compression: Compression, model: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if dtypes and dtypes.isdisjoint(_WIDER):
        raise ValueError(
            f"compression={compression!r} narrows float32 and float64 gradients, but this model's "
            f"are {' and '.join(sorted(map(str, dtypes)))}. Leave it out."
        )


def allocate_compressed(
    transport: Transport, compression: Compression, count: int, dtype: torch.dtype
) -> AllReduceBuffer:
    """Each process's gradient is already its part of a mean, so the sum needs no extra range."""
    if dtype not in _WIDER:
        return transport.allocate(count, dtype)
    sent = transport.allocate(count, DTYPES[compression])
    tensor = torch.zeros_like(sent.tensor, dtype=dtype)

    def start(begin: Callable[[], Wait]) -> Wait:
        sent.tensor.copy_(tensor)
        wait = begin()

        def finish() -> None:
            wait()
            tensor.copy_(sent.tensor)

        return finish

    return AllReduceBuffer(
        tensor, lambda: start(sent.start_sum), lambda: start(sent.start_last_sum)
    )
