"""Turn batches into an update."""

from paceline.engine.engine import Engine
from paceline.engine.loss import Loss
from paceline.engine.outcomes import Result, Update

__all__ = ["Engine", "Loss", "Result", "Update"]
