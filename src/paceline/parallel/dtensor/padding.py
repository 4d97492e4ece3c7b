"""For `bitwise=True`: an operator that gives each element of a shard its bits in the whole tensor.

A CPU kernel works on vectors, and on the last few elements one by one, with other rounding. So a
shard is padded until its vectors, and its last elements, are those of the whole.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from paceline._torch.tensors import local
from paceline.parallel.dtensor.operands import is_tensor_list, spans_batches
from paceline.tensors.determinism import VECTOR_WIDTH


class Padding:
    """Of one call. `leads` are its sharded operands: one, or one for each place in its lists."""

    def __init__(self, leads: Sequence[DTensor | None], written: Sequence[Tensor]) -> None:
        self._margins = [(0, 0) if lead is None else _margins_of(lead) for lead in leads]
        self._shapes = [None if lead is None else local(lead).shape for lead in leads]
        self._written = {id(local(tensor)) for tensor in written}
        self._copies: dict[int, tuple[Tensor, Tensor, int]] = {}  # One each: `out` may be an input.

    def call(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The operands are this rank's shards, and scalars."""
        if not any(map(any, self._margins)):
            return op(*args, **kwargs)
        results = op(*map(self._padded, args), **{k: self._padded(v) for k, v in kwargs.items()})
        for key in self._written & self._copies.keys():
            shard, padded, row = self._copies[key]
            shard.copy_(self._trimmed(padded, row))
        if self._written:
            return results
        if isinstance(results, Tensor):
            return self._trimmed(results, 0)
        rows = range(len(results)) if isinstance(results, list) else [0] * len(results)
        return type(results)(map(self._trimmed, results, rows))

    def _padded(self, value: Any, row: int = 0) -> Any:
        if is_tensor_list(value):
            return [self._padded(one, row) for row, one in enumerate(value)]
        if not (isinstance(value, Tensor) and value.dim() and any(self._margins[row])):
            return value
        if id(value) not in self._copies:
            padded = F.pad(value.reshape(-1), self._margins[row], value=1)  # It may be a divisor.
            self._copies[id(value)] = value, padded, row
        return self._copies[id(value)][1]

    def _trimmed(self, padded: Tensor, row: int) -> Tensor:
        (before, after), shape = self._margins[row], self._shapes[row]
        if shape is None or not (before or after):
            return padded
        return padded[before : len(padded) - after].view(shape)


def _margins_of(lead: DTensor) -> tuple[int, int]:
    shard = local(lead)
    if not (spans_batches(lead) and shard.numel()):
        return 0, 0
    return _margins(lead.device_mesh, lead.placements, len(lead), shard.shape)


@functools.lru_cache(maxsize=4096)
def _margins(mesh: Any, placements: Any, rows: int, shape: torch.Size) -> tuple[int, int]:
    """The whole is what DDP would hold: under a grid, this rank's part of a split layer."""
    first = 0
    for name in ("tensor", "shard"):
        if name in mesh.mesh_dim_names:
            axis = mesh.mesh_dim_names.index(name)
            width, place = -(-rows // mesh.size(axis)), mesh.get_local_rank(axis)
            if name == "shard":
                first = place * width
            elif getattr(placements[axis], "dim", None) == 0:
                rows = min(width, rows - place * width)
    columns = math.prod(shape[1:])
    start, stop = first * columns, (first + shape[0]) * columns
    return start % VECTOR_WIDTH, min(-stop % VECTOR_WIDTH, rows * columns - stop)
