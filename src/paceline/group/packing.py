"""Any values as one run of bytes, with tensors as their raw memory."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.tensors.memory import as_bytes
from paceline.tensors.sharded import plain_if_replicated

NOTHING = memoryview(b"")  # What no items pack to.


def pack(items: Iterable[Any], *, for_gather: bool = False) -> memoryview:
    """Each item is copied as it is consumed, so a generator never holds two on the device.

    A tensor on an accelerator arrives on the receiver's, unless this is `for_gather`.
    """
    stream = io.BytesIO()
    for item in items:
        _dump(_Packer(stream, for_gather), item)
    return stream.getbuffer()


def without_tensors(value: Any) -> tuple[bytes, list[Tensor]]:
    """The value without the accelerator's dense tensors, which are to travel between devices."""
    stream = io.BytesIO()
    tensors: list[Tensor] = []
    _dump(_Packer(stream, False, tensors), value)
    return stream.getvalue(), tensors


def with_empty_tensors(packed: bytes, device: torch.device) -> tuple[Any, list[Tensor]]:
    """Such a value, and the tensors in it that are still to be filled."""
    tensors: list[Tensor] = []

    def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensors.append(torch.empty(shape, dtype=dtype, device=device))
        return tensors[-1]

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return empty if found is _set_aside else found

    return Unpacker(io.BytesIO(packed)).load(), tensors


def _dump(packer: pickle.Pickler, item: Any) -> None:
    try:
        packer.dump(item)
    except (pickle.PicklingError, AttributeError) as error:
        raise TypeError(
            f"A {type(item).__name__} cannot be sent to other processes: {error}. "
            "Send tensors, plain values, or instances of classes that a module defines."
        ) from None


def unpack(packed: memoryview) -> list[Any]:
    stream, items = io.BytesIO(packed), []
    while stream.tell() < len(packed):
        items.append(pickle.load(stream))
    return items


class _Packer(pickle.Pickler):
    def __init__(
        self, stream: io.BytesIO, for_gather: bool, aside: list[Tensor] | None = None
    ) -> None:
        super().__init__(stream, protocol=5)
        self._aside = aside
        self._for_gather = for_gather

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return NotImplemented
        obj = plain_if_replicated(obj)
        if obj.requires_grad and self._for_gather:
            raise ValueError(
                f"gather got a tensor of shape {tuple(obj.shape)} that requires grad, and its "
                "gradient would be lost. Pass tensor.detach(), or gather under torch.no_grad()."
            )
        if obj.requires_grad or type(obj) is nn.Parameter:
            return _leaf, (obj.detach(), isinstance(obj, nn.Parameter), obj.requires_grad)
        accelerated = not (self._for_gather or obj.is_cpu)
        plain = obj.layout is torch.strided and not (obj.is_quantized or obj.is_nested)
        if type(obj) is Tensor and plain and accelerated and self._aside is not None:
            self._aside.append(obj.resolve_conj().resolve_neg())
            return _set_aside, (tuple(obj.shape), obj.dtype)
        if type(obj) is Tensor and plain:
            memory = as_bytes(obj.cpu().resolve_conj().resolve_neg().contiguous())
            buffer = pickle.PickleBuffer(memory.numpy().data)
            return _dense, (buffer, obj.dtype, tuple(obj.shape), accelerated)
        if hasattr(obj, "full_tensor"):
            raise TypeError(
                f"A sharded tensor of shape {tuple(obj.shape)} cannot be sent to other processes. "
                "Pass tensor.full_tensor() for all of it, or tensor.to_local() for this share."
            )
        saved = io.BytesIO()
        torch.save(obj.cpu().clone(), saved)
        return _special, (saved.getvalue(), accelerated)


def _dense(
    memory: bytearray, dtype: torch.dtype, shape: tuple[int, ...], accelerated: bool
) -> Tensor:
    if not memory:
        return _placed(torch.empty(shape, dtype=dtype, device="cpu"), accelerated)
    return _placed(torch.frombuffer(memory, dtype=dtype).view(shape).clone(), accelerated)


def _set_aside(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("Only with_empty_tensors can unpack this value.")


def _leaf(values: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    return nn.Parameter(values, requires_grad) if is_parameter else values.requires_grad_()


def _special(saved: bytes, accelerated: bool) -> Tensor:
    return _placed(torch.load(io.BytesIO(saved), weights_only=False), accelerated)


def _placed(tensor: Tensor, accelerated: bool) -> Tensor:
    return tensor.to(torch.accelerator.current_accelerator()) if accelerated else tensor
