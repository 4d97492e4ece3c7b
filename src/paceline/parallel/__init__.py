"""The ways to spread a model over processes. Each is a frozen dataclass that builds a `Backend`."""

from paceline.parallel.ddp import DDP
from paceline.parallel.deepspeed import DeepSpeed
from paceline.parallel.fsdp import FSDP
from paceline.parallel.megatron import Megatron

Strategy = DDP | FSDP | DeepSpeed | Megatron

__all__ = ["DDP", "FSDP", "DeepSpeed", "Megatron", "Strategy"]
