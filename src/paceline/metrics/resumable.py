"""`Resumable`: a torchmetrics metric in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from paceline.group import PerProcess
from paceline.metrics import states
from paceline.metrics.accumulators import inherited


class Resumable:
    """Hands a torchmetrics metric or collection to `Checkpoints`. Go on using the metric itself.

    The metric's own `state_dict` leaves out what it has seen. This one holds every process's
    share, and loads on any number of processes.
    """

    def __init__(self, metric: Any) -> None:
        if not states.is_torchmetric(metric):
            raise TypeError(
                f"Resumable takes a torchmetrics metric, not a {type(metric).__name__}. "
                "Hand Mean, Sum, Min and Max to Checkpoints as they are."
            )
        self._metric = metric

    def state_dict(self) -> dict[str, Any]:
        return {"share": PerProcess(states.snapshot(self._metric))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        states.restore(self._metric, inherited(state["share"]))
