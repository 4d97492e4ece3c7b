"""Which modules hold a mixture's experts. Nothing here changes the model, or imports DTensor."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from paceline.model.blocks import name_matches
from paceline.model.parameters import holders
from paceline.parallel.backend import Setup

ExpertPlan = Literal["auto"] | tuple[str, ...]

CONTRACT = (
    "Such a module is called with the tokens, each token's chosen experts and their weights. It "
    "returns the weighted sum of those experts' outputs, and its parameters have a row for each "
    "expert."
)
_EXAMPLE = 'expert_plan=("blocks.*.mixture.experts",)'


def checked_plan(plan: Any) -> ExpertPlan:
    if isinstance(plan, str):
        return "auto" if plan == "auto" else (plan,)
    if not (isinstance(plan, Sequence) and plan and all(isinstance(one, str) for one in plan)):
        raise ValueError(f"expert_plan={plan!r}: pass 'auto', or names such as {_EXAMPLE}.")
    return tuple(plan)


def planned_experts(plan: ExpertPlan, setup: Setup) -> dict[nn.Module, str]:
    """Each module to split, with its name. Nothing where the expert axis is one process long."""
    model, size = setup.model, setup.axes.expert.size
    if plan == "auto" and size == 1:
        return {}
    if not setup.has_grid:
        raise ValueError(
            "expert_plan needs a grid. Build grid = world.grid(expert=2), pass it to the Engine, "
            "and build Steps over grid.data."
        )
    names = {module: name for name, module in model.named_modules()}
    found = _own_plan(model) if plan == "auto" else _given_plan(plan, names)
    chosen = {module: name for module, name in names.items() if module in found}
    tied = {module for places in holders(model).values() for module, _ in places if places[1:]}
    for module in chosen:
        _check_experts(names[module], module, size)
        if module in tied:
            raise ValueError(f"{names[module]} shares a weight with another module. Untie them.")
        if hasattr(model.get_submodule(names[module].rpartition(".")[0]), "lora_A"):
            raise ValueError(
                f"{names[module]} has a LoRA adapter, which peft adds to all experts' weights at "
                "once. Put the adapters on other layers, or use FSDP without an expert axis."
            )
    return chosen if size > 1 else {}


def _own_plan(model: nn.Module) -> set[nn.Module]:
    """transformers marks those to which it can give other kernels."""
    if not (found := {module for module in model.modules() if hasattr(module, "_apply_gate")}):
        raise ValueError(
            f"The grid has an expert axis, but {type(model).__name__} has none of transformers' "
            f"experts. Name the modules that hold them, as in {_EXAMPLE}. {CONTRACT}"
        )
    return found


def _given_plan(plan: Sequence[str], names: dict[nn.Module, str]) -> set[nn.Module]:
    chosen: set[nn.Module] = set()
    for pattern in plan:
        if not (matched := {one for one, name in names.items() if name_matches(name, pattern)}):
            likely = [name for name in names.values() if "expert" in name.rpartition(".")[2]]
            raise ValueError(
                f"expert_plan names {pattern!r}, which matches no module. A * stands for one part "
                f"of a name; this model's names with 'expert' begin with {likely[:4]}."
            )
        chosen |= matched
    return chosen


def _check_experts(name: str, module: nn.Module, size: int) -> None:
    own = list(module.parameters(recurse=False))
    counts = {len(parameter) if parameter.dim() else 0 for parameter in own}
    takes = len(inspect.signature(module.forward).parameters)
    has_others = len(own) < len(list(module.parameters())) or any(True for _ in module.buffers())
    if len(counts) != 1 or 0 in counts or has_others or takes < 3:
        raise ValueError(
            f"{name}, a {type(module).__name__}, cannot be split by expert. {CONTRACT}"
        )
    if (count := counts.pop()) % size:
        raise ValueError(
            f"{name} has {count} experts, which {size} processes cannot share evenly. Use an "
            "expert size that divides them."
        )
