"""An optimizer's state by parameter name, which reads the same under every strategy."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Named = Mapping[str, Tensor]  # The parameters, as the optimizer has them.
Target = Callable[[Tensor, str, Any], Any]  # Of a parameter, and a key and value of its state.

# These say how a step is computed on this machine, not what it computes.
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_IMPLEMENTATION = ("fused", "foreach", "capturable")


def move_state(optimizer: Optimizer) -> None:
    """To each parameter's device. Step counts stay where the kernel wants them."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and key != "step":
                state[key] = value.to(parameter.device)


def named_state(parameters: Named, optimizer: Optimizer) -> dict[str, Any]:
    """`state_dict()` with names for numbers, so that it reads the same under every strategy."""
    names = list(chain(*_names(parameters, optimizer)))
    state = optimizer.state_dict()
    return state | {
        "state": {names[number]: values for number, values in state["state"].items()},
        "param_groups": [
            group | {"params": [names[number] for number in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def check_groups(parameters: Named, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    current = _names(parameters, optimizer)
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


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, without its members and those for this machine."""
    others = ("params", "param_names", *_IMPLEMENTATION)
    return {name: value for name, value in group.items() if name not in others}


def progress_of(optimizer: Optimizer, own: Mapping[str, Any], saved: Mapping[str, Any]) -> set[str]:
    """Of a group's keys, those in which the optimizer counts, as Prodigy's `k` and `d`."""
    own_inits = filter(None, (vars(kind).get("__init__") for kind in type(optimizer).__mro__))
    arguments = {name for init in own_inits for name in inspect.signature(init).parameters}
    defaults = optimizer.defaults.keys() - arguments - {"lr"}
    return {key for key in saved if key in defaults or key not in (*own, *_OF_SCHEDULERS)}


def check_kept_state(groups: list[dict[str, Any]], saved: dict[str, Any]) -> None:
    """torch makes a parameter's state once, so these settings cannot be turned on over it."""
    for group, stored in zip(groups, saved["param_groups"], strict=True):
        is_rmsprop = "centered" in group
        for name in ("amsgrad", "centered", *["momentum"] * is_rmsprop):
            if group.get(name) and not stored.get(name) and saved["state"]:
                raise ValueError(
                    f"{name}={group[name]} needs optimizer state that the run has not kept. "
                    "Turn it off, or begin with a fresh optimizer."
                )


def saved_groups(
    parameters: Named, optimizer: Optimizer, saved: dict[str, Any]
) -> list[list[Tensor]] | None:
    """Its members, where it differs from `optimizer` only by what was added to one of them."""
    current = [set(names) for names in _names(parameters, optimizer)]
    stored = [set(group["params"]) for group in saved["param_groups"]]
    pairs = zip(current, stored, strict=False)
    nested = all(now <= then or then <= now for now, then in pairs)
    if current == stored or not nested or not all(names <= parameters.keys() for names in stored):
        return None
    return [[parameters[name] for name in group["params"]] for group in saved["param_groups"]]


def regroup(optimizer: Optimizer, members: list[list[Tensor]]) -> None:
    """A new group has the default settings, until the saved ones are loaded."""
    groups = optimizer.param_groups
    optimizer.param_groups = [
        (groups[number] if number < len(groups) else optimizer.defaults) | {"params": parameters}
        for number, parameters in enumerate(members)
    ]


@contextlib.contextmanager
def regrouped(members: Mapping[Optimizer, list[list[Tensor]]]) -> Iterator[None]:
    before = {optimizer: optimizer.param_groups for optimizer in members}
    try:
        for optimizer, groups in members.items():
            regroup(optimizer, groups)
        yield
    finally:
        for optimizer, own in before.items():
            optimizer.param_groups = own


def plan_state(
    parameters: Named, optimizer: Optimizer, saved: dict[str, Any], target: Target | None = None
) -> dict[str, Any]:
    """`saved`, with tensors to fill. `target` gives those of a back end that divides them."""
    check_groups(parameters, optimizer, saved)
    return map_state(parameters, saved, target or functools.partial(laid_out_alike, optimizer))


def laid_out_alike(optimizer: Optimizer, parameter: Tensor, key: str, value: Any) -> Any:
    """Whatever has a parameter's shape is laid out as that parameter is."""
    if not isinstance(value, Tensor) or value.shape != parameter.shape or not value.dim():
        return value
    live = optimizer.state.get(parameter, {}).get(key)
    if isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype):
        return live
    return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)


def map_state(parameters: Named, named: dict[str, Any], change: Target) -> dict[str, Any]:
    changed = {
        name: {key: change(parameters[name], key, value) for key, value in values.items()}
        for name, values in named["state"].items()
    }
    return named | {"state": changed}


def load_named_state(parameters: Named, optimizer: Optimizer, state: dict[str, Any]) -> None:
    check_groups(parameters, optimizer, state)
    numbers = {name: number for number, name in enumerate(chain(*_names(parameters, optimizer)))}
    groups = [
        saved
        | {key: group[key] for key in _IMPLEMENTATION if key in group}
        | {"params": sorted(numbers[name] for name in saved["params"])}
        for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    by_number = {numbers[name]: values for name, values in state["state"].items()}
    optimizer.load_state_dict(state | {"state": by_number, "param_groups": groups})


def _names(parameters: Named, optimizer: Optimizer) -> list[list[str]]:
    names = {parameter: name for name, parameter in parameters.items()}
    return [[names[p] for p in group["params"]] for group in optimizer.param_groups]
