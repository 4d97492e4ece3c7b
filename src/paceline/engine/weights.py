"""A model's weights as a whole, however they are spread."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.group.link import Link


@torch.no_grad()
def whole_weights(model: nn.Module, link: Link) -> dict[str, Any]:
    """A CPU copy on the main process, gathered a tensor at a time. Tied weights stay tied."""
    link.barrier("weights")
    whole: dict[str, Any] = {}
    copies: dict[int, Any] = {}
    with link.guarded("weights"):
        for key, value in model.state_dict(keep_vars=True).items():
            if not isinstance(value, Tensor):
                whole[key] = value
                continue
            if id(value) not in copies:
                full = value.full_tensor() if hasattr(value, "full_tensor") else value
                copies[id(value)] = full.detach().to("cpu", copy=True) if link.rank == 0 else None
            whole[key] = copies[id(value)]
    return whole if link.rank == 0 else {}
