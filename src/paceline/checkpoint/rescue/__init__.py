"""`save_on_failure`: when a process is lost, the survivors save the last finished step."""

from paceline.checkpoint.rescue.rescuer import Rescuer

__all__ = ["Rescuer"]
