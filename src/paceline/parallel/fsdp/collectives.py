"""FSDP's collectives between CPUs, where gloo's own would copy or send everything twice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.group import Communicator
from paceline.group.transport import TorchTransport


def use_direct_collectives(unit: Any, comm: Communicator) -> None:
    """Every member calls it. They get a transport of their own, so that no call can meet one."""
    if comm.device.type != "cpu" or comm.size == 1:
        return
    context, name = comm.context, f"{comm.name}'s shards"
    if name not in (transports := context.recorder.collectives.counting):
        transports[name] = context.open_gloo(name, comm.ranks)
    unit.set_custom_all_gather(_AllGather(transports[name]))
    unit.set_custom_reduce_scatter(_ReduceScatter(transports[name]))


class _Collective:
    def __init__(self, transport: Any) -> None:
        self._transport: TorchTransport = transport

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._transport.gather_shards(output_tensor, input_tensor)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._transport.reduce_scatter(output_tensor, input_tensor)
