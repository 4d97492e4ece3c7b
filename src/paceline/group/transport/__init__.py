"""Collectives on tensors, behind one interface: torch.distributed's, and shared memory's."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._torch.distributed import abort_all, backends
from paceline.tensors.memory import as_bytes

Op = Literal["sum", "min", "max"]
Wait = Callable[[], object]

# Transports time out this many seconds after the watchdog, which can say who is late.
TRANSPORT_GRACE = 30

_UNUSED_TAG = 0x70616365
_TORCH_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class TransportError(RuntimeError):
    """A peer is gone, or is doing something else."""


@dataclass(frozen=True)
class AllReduceBuffer:
    """A tensor that is summed over the processes again and again, in place."""

    tensor: Tensor
    sum: Callable[[], object]
    start_sum: Callable[[], Wait]  # Sums in the background; call what it returns to wait.


class Transport(ABC):
    """Every member makes the same calls in the same order, on contiguous tensors of one shape."""

    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None: ...

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """The members' one-dimensional tensors, as rows."""

    @abstractmethod
    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        """`count` zeros on the device, wherever this transport sums them fastest."""

    @abstractmethod
    def abort(self) -> None:
        """From any thread: make waiting and later calls raise."""

    @abstractmethod
    def close(self) -> None: ...


class TorchTransport(Transport):
    """On NCCL, a call orders the current stream after the collective and does not block."""

    def __init__(self, process_group: Any, device: torch.device) -> None:
        self.rank = process_group.rank()
        self.size = process_group.size()
        self._group = process_group
        self._device = device

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        self._start_reduce(tensor, op)()

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self._group.broadcast([as_bytes(tensor)], options).wait()

    def all_gather(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self.size, tensor.numel())
        self._group.allgather([list(rows)], [tensor]).wait()
        return rows

    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        tensor = torch.zeros(count, dtype=dtype, device=self._device)
        return AllReduceBuffer(
            tensor, lambda: self.all_reduce(tensor), lambda: self._start_reduce(tensor, "sum")
        )

    def abort(self) -> None:
        if isinstance(self._group, dist.ProcessGroupGloo):
            _break_gloo(self._group)

    def close(self) -> None:
        self._group = None

    def _start_reduce(self, tensor: Tensor, op: Op) -> Wait:
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(_TORCH_OPS[op])
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        wait: Wait = self._group.allreduce([real], options).wait
        return wait


def is_transport_error(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors, which only their text tells from the user's."""
    if isinstance(error, TransportError | dist.DistError):
        return True
    marks = ("gloo/transport", "Application timeout caused pair closure")
    return type(error) is RuntimeError and any(mark in str(error) for mark in marks)


def break_process_groups() -> None:
    """Wake whatever waits in any of torch's process groups: FSDP's, DeepSpeed's or the user's."""
    found = backends() if dist.is_initialized() else []
    gloos = [backend for backend in found if isinstance(backend, dist.ProcessGroupGloo)]
    for gloo in gloos:
        _break_gloo(gloo)
    if len(gloos) < len(found):
        abort_all()


def _break_gloo(gloo: Any) -> None:
    # gloo's `abort` does nothing, but a receive that times out closes all of its connections.
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
