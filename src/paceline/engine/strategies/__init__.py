"""The ways to spread a model over processes. Each is a frozen dataclass that builds a `Backend`."""

from paceline.engine.strategies.ddp import DDP
from paceline.engine.strategies.fsdp import FSDP

Strategy = DDP | FSDP

__all__ = ["DDP", "FSDP", "Strategy"]
