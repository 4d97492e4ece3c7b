"""`paceline accelerate`."""

from paceline.compat.commands import main
from paceline.compat.commands.launch import read_plan

__all__ = ["main", "read_plan"]
