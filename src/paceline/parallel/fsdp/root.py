"""The root of a sharded model, which is open for as long as the user's function runs.

torch's FSDP gathers the root's parameters when its `forward` is called. Here the root is a private
holder of the model, entered and left by hand, so that any method of the model may be used.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from paceline._torch.autograd import in_backward, is_view
from paceline._torch.fsdp import FSDPInternals
from paceline.group.communicator import Communicator
from paceline.parallel.registry import registry_of
from paceline.tensors.nested import map_tensors

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    return cast(F, torch.compiler.disable(function))


class Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> None:
        """FSDP wants one. The model is called directly."""


class Root:
    """Opened by its own engine, or else by the first call of one of the model's modules."""

    def __init__(
        self, comm: Communicator, holder: Holder, units: list[nn.Module], rounded: set[nn.Parameter]
    ) -> None:
        self.internals = FSDPInternals(holder, units)
        self._comm = comm
        self._registry = registry_of(comm)
        self._holder: Any = holder
        self._sharded: list[Any] = [holder, *units]
        self._rounded = rounded
        self._dtype: torch.dtype | None = None  # That in which `rounded` are gathered.
        self._is_open = False
        self._opened_by: nn.Module | None = None  # Where the call is outside any engine.
        self.awaits_backward = False
        chosen = set(units)
        inside = {part for unit in units for part in unit.modules()} - chosen
        for name, module in holder.model.named_modules():
            if module not in inside and next(module.parameters(), None) is not None:
                before: Any = self._before
                if module in chosen:
                    before = functools.partial(self._before_unit, f"the sharded unit {name}")
                module.register_forward_pre_hook(before, prepend=True)
                module.register_forward_hook(self._after, always_call=True)

    def open(self, dtype: torch.dtype | None) -> None:
        """For a call under an autocast to `dtype`, or under none."""
        if self._is_open:
            return
        self._registry.join(self)
        wanted = dtype if self._rounded else None
        if wanted != self._dtype and not (self.awaits_backward or self.internals.holds_gradients()):
            self._reshard()
            self.internals.gather_as(wanted, self._rounded)
            self._dtype = wanted
        with self._comm.tracked("a sharded model's forward pass"):
            self.internals.enter()
        self._is_open = True

    def close(self, output: Any = None) -> Any:
        """A backward pass through `output` will then begin and end FSDP's own."""
        if not self._is_open:
            return output
        self._is_open, self._opened_by = False, None
        return self.internals.leave(own_outputs(output))

    def release(self) -> None:
        self.close()
        self._reshard()
        self.awaits_backward = False

    def explain(self, error: RuntimeError) -> None:
        """Add the fix to what torch says where a model does not suit these settings."""
        if "mixed torch.Tensor and DTensor" in str(error):
            error.add_note(
                "A unit's weights are whole only while it is called. Choose FSDP's `units` so "
                "that none of theirs is read from outside."
            )
        elif self._dtype is not None and re.search(
            "dtype|scalar type|should be the same", str(error)
        ):
            error.add_note(
                f"Large layers are gathered in {self._dtype}, as autocast rounds them. If one runs "
                "with autocast off, pass FSDP(gather_float32=True)."
            )

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()
        self.internals.forget_order()

    # In an open root these two do nothing, which compiled code sees without leaving its graph.
    def _before(self, module: nn.Module, args: Any) -> None:
        if not self._is_open:
            self._open_for(module)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._close_after(output) if module is self._opened_by else None

    @eager
    def _before_unit(self, label: str, unit: nn.Module, args: Any) -> None:
        if not in_backward():  # There, activations are being recomputed.
            self._before(unit, args)
            self.internals.note_start(unit)
            self._comm.advance(label)
            self._registry.note(label)

    @eager
    def _open_for(self, module: nn.Module) -> None:
        if not in_backward():
            self._opened_by = module if self._registry.visit is None else None
            device = self._comm.device.type
            casts = torch.is_autocast_enabled(device)
            self.open(torch.get_autocast_dtype(device) if casts else None)
            self.awaits_backward |= torch.is_grad_enabled()

    @eager
    def _close_after(self, output: Any) -> Any:
        output = self.close(output)
        if not self.awaits_backward:
            self._reshard()
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise TypeError(
            "A sharded model cannot be copied. Copy it before you build its Engine, and give the "
            "copy an Engine of its own."
        )


def own_outputs(output: Any) -> Any:
    """FSDP hooks its backward pass on a unit's outputs. Changing a view in place drops the hook."""
    if not torch.is_grad_enabled():
        return output
    copies: dict[int, Tensor] = {}

    def own(part: Any) -> Any:
        if not (isinstance(part, Tensor) and part.requires_grad and is_view(part)):
            return part
        if id(part) not in copies:
            copies[id(part)] = part.clone()
        return copies[id(part)]

    owned = map_tensors(own, output)
    return owned if copies else output
