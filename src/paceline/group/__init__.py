"""Find the other processes and talk to them."""

from paceline.group.group import Group
from paceline.group.guard import OutOfStepError
from paceline.group.per_process import PerProcess
from paceline.group.randomness import seed
from paceline.group.startup import init

__all__ = ["Group", "OutOfStepError", "PerProcess", "init", "seed"]
