"""DeepSpeed's ZeRO shards the optimizer's state, then the gradients, then the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.parallel.backend import Backend, Setup
from paceline.parallel.deepspeed.config import checked
from paceline.tensors.determinism import refusal


@dataclass(frozen=True)
class DeepSpeed:
    """ZeRO 1, 2 or 3, with or without offloading, on the `deepspeed` package.

    Attributes:
        config: DeepSpeed's own, as a mapping or the path of a JSON file. Batch size, accumulation,
            clipping and precision come from Paceline: leave them out, or write "auto".
    """

    config: dict[str, Any] | Path | str

    def __post_init__(self) -> None:
        checked(self.config)

    def _backend(self, setup: Setup) -> Backend:
        if setup.bitwise:
            raise refusal("DeepSpeed sums gradients in an order of its own", "Use DDP or FSDP")
        from paceline.parallel.deepspeed.start import start

        return start(setup, checked(self.config))
