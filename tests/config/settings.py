"""Dataclasses for the config tests."""

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Replicated:
    sync_each_batch: bool = False


@dataclass(frozen=True, kw_only=True)
class Sharded:
    sync_each_batch: bool = False
    size: int | None = None
    wrap: tuple[str | type, ...] = ()
    styles: Mapping[str, str] | Literal["auto"] | None = None

    def __post_init__(self):
        if self.size is not None and self.size < 1:
            raise ValueError(f"size={self.size}: must be at least 1.")


@dataclass(frozen=True)
class BigVendor:
    config: Mapping[str, Any] | str | os.PathLike[str]


class Norm(enum.Enum):
    LAYER = "layer"
    RMS = "rms"


@dataclass
class Optim:
    lr: float = 1e-3
    """The peak learning rate."""
    betas: tuple[float, float] = (0.9, 0.99)  # Decay of 100% of the moments.


@dataclass
class Average:
    decay: float = 0.999


@dataclass
class Settings:
    """Train a small model.

    Attributes:
        epochs: Passes over the data.
    """

    # What to call the run.
    name: str = "run"
    epochs: int = 1
    shuffle: bool = field(default=False, metadata={"help": "Draw a new order each epoch."})
    note: str | None = None
    keep: int | None = 2
    folder: Path = Path("runs")
    precision: Literal["bf16", "fp16"] | None = None
    norm: Norm = Norm.LAYER
    widths: list[int] = field(default_factory=list)
    weights: dict[int, float] = field(default_factory=dict)
    optim: Optim = field(default_factory=Optim)
    tuned: Optim = field(default_factory=lambda: Optim(lr=0.5))
    average: Average | None = None
    strategy: Replicated | Sharded | BigVendor = field(default=Replicated())
