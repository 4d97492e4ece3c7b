"""FSDP's root, which is gathered while the user's function runs, and the dtype of each gather."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import in_backward, is_view
from paceline._torch.compile import eager
from paceline._torch.fsdp import FSDPInternals
from paceline.group import Communicator
from paceline.model.parameters import holders
from paceline.parallel.root import Holder, ShardedRoot
from paceline.tensors.nested import map_tensors

# Smaller layers save little, and are the gates and heads that models run with autocast off.
_LARGE = 1 << 16
_ROUNDING = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]


class FSDPRoot(ShardedRoot):
    _stays_open = True

    def __init__(
        self, comm: Communicator, holder: Holder, units: list[nn.Module], gather_float32: bool
    ) -> None:
        super().__init__(comm, holder)
        self.internals = FSDPInternals(holder, units, self.note)
        self.awaits_backward = False
        self._rounded = set() if gather_float32 else _rounded_by_autocast(holder.model)
        self._dtype: torch.dtype | None = None  # That in which those are gathered.
        chosen = set(units)
        inside = {part for unit in units for part in unit.modules()} - chosen
        for name, module in holder.model.named_modules():
            if module not in inside and next(module.parameters(), None) is not None:
                self._watch(module, f"the sharded unit {name}" if module in chosen else None)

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

    def _enter(self, dtype: torch.dtype | None) -> None:
        wanted = dtype if self._rounded else None
        if wanted != self._dtype and not (self.awaits_backward or self.internals.holds_gradients()):
            self.internals.gather_as(wanted, self._rounded)
            self._dtype = wanted
        self.internals.enter()
        self.awaits_backward |= torch.is_grad_enabled()

    def _leave(self, output: Any) -> Any:
        return self.internals.leave(own_outputs(output))

    def _free(self) -> None:
        self.internals.reshard()
        self.awaits_backward = False

    @eager
    def _before_unit(self, label: str, unit: nn.Module, args: Any) -> None:
        super()._before_unit(label, unit, args)
        if not in_backward():
            self.internals.note_start(unit)

    @eager
    def _close_after(self, output: Any) -> Any:
        output = self.close(output)
        if not self.awaits_backward:
            self._free()
        return output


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


def _rounded_by_autocast(model: nn.Module) -> set[nn.Parameter]:
    """The weights that can be gathered in autocast's dtype without changing the result.

    Autocast rounds them anyway, and keeps each rounded copy for the backward pass. Gathered in
    float32, the whole model would so pile up on every rank. Norms and embeddings stay in float32.
    """
    return {
        parameter
        for parameter, places in holders(model).items()
        if isinstance(parameter, nn.Parameter) and parameter.dtype == torch.float32
        if parameter.numel() >= _LARGE and all(_rounds(*place) for place in places)
    }


def _rounds(module: nn.Module, name: str) -> bool:
    forward = type(module).forward
    if forward is nn.MultiheadAttention.forward:
        return name.endswith("proj_weight")
    gpt2_linear = getattr(forward, "__qualname__", "") == "Conv1D.forward"
    return name == "weight" and (gpt2_linear or forward in _ROUNDING)
