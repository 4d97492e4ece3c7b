"""Sharding replaces a model's parameters. Its optimizers, and their state, must follow."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer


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
            for parameter, state in zip(group["params"], states, strict=True):
                if state:
                    optimizer.state[parameter] = {k: _like(parameter, v) for k, v in state.items()}


def _like(parameter: Tensor, value: Any) -> Any:
    whole = type(value) is Tensor and value.dim() > 0 and value.shape == parameter.shape
    if not (whole and isinstance(parameter, DTensor)):
        return value
    shard = distribute_tensor(value, parameter.device_mesh, parameter.placements)
    return shard.to(parameter.device)
