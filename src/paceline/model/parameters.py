"""Sharding replaces a model's parameters. Its optimizers, and their state, must follow."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.tensors.sharded import fill, is_dtensor


@contextlib.contextmanager
def rebinding(model: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Put around whatever replaces the parameters. They are matched by name."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    held = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            states = [optimizer.state.pop(parameter, None) for parameter in group["params"]]
            held.append((optimizer, group, [names[id(p)] for p in group["params"]], states))
            group["params"].clear()  # Or the whole model would stay in memory beside its shards.
    try:
        yield
    finally:
        replaced = dict(model.named_parameters())
        for optimizer, group, members, states in held:
            group["params"].extend(replaced[name] for name in members)
            for parameter in group["params"]:
                if state := states.pop(0):
                    optimizer.state[parameter] = {
                        key: value if key == "step" else _like(parameter, value)
                        for key, value in state.items()
                    }


def holders(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """Each parameter's modules, with its name in each. A tied one has several."""
    found: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(parameter, []).append((module, name))
    return found


def _like(parameter: Tensor, value: Any) -> Any:
    if type(value) is not Tensor:
        return value
    if not is_dtensor(parameter) or value.shape != parameter.shape:
        return value.to(parameter.device) if value.shape == parameter.shape else value
    share = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
    fill(share, value)
    return share
