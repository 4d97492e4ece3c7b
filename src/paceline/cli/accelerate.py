"""`paceline accelerate`. The commands are in compat, since libraries import them too."""

from paceline.compat.commands import main
from paceline.compat.commands.launch import launch_command_parser, read_plan

__all__ = ["main", "read_plan"]

_parser = launch_command_parser  # Its flags are part of the public surface.
