"""Turn batches into an update."""

from paceline.engine.engine import Engine
from paceline.engine.loss import Loss, Result, count_samples
from paceline.optim.update import Update

__all__ = ["Engine", "Loss", "Result", "Update", "count_samples"]
