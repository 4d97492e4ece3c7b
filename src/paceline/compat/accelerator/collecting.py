"""An `Accelerator`'s collectives. Every process makes these calls."""

from typing import Any

from paceline.compat.accelerator.core import Core
from paceline.compat.data import loops, metric_gathering
from paceline.compat.utils import operations


class Collecting(Core):
    def gather(self, tensor: Any) -> Any:
        return operations.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Every process's samples in order, without those that the loader added as padding."""
        return metric_gathering.gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return operations.reduce(tensor, reduction, scale)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        return operations.pad_across_processes(tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        """Any one process may call it. It sends nothing."""
        self._trigger = True

    def check_trigger(self) -> bool:
        """Whether any process has set the trigger since the last check."""
        mine, self._trigger = self._trigger, False
        return any(loops.together().all_gather("check_trigger", mine))
