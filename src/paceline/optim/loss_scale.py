"""fp16's dynamic loss scale."""

from typing import Any

import torch
from torch import Tensor

from paceline._torch.optim import update_scale
from paceline.tensors.device import Number


class LossScale:
    """Keeps fp16 gradients in range: it halves after an overflow, and doubles after a calm."""

    INITIAL = 2.0**16
    CALM_UPDATES = 2000

    def __init__(self, device: torch.device) -> None:
        self._scale = torch.tensor(self.INITIAL, dtype=torch.float32, device=device)
        self._calm = torch.zeros((), dtype=torch.int32, device=device)

    @property
    def value(self) -> Number:
        return self._scale.item() if self._scale.is_cpu else self._scale

    def update(self, overflowed: bool | Tensor) -> None:
        found = torch.as_tensor(overflowed, dtype=torch.float32, device=self._scale.device)
        update_scale(self._scale, self._calm, found, self.CALM_UPDATES)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "calm_updates": self._calm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale.copy_(state["scale"])
        self._calm.copy_(state["calm_updates"])
