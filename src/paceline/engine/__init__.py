"""Turn batches into an update."""

from paceline.engine.engine import Engine
from paceline.engine.loss import Loss, count_samples
from paceline.engine.outcomes import Result, Update

__all__ = ["Engine", "Loss", "Result", "Update", "count_samples"]
