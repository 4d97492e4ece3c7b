"""Give batches to ranks."""

from paceline.data.one_pass import shard
from paceline.data.steps import Step, Steps

__all__ = ["Step", "Steps", "shard"]
