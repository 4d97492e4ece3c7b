"""Find the other ranks and talk to them. The other parts do so through a `Communicator`."""

from paceline.group.bootstrap.startup import init
from paceline.group.communicator import Communicator as Communicator
from paceline.group.group import Grid, Group, comm_of as comm_of, seed
from paceline.group.monitor.flight_recorder import OutOfStepError
from paceline.tensors.sharded import PerProcess

__all__ = ["Grid", "Group", "OutOfStepError", "PerProcess", "init", "seed"]
