"""Find the other processes and talk to them."""

from paceline.group.bootstrap.startup import init
from paceline.group.group import Group
from paceline.group.monitor.flight_recorder import OutOfStepError
from paceline.tensors.per_process import PerProcess
from paceline.tensors.rng import seed

__all__ = ["Group", "OutOfStepError", "PerProcess", "init", "seed"]
