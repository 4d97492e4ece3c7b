"""Accelerate's TensorBoard tracker."""

import os
from typing import Any

from paceline import tracking
from paceline.compat.trackers.base import SinkTracker, on_main_process


class TensorBoardTracker(SinkTracker):
    name = "tensorboard"
    requires_logging_directory = True

    def __init__(self, run_name: str, logging_dir: str | os.PathLike[str], **kwargs: Any) -> None:
        self.run_name = run_name
        self.logging_dir = os.path.join(logging_dir, run_name)
        super().__init__(tracking.TensorBoard(self.logging_dir, **kwargs))

    @property
    def tracker(self) -> Any:
        return self._sink.writer

    writer = tracker

    @on_main_process
    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        for name, images in values.items():
            self.tracker.add_images(name, images, global_step=step, **kwargs)

    def _log_numbers(self, values: dict[str, float], step: int, options: dict[str, Any]) -> None:
        self._sink.log({}, step)  # It marks where a continued run starts.
        for name, value in values.items():
            self.tracker.add_scalar(name, value, step, **options)
