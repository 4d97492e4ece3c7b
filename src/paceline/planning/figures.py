"""What a planned process finds. It imports no torch, so that the command itself needs none."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "weights", "gradients", "optimizer state", "activations", "gathered weights", "temporary"
]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of the processes of one stage. Sizes are in bytes.

    Attributes:
        peak: by kind, at the moment of the greatest total.
        sent: in one step, by axis.
        unsharded: the most gradient that FSDP held whole between two microbatches.
        guessed: the operators whose results' shapes depended on values.
    """

    grid: dict[str, int]
    strategy: str
    settings: dict[str, object]
    updates: int
    batches: int  # In a step, over all processes.
    peak: dict[Kind, int]
    largest_activation: int
    sent: dict[str, int]
    unsharded: int
    recomputes: bool
    guessed: list[str]

    @property
    def total(self) -> int:
        return sum(self.peak.values())

    @property
    def microbatches(self) -> int:
        """Of one process."""
        return -(-self.batches // self.grid["data"])
