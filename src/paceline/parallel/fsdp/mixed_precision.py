"""The weights that can be gathered in autocast's dtype without changing the result.

Autocast rounds them anyway, and keeps each rounded copy for the backward pass. Gathered in float32,
the whole model would so pile up on every process. Norms and embeddings compute in float32.
"""

import torch
from torch import nn

from paceline.model.parameters import holders

# Smaller layers save little, and are the gates and heads that models run with autocast off.
_LARGE = 1 << 16
_ROUNDING = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]


def rounded_by_autocast(model: nn.Module) -> set[nn.Parameter]:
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
