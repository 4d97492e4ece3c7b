"""FSDP's collectives between CPUs, where gloo's own would copy or send everything twice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.group import Communicator
from paceline.group.transport import TorchTransport


def use_direct_collectives(unit: Any, comm: Communicator) -> None:
    """On torch's group for these ranks, as FSDP's own are, so that no call of ours can meet one."""
    if comm.device.type == "cpu" and comm.size > 1:
        transport = TorchTransport(comm.process_group, comm.device)
        unit.set_custom_all_gather(_AllGather(transport))
        unit.set_custom_reduce_scatter(_ReduceScatter(transport))


class _Collective:
    def __init__(self, transport: TorchTransport) -> None:
        self._transport = transport

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        rows = output_tensor.view(self._transport.size, -1)
        self._transport.start_all_gather(input_tensor, rows)()


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._transport.reduce_scatter(output_tensor, input_tensor)
