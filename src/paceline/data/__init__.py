"""Give batches to ranks."""

from paceline.data.sharder import shard
from paceline.data.steps import Step, Steps

__all__ = ["Step", "Steps", "shard"]
