"""The ways to spread a model over processes. Each is a frozen dataclass that builds a `Backend`."""

from paceline.engine.strategies.ddp import DDP
from paceline.engine.strategies.deepspeed import DeepSpeed
from paceline.engine.strategies.fsdp import FSDP
from paceline.engine.strategies.megatron import Megatron

Strategy = DDP | FSDP | DeepSpeed | Megatron

__all__ = ["DDP", "FSDP", "DeepSpeed", "Megatron", "Strategy"]
