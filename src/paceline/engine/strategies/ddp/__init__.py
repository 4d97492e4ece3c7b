"""Every process holds the whole model, and gradients are summed."""

from dataclasses import dataclass

from paceline.engine.backend import Backend, Setup
from paceline.engine.strategies.ddp.replicated import Replicated
from paceline.engine.strategies.local import Local


@dataclass(frozen=True, kw_only=True)
class DDP:
    """Every process holds the whole model.

    Attributes:
        sync_each_batch: sum gradients after each batch, not once a step. The result is the same.
        bucket_mb: how much gradient is sent at a time, while the backward pass goes on.
    """

    sync_each_batch: bool = False
    bucket_mb: float = 25.0

    def _backend(self, setup: Setup) -> Backend:
        return Local(setup) if setup.group.size == 1 else Replicated(setup, self)
