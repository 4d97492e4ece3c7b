"""Find the other processes and talk to them."""

from paceline.group.bootstrap.startup import init
from paceline.group.group import Group, seed
from paceline.group.monitor.flight_recorder import OutOfStepError
from paceline.tensors.sharded import PerProcess

__all__ = ["Group", "OutOfStepError", "PerProcess", "init", "seed"]
