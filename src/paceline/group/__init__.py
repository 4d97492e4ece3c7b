"""Find the other processes and talk to them."""

from paceline.group.bootstrap.startup import init
from paceline.group.group import Grid, Group, seed
from paceline.group.monitor.flight_recorder import OutOfStepError
from paceline.tensors.sharded import PerProcess

__all__ = ["Grid", "Group", "OutOfStepError", "PerProcess", "init", "seed"]
