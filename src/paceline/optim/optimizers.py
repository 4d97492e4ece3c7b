"""The user's optimizers: checking them, speeding them up, and their state by parameter name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.optim.gradients import is_dense, local

# These say how a step is computed on this machine, not what it computes.
_IMPLEMENTATION = ("fused", "foreach", "capturable")
ADAMS = (torch.optim.Adam, torch.optim.AdamW)
SHARDED_MARK = "_paceline_sharded"  # On an optimizer whose state has been cut into flat shares.
_FUSED_DEVICES = ("cpu", "cuda", "xpu", "mps", "meta")


def check_optimizers(model: nn.Module, optimizers: Sequence[Any]) -> None:
    names = _names(model)
    seen: set[Tensor] = set()
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, "
                "or a sequence of them."
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS evaluates the loss by itself, so an Engine cannot step it.")
        if hasattr(optimizer, SHARDED_MARK):
            raise ValueError(
                f"An earlier Engine has sharded this {type(optimizer).__name__}'s state. "
                "Build a new optimizer, and carry the state over through Checkpoints."
            )
        for parameter in parameters_of(optimizer):
            if parameter not in names:
                raise ValueError(
                    f"The {type(optimizer).__name__} holds a parameter of shape "
                    f"{tuple(parameter.shape)} that is not the model's. Build it over "
                    "model.parameters(), and make any other learned tensor a part of the model."
                )
            if parameter in seen:
                raise ValueError(
                    f"{names[parameter]} would be updated twice in each step. "
                    "Give each parameter to one optimizer, once."
                )
            seen.add(parameter)


class KnownParameters:
    """A parameter that is made after the Engine would get no gradient, and nothing would fail."""

    def __init__(self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        # A back end may have put tensors of its own there. Holding them keeps their ids in use.
        self._held = [*parameters, *(p for one in optimizers for p in parameters_of(one))]
        self._ids = set(map(id, self._held))

    def check(self) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                if self._ids.issuperset(map(id, group["params"])):
                    continue
                for parameter in group["params"]:
                    if isinstance(parameter, nn.Parameter) and id(parameter) not in self._ids:
                        raise ValueError(
                            f"The {type(optimizer).__name__} holds a parameter of shape "
                            f"{tuple(parameter.shape)} that the model did not have when this "
                            "Engine was built, so it would get no gradient. Make it a part of the "
                            "model, and build a new Engine."
                        )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    tables = (part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def choose_fastest(optimizer: Optimizer, model: nn.Module) -> None:
    """For each group whose `fused` and `foreach` were both left unset."""
    sparse = sparse_parameters(model)
    for group in optimizer.param_groups:
        unset = group.get("foreach", False) is None and group.get("fused") is None
        parameters = group["params"]
        if not unset or group.get("differentiable") or sparse.intersection(parameters):
            continue
        # Fused SGD fails on a parameter that gets its first gradient later than the others.
        # Elsewhere torch already picks `foreach` where that is faster.
        fusable = type(optimizer) in ADAMS
        if fusable and all(map(_fuses, parameters)):
            group["fused"] = True
    _move_step_counts(optimizer)


def _move_step_counts(optimizer: Optimizer) -> None:
    """These kernels read them on the device, and the state may be from before the model moved."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            if "step" in (state := optimizer.state.get(parameter, {})):
                state["step"] = torch.as_tensor(state["step"]).to(parameter.device).float()


def _fuses(parameter: Tensor) -> bool:
    share = local(parameter)
    plain = type(share) in (Tensor, nn.Parameter) and share.is_floating_point()
    return plain and share.device.type in _FUSED_DEVICES and is_dense(share)


def named_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """`state_dict()` with names for numbers, so that it reads the same under every strategy."""
    names = _names_in(model, optimizer)
    state = optimizer.state_dict()
    return state | {
        "state": {names[number]: values for number, values in state["state"].items()},
        "param_groups": [
            group | {"params": [names[number] for number in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def check_groups(model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    names = _names(model)
    current = [[names[p] for p in group["params"]] for group in optimizer.param_groups]
    stored = [group["params"] for group in saved["param_groups"]]
    if list(map(set, current)) != list(map(set, stored)):
        pairs = zip(current, stored, strict=False)
        moved = sorted(name for now, then in pairs for name in set(now) ^ set(then))
        raise ValueError(
            f"The saved optimizer has groups of {list(map(len, stored))} parameters, and this one "
            f"has {list(map(len, current))}; they differ in {moved[:5] or 'number'}. Build it as "
            "the run did, or load the weights alone, into an Engine without an optimizer."
        )
    settings = set(optimizer.defaults) - set(_IMPLEMENTATION)
    for group in saved["param_groups"]:
        # torch adds settings over the years, but two kinds of optimizer share few.
        if len(settings - set(group)) > 2 or ("betas" in settings) != ("betas" in group):
            raise ValueError(
                f"The saved optimizer has the settings {sorted(set(group) - {'params'})}, but this "
                f"{type(optimizer).__name__} has {sorted(settings)}. Use the run's own kind."
            )


def plan_state(model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Whatever has a parameter's shape is laid out as that parameter is."""
    check_groups(model, optimizer, saved)
    parameters = dict(model.named_parameters())

    def target(parameter: Tensor, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape != parameter.shape or not value.dim():
            return value
        live = optimizer.state.get(parameter, {}).get(key)
        if isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype):
            return live
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)

    state = {
        name: {key: target(parameters[name], key, value) for key, value in values.items()}
        for name, values in saved["state"].items()
    }
    return saved | {"state": state}


def load_named_state(model: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
    check_groups(model, optimizer, state)
    numbers = {name: number for number, name in enumerate(_names_in(model, optimizer))}
    groups = [
        saved
        | {key: group[key] for key in _IMPLEMENTATION if key in group}
        | {"params": sorted(numbers[name] for name in saved["params"])}
        for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    by_number = {numbers[name]: values for name, values in state["state"].items()}
    optimizer.load_state_dict(state | {"state": by_number, "param_groups": groups})


def _names(model: nn.Module) -> dict[Tensor, str]:
    return {parameter: name for name, parameter in model.named_parameters()}


def _names_in(model: nn.Module, optimizer: Optimizer) -> list[str]:
    names = _names(model)
    return [names[parameter] for parameter in parameters_of(optimizer)]
