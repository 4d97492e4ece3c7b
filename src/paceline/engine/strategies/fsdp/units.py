"""Which modules are gathered and freed as one."""

from collections import Counter

from torch import nn


def separable(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """Those that share no parameter with the rest of the model. The others stay with the root."""
    everywhere = _uses(model)
    return [
        unit
        for unit in units
        if all(everywhere[parameter] == count for parameter, count in _uses(unit).items())
    ]


def _uses(module: nn.Module) -> Counter[int]:
    """How many distinct modules hold each parameter."""
    return Counter(id(p) for part in module.modules() for p in part.parameters(recurse=False))
