"""Copies between the host and a device, made so that the host does not wait."""

import functools
from typing import Any

import torch
from torch import Tensor

from paceline.tensors.nested import map_tensors

# The engine's scalars: floats where reading one costs nothing, and otherwise on the device.
Number = float | Tensor


def to_device(batch: Any, device: torch.device) -> Any:
    """On CUDA the copy runs beside the work already queued, and the host does not wait for it."""
    if device.type == "cpu":
        return batch
    if device.type != "cuda":
        return map_tensors(lambda part: _moved(part, device), batch)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)

    def send(part: Any) -> Any:
        if type(part) is not Tensor or not part.is_cpu or part.layout is not torch.strided:
            return _moved(part, device)
        # An expanded tensor cannot be pinned as it is.
        pinned = part if part.is_pinned() else torch.empty_like(part, pin_memory=True).copy_(part)
        with torch.cuda.stream(copying):
            sent = pinned.to(device, non_blocking=True)
        # Or the allocator would hand its memory to the next copy while kernels still read it.
        sent.record_stream(computing)
        computing.wait_stream(copying)
        return sent

    return map_tensors(send, batch)


def _moved(part: Any, device: torch.device) -> Any:
    moved = part.to(device)
    return part if moved is None else moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class AsyncHostCopy:
    """A device's tensor on its way to the host. Reading it a step later stalls nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrived = torch.cuda.Event() if tensor.is_cuda else None
        if self._arrived is None:
            self._copy = tensor.clone()
        else:
            self._copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
            self._copy.copy_(tensor, non_blocking=True)
            self._arrived.record()

    def read(self) -> Any:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()


def scalar_tensor(number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
