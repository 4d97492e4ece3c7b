"""`Accelerator`. Its many members are divided by subject, a base class to a file."""

from paceline.compat.accelerator.recording import Recording
from paceline.compat.accelerator.saving import Saving
from paceline.compat.accelerator.training import Training


class Accelerator(Training, Saving, Recording):
    """Accelerate's `Accelerator`, on Paceline's parts. Two of them share only the processes."""
