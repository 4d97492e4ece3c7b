"""Whole tensors that stand in for a model's sharded ones, while code for a plain model fills them.

Only the tensors of the operator that is running have memory. The rest lie in the model's shards.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline._torch.autograd import without_torch_function
from paceline._torch.tensors import map_operands, without_memory, written_operands
from paceline.group import Communicator
from paceline.model.placement import assembled
from paceline.tensors.sharded import ShardedValue, fill


@dataclass(eq=False)
class Entry:
    """One of the model's tensors.

    Attributes:
        target: what this rank stores of it.
        takes_writes: if not, what is written to it is forgotten.
        is_whole: whether every element has a value.
    """

    like: Tensor  # On the meta device.
    target: Tensor | ShardedValue
    takes_writes: bool
    is_whole: bool
    is_stored: bool  # Whether `target` holds anything but leftovers.


class Workspace:
    """Every rank must run the same operators on its stand-ins, since it may gather for them."""

    def __init__(self, world: Communicator) -> None:
        self.device = world.device
        self._world = world
        self._values: dict[Entry, Tensor] = {}
        self._written: set[Entry] = set()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands: list[StandIn] = []
        map_operands(StandIn, operands.append, (args, kwargs))
        self.store(keep={one.entry for one in operands})
        written = [one for one in written_operands(op, args, kwargs) if isinstance(one, StandIn)]
        self._written.update(one.entry for one in written)
        real_args, real_kwargs = map_operands(StandIn, self._real, (args, kwargs))
        result = op(*real_args, **real_kwargs)
        return written[0] if written and isinstance(result, Tensor) else result

    def store(self, keep: set[Entry] | None = None) -> None:
        """Put what was written into the shards, and free it."""
        for entry in [one for one in self._values if one not in (keep or ())]:
            values = self._values.pop(entry)
            if entry in self._written and entry.takes_writes:
                fill(entry.target, values)
                entry.is_stored = True
                entry.is_whole = not (values.numel() and _has_nan(values))
            self._written.discard(entry)

    def _real(self, stand_in: "StandIn") -> Tensor:
        entry = stand_in.entry
        if entry not in self._values:
            if entry.is_stored:
                values = assembled(entry.target, self._world, entry.like.dtype)
            else:  # NaN shows what no operator has filled.
                values = torch.empty_like(entry.like, device=self.device)
                values.fill_(torch.nan if values.is_floating_point() else 0)
            self._values[entry] = values
        view = stand_in.view_on_meta
        return self._values[entry].as_strided(view.shape, view.stride(), view.storage_offset())


class StandIn(Tensor):
    """For an entry, or for a view of one."""

    workspace: Workspace
    entry: Entry
    view_on_meta: Tensor

    @staticmethod
    def of(workspace: Workspace, entry: Entry, view_on_meta: Tensor) -> "StandIn":
        made = without_memory(StandIn, view_on_meta, workspace.device)
        made.workspace, made.entry, made.view_on_meta = workspace, entry, view_on_meta
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():  # Or every result would get this class.
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operands: list[StandIn] = []
        map_operands(StandIn, operands.append, (args, kwargs))
        first = operands[0]
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} would reshape a weight in place. Assign to its data instead.")
        if not op.is_view:
            return first.workspace.run(op, args, kwargs or {})
        views = op(first.view_on_meta, *args[1:], **kwargs or {})
        return map_operands(
            Tensor, lambda one: StandIn.of(first.workspace, first.entry, one), views
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.detach().copy_(values.view_as(self))


def _has_nan(values: Tensor) -> bool:
    """Without a mask, which would be a quarter as large again."""
    return values.is_floating_point() and bool(values.max().isnan())
