"""The root of a sharded model, which is open for as long as the user's function runs.

torch's FSDP gathers the root's parameters when its `forward` is called. Here the root is a private
holder of the model, entered and left by hand, so that any method of the model may be used.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paceline.engine.roster import roster_of
from paceline.group.link import Link
from paceline.group.randomness import derive_seed


class Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> None:
        """FSDP wants one. The model is called directly."""


class Root:
    """Opened by its own engine, or else by the first call of one of the model's modules."""

    def __init__(self, link: Link, holder: nn.Module, units: list[nn.Module]) -> None:
        self._link = link
        self._roster = roster_of(link)
        self._holder: Any = holder
        self._state = self._holder._get_fsdp_state()
        self._sharded: list[Any] = [holder, *units]
        self._is_open = False
        self._opened_by: nn.Module | None = None  # Where the call is outside any engine.
        names = {module: name for name, module in holder.model.named_modules()}  # type: ignore[union-attr]
        inside = {part for unit in units for part in unit.modules()} - set(units)
        for module, name in names.items():
            if module not in inside and next(module.parameters(), None) is not None:
                label = f"the sharded unit {name}" if module in units else None
                module.register_forward_pre_hook(_Hook(self._before, label), prepend=True)
                module.register_forward_hook(_Hook(self._after), always_call=True)

    def groups(self) -> Iterator[Any]:
        """FSDP's own record of each unit's parameters."""
        for module in self._sharded:
            state = module._get_fsdp_state()
            if hasattr(state, "_fsdp_param_groups"):
                yield from state._fsdp_param_groups
            elif state._fsdp_param_group is not None:
                yield state._fsdp_param_group

    def open(self) -> None:
        if not self._is_open:
            self._roster.join(self)
            with self._link.guarded("a sharded model's forward pass"):
                self._state._pre_forward(self._holder, (), {})
            self._is_open = True

    def close(self, output: Any = None) -> Any:
        """A backward pass through `output` will then begin and end FSDP's own."""
        if not self._is_open:
            return output
        self._is_open, self._opened_by = False, None
        return self._state._post_forward(self._holder, (), output)

    def release(self) -> None:
        self.close()
        for module in self._sharded:
            module.reshard()
        # FSDP empties these after a backward pass only; a long prediction would pile them up.
        getattr(self._state._comm_ctx, "post_forward_order", []).clear()
        for group in self.groups():
            group._post_forward_indices.clear()

    def _before(self, label: str | None, module: nn.Module, args: Any) -> None:
        if _in_backward():  # Activations are being recomputed.
            return
        if not self._is_open:
            self._opened_by = module if self._roster.visit is None else None
            self.open()
        if label is not None:
            self._link.advance(label)
            self._roster.trace = derive_seed(self._roster.trace, label) >> 40

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if module is self._opened_by and not _in_backward():
            output = self.close(output)
            if not torch.is_grad_enabled():
                self._holder.reshard()
        return output


class _Hook(functools.partial[Any]):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> Any:
        return super().__call__(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise TypeError(
            "A sharded model cannot be copied. Copy it before you build its Engine, and give the "
            "copy an Engine of its own."
        )


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
