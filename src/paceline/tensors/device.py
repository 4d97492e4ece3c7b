"""The device layer: streams, events, pinned memory, generators, and reading without a wait.

It stands on `torch.accelerator`, so that every kind of accelerator runs the same lines. What a
particular card can compute is in `hardware.py`.
"""

import functools
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from paceline._torch.tensors import is_bad_fork
from paceline.tensors.nested import map_tensors

# The engine's scalars: floats where reading one costs nothing, and otherwise on the device.
Number = float | Tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether the host has its values now. Reading any other waits for all the work queued."""
    return tensor.is_cpu


def has_own_memory(device: torch.device) -> bool:
    """Only such a device has pinned memory, and copies that run beside its kernels."""
    return device.type not in ("cpu", "mps", "meta")


def to_device(batch: Any, device: torch.device) -> Any:
    """The copies run beside the work already queued, and the host does not wait for them."""
    if device.type == "cpu":
        return batch
    return map_tensors(functools.partial(_sent, device), batch)


def _sent(device: torch.device, part: Any) -> Any:
    if not isinstance(part, Tensor):
        moved = part.to(device)
        return part if moved is None else moved
    if part.dtype == torch.float64 and widest_float(device) != torch.float64:
        warnings.warn(
            f"{device.type} has no float64, so a batch's float64 tensors arrive as float32. "
            "Convert them in the dataset to keep this quiet.",
            stacklevel=1,
        )
        part = part.float()
    is_plain = type(part) is Tensor and part.layout is torch.strided and not part.is_quantized
    if not (is_plain and part.is_cpu and has_own_memory(device)):
        return part.to(device)
    # An expanded tensor cannot be pinned as it is.
    pinned = part if part.is_pinned() else torch.empty_like(part, pin_memory=True).copy_(part)
    computing, copying = torch.accelerator.current_stream(device), _copy_stream(device)
    torch.accelerator.set_stream(copying)
    try:
        sent = pinned.to(device, non_blocking=True)
    finally:
        torch.accelerator.set_stream(computing)
    # Or the allocator would hand its memory to the next copy while kernels still read it.
    sent.record_stream(computing)
    computing.wait_stream(copying)
    return sent


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class AsyncHostCopy:
    """A device's tensor on its way to the host. Reading it waits for no work queued since."""

    def __init__(self, tensor: Tensor) -> None:
        self._source = tensor  # Without pinned memory, nothing else would keep it until it is read.
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.accelerator.current_stream(tensor.device).record_event()

    def read(self) -> Any:
        self._arrived.synchronize()
        return self._copy.tolist()


def record_event(device: torch.device) -> torch.Event | None:
    """After the work queued so far. None on a CPU, which has done it."""
    if device.type == "cpu":
        return None
    return torch.accelerator.current_stream(device).record_event()


def pinned_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def copy_to_host(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Fill each first tensor from the second. The copies into pinned memory share one wait."""
    devices = set()
    for target, source in pairs:
        if is_queued := has_own_memory(source.device):
            devices.add(source.device)
        target.copy_(source, non_blocking=is_queued)
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


def scalar_tensor(number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def scalar_number(tensor: Tensor) -> Number:
    if is_readable(tensor):
        return float(tensor.item())
    return tensor.detach().reshape(()).to(widest_float(tensor.device))


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs and some of Intel's have no float64, and only trying tells."""
    try:
        torch.ones((), dtype=torch.float64, device=device).mul_(2)
    except (TypeError, RuntimeError) as error:
        if not any(name in str(error) for name in ("float64", "fp64", "Double")):
            raise
        return torch.float32
    return torch.float64


def accelerator_generator(*, started: bool = True) -> ModuleType | None:
    """The module whose `manual_seed`, `get_rng_state` and `set_rng_state` serve this process.

    None where no accelerator has `started`, since asking for the state would start one.
    """
    module = _accelerator_module()
    if module is None or is_bad_fork(module):
        return None
    is_usable = getattr(module, "is_initialized", module.is_available)
    return module if not started or is_usable() else None


@functools.cache
def _accelerator_module() -> ModuleType | None:
    kind = torch.accelerator.current_accelerator()
    return None if kind is None else torch.get_device_module(kind)


def inherited_a_device() -> bool:
    """In a forked process: whether its parent had started the accelerator, which it cannot use."""
    module = _accelerator_module()
    return module is not None and is_bad_fork(module)
