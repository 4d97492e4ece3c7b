"""Store and restore state."""

from paceline.checkpoint.checkpoints import Checkpoints

__all__ = ["Checkpoints"]
