"""Give batches to ranks."""

from paceline.data.sharder import shard
from paceline.data.shards import Shards
from paceline.data.steps import Step, Steps

__all__ = ["Shards", "Step", "Steps", "shard"]
