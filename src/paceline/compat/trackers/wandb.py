"""Accelerate's Weights & Biases tracker."""

from typing import Any

from paceline import tracking
from paceline.compat.trackers.base import SinkTracker


class WandBTracker(SinkTracker):
    name = "wandb"
    requires_logging_directory = False

    def __init__(self, run_name: str, **kwargs: Any) -> None:
        self.run_name = run_name
        super().__init__(tracking.WandB(**{"project": run_name} | kwargs))

    @property
    def tracker(self) -> Any:
        return self._sink.run

    run = tracker

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        # Scripts log W&B's own images, tables and histograms, which only its run understands.
        # The run hands them to a process of its own, and so waits for no server.
        if self._is_open and self._outlet.is_open:
            self.tracker.log(values, step=step, **kwargs)
        else:
            super().log(values, step)

    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        import wandb

        images = {name: list(map(wandb.Image, found)) for name, found in values.items()}
        self.log(images, step, **kwargs)

    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        import wandb

        table = wandb.Table(columns=columns, data=data, dataframe=dataframe)
        self.log({table_name: table}, step, **kwargs)
