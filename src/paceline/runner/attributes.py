"""Finding the objects with state among a runner's attributes."""

import random
from typing import Any

import numpy as np
from torch import Generator, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

_GENERATORS = (Generator, np.random.Generator, np.random.RandomState, random.Random)


def has_state(value: Any) -> bool:
    if isinstance(value, type | DataLoader | Dataset):  # `Steps` saves the position in the data.
        return False
    return isinstance(value, (nn.Parameter, *_GENERATORS)) or hasattr(value, "load_state_dict")


def measures(module: nn.Module) -> bool:
    """Whether it is from torchmetrics, or a container of such. Some have parameters, as FID."""
    if hasattr(module, "metric_state"):
        return True
    is_container = isinstance(module, nn.ModuleDict | nn.ModuleList)
    return is_container and all(map(measures, module.children()))


def find_registered(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes with state, but for those that another one holds."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in sorted(attributes.items()):
        items = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list | tuple) and any(map(has_state, items)):
            raise TypeError(f"{name} hides objects with state. Give each an attribute of its own.")
        if has_state(value) and name not in ("_steps", "train_loader", "eval_loader"):
            found.setdefault(id(value), (name, value))
    for _, value in list(found.values()):
        is_module = isinstance(value, nn.Module)
        parts = [*value.modules(), *value.parameters()][1:] if is_module else []
        for part in [*parts, *getattr(value, "_schedulers", ())]:
            found.pop(id(part), None)
    return dict(found.values())


def optimizers_by_model(
    registered: dict[str, Any], models: dict[str, nn.Module], schedulers: list[LRScheduler]
) -> dict[str, list[Optimizer]]:
    found: dict[str, list[Optimizer]] = {name: [] for name in models}
    optimizers = {name: each for name, each in registered.items() if isinstance(each, Optimizer)}
    for name, optimizer in optimizers.items():
        trained = {p for group in optimizer.param_groups for p in group["params"]}
        owners = [each for each in models if trained <= set(models[each].parameters())]
        if len(owners) != 1:
            raise ValueError(
                f"{name} must train exactly one of the models {list(models)}. Put modules and "
                "parameters that are trained together in one module, such as an nn.ModuleDict."
            )
        found[owners[0]].append(optimizer)
    if not optimizers or any(each.optimizer not in optimizers.values() for each in schedulers):
        raise ValueError("An optimizer is missing. Assign each to an attribute, as self.optimizer.")
    return found
