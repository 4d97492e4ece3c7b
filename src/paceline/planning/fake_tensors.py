"""Tensors with a shape and no values. Their memory is asked for and never touched, so it is free.

torch's FakeTensorMode makes all tensors fake. Here small ones and whole numbers stay real, so that
a batch's masks, lengths and weights take the script along its true path.
"""

import math
import mmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._torch.dispatch import (
    GROUPED_MM,
    DispatchMode,
    infers_shapes,
    ranks_of_collective,
    returns_nothing,
)
from paceline._torch.tensors import map_operands, operands_of, storage_id, written_operands
from paceline.planning.memory import Ledger, is_stored
from paceline.planning.traffic import Traffic

aten = torch.ops.aten

_MOST_REAL_FLOATS, _MOST_REAL_BYTES = 1 << 14, 1 << 27
_RESERVED_BYTES = 1 << 33  # The system may refuse a single request that is larger.
# They touch no values.
_NATIVE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_"}
_NATIVE |= {"_unsafe_view", "lift_fresh", "wait_tensor", "_wrap_tensor_autograd"}
_READS = {"_local_scalar_dense", "equal", "is_nonzero", "_assert_async", "_fused_sdp_choice"}
_NO_RESERVE = 0x4000  # Linux's. Other systems reserve nothing anyway, and pass over it.


class _Output(NamedTuple):
    """`base` is the operand whose memory it shares, if any."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    base: int | None
    offset: int


class FakeTensors(DispatchMode):
    """
    Attributes:
        guessed: the operators whose result's shape depended on values that were not computed.
    """

    def __init__(self, ledger: Ledger, traffic: Traffic) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.guessed: set[str] = set()
        self._ledger, self._traffic = ledger, traffic
        self._outputs: dict[Any, tuple[list[_Output], Any]] = {}  # Layers repeat.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if infers_shapes():
            return op(*args, **kwargs or {})
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor comes back with its shards.
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op is aten.index.Tensor:  # A mask's shape does not tell the result's.
            args = args[0], [part for one in args[1] for part in _as_indices(one)]
        operands = operands_of((args, kwargs))
        tensors = [one for one in operands if isinstance(one, Tensor)]
        is_native = op.is_view or name in _NATIVE or torch.Tag.inplace_view in op.tags
        if op is aten.empty.memory_format:  # FSDP's buffers may be larger than this machine.
            itemsize = (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
            is_native = math.prod(args[0]) * itemsize < _RESERVED_BYTES
        is_elsewhere = str(kwargs.get("device", "cpu")) not in ("cpu", "None")
        if is_native or is_elsewhere or not all(map(is_stored, tensors)):
            return self._noted(op(*args, **kwargs))
        if op.namespace == "c10d":
            return self._collective(op, args, kwargs)
        if op.namespace == "_c10d_functional":
            self._traffic.add(name, ranks_of_collective(args), sum(one.nbytes for one in tensors))
        is_fake = any(self._ledger.block(one).is_fake or _is_large(one) for one in tensors)
        if not is_fake and tensors and op.namespace != "aten":
            is_fake = op.namespace in ("_c10d_functional", "fsdp")
        written = [one for one in written_operands(op, args, kwargs) if one is not None]
        if written and (returns_nothing(op) or name.endswith("_")):
            if not is_fake:
                return op(*args, **kwargs)
            self._mark(written)
            return None if returns_nothing(op) else written[0]
        found = self._described(op, args, kwargs, operands, tensors)
        if found is None:
            self.guessed.update([name] if is_fake and name not in _READS else [])
            return self._noted(op(*args, **kwargs))
        if not (is_fake or any(map(_is_large, found[0]))):
            return self._noted(op(*args, **kwargs))
        outputs = iter([self._made(one, tensors) for one in found[0]])
        result = map_operands(Tensor, lambda _: next(outputs), found[1])
        if name == "topk":  # As a router that is perfectly balanced would choose.
            dim = args[2] if len(args) > 2 else -1
            result[1].copy_(torch.arange(result[1].numel()).view_as(result[1]) % args[0].shape[dim])
            self._ledger.block(result[1]).is_fake = False
        return result

    def _described(
        self, op: Any, args: Any, kwargs: dict[str, Any], operands: list[Any], tensors: list[Tensor]
    ) -> tuple[list[_Output], Any] | None:
        """Its outputs, and its result with tensors in their places. None if it needs values."""
        key = op, *kwargs, *(_key(one) for one in operands)
        if key not in self._outputs:
            metas = {id(one): _on_meta(one, op) for one in tensors}
            bases = {storage_id(metas[id(one)]): number for number, one in enumerate(tensors)}
            args, kwargs = map_operands(Tensor, lambda one: metas[id(one)], (args, kwargs))
            try:
                result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            except RuntimeError:
                return None
            found = [one for one in operands_of(result) if isinstance(one, Tensor)]
            if not found or not all(one.is_meta for one in found):
                return None
            outputs = [
                _Output(
                    one.shape,
                    one.stride(),
                    tensors[0].dtype if op is GROUPED_MM else one.dtype,
                    bases.get(storage_id(one)),
                    int(one.storage_offset()),
                )
                for one in found
            ]
            self._outputs[key] = outputs, result
        return self._outputs[key]

    def _made(self, output: _Output, operands: list[Tensor]) -> Tensor:
        shape, strides, dtype, number, offset = output
        if number is None and math.prod(shape) * dtype.itemsize < _RESERVED_BYTES:
            made = torch.empty_strided(shape, strides, dtype=dtype)
        elif number is None:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
            made = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides).data
        elif ((base := operands[number]).shape, base.stride(), 0) == (shape, strides, offset):
            made = base
        else:
            made = base.as_strided(shape, strides, base.storage_offset() + offset)
        if number is None and not _is_large(made):  # The script may read it, and divide by it.
            made.fill_(1 if made.is_floating_point() else 0)
        self._mark([made])
        return made

    def _collective(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its first argument is what it fills, and the last of its tensors what it sends."""
        lists = [operands_of(one) for one in args[:2]]
        first, *others = [one for one in lists if one and isinstance(one[0], Tensor)] or [[]]
        sent = sum(one.nbytes for one in (others[0] if others else first))
        self._traffic.add(op.overloadpacket.__name__, ranks_of_collective(args), sent)
        for tensor in (one for some in (first, *others) for one in some):
            if (block := self._ledger.block(tensor)).kind == "activations":
                block.kind = "temporary"
        self._mark(first if others else [])
        return op(*map_operands(Tensor, lambda one: one.new_empty(0), args), **kwargs)

    def _mark(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._ledger.block(tensor).is_fake = True

    def _noted(self, result: Any) -> Any:
        for one in result if isinstance(result, tuple | list) else [result]:
            if isinstance(one, Tensor) and is_stored(one):
                self._ledger.block(one)
        return result


def _is_large(tensor: Tensor | _Output) -> bool:
    count, dtype = math.prod(tensor.shape), tensor.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return count > _MOST_REAL_FLOATS
    return count * dtype.itemsize > _MOST_REAL_BYTES


def _key(operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return operand.shape, operand.stride(), operand.dtype
    return type(operand), operand


def _on_meta(tensor: Tensor, op: Any) -> Tensor:
    # Its rule for shapes knows only the dtype of a GPU's kernel.
    is_grouped = op is GROUPED_MM and tensor.is_floating_point()
    dtype = torch.bfloat16 if is_grouped else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _as_indices(index: Tensor | None) -> tuple[Tensor | None, ...]:
    is_mask = index is not None and index.dtype == torch.bool
    return index.nonzero(as_tuple=True) if index is not None and is_mask else (index,)
