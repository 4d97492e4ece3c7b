"""Each process holds a share of the weights, gradients and optimizer state."""

from dataclasses import dataclass

from paceline.engine.backend import Backend, Setup
from paceline.engine.strategies.local import Local


@dataclass(frozen=True, kw_only=True)
class FSDP:
    """Each process holds a share of the weights, gradients and optimizer state.

    Attributes:
        sync_each_batch: shard gradients after each batch, not once a step. The result is the same,
            in less memory and more time.
    """

    sync_each_batch: bool = False

    def _backend(self, setup: Setup) -> Backend:
        if setup.group.size == 1:
            return Local(setup)
        # torch's FSDP takes most of a second to import.
        from paceline.engine.strategies.fsdp.sharded import FullySharded

        return FullySharded(setup, self)
