"""Accelerate's MLflow tracker."""

import contextlib
import json
import math
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from paceline import tracking
from paceline.compat.data import loops
from paceline.compat.trackers.base import SinkTracker, on_main_process
from paceline.compat.utils import environment
from paceline.environment import patched
from paceline.group.late_checks import user_level
from paceline.tracking.mlflow import legal_key
from paceline.tracking.outlet import default_timeout
from paceline.tracking.values import hyperparameters

_LONGEST_PARAMETER = 6000


class _Sink(tracking.MLflow):
    """Takes its run from a tracker's settings, as they are when it opens."""

    def __init__(self, tracker: "MLflowTracker") -> None:
        super().__init__(tracker.experiment_name)
        self._tracker = tracker
        self.parent: Any = None

    def _open(self) -> None:
        super()._open()
        self._last_steps.clear()  # As in Accelerate, a continued run takes earlier steps again.

    def _create_experiment(self, name: str) -> Any:
        folder = self._tracker.logging_dir
        return self.client.create_experiment(name, folder and os.fspath(folder))

    def _run(self) -> Any:
        wanted = self._tracker
        tags = {name: str(value) for name, value in (wanted.tags or {}).items()}
        if wanted.description:
            tags["mlflow.note.content"] = wanted.description
        if not wanted.run_id:
            if self.parent is not None:
                tags["mlflow.parentRunId"] = self.parent.info.run_id
            experiment = self._experiment_id()
            return self.client.create_run(experiment, tags=tags, run_name=wanted.run_name)
        run = self.client.get_run(wanted.run_id)
        self.client.update_run(wanted.run_id, status="RUNNING")
        for name, value in tags.items():
            self.client.set_tag(wanted.run_id, name, value)
        return run


class MLflowTracker(SinkTracker):
    """MLflow's environment variables win over the arguments.

    `logging_dir` is where a new experiment keeps its artifacts.
    """

    name = "mlflow"
    requires_logging_directory = False

    def __init__(
        self,
        experiment_name: str | None = None,
        logging_dir: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        tags: dict[str, Any] | str | None = None,
        nested_run: bool = False,
        run_name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.experiment_name = environment.text("MLFLOW_EXPERIMENT_NAME") or experiment_name
        self.logging_dir = logging_dir
        self.run_id = environment.text("MLFLOW_RUN_ID") or run_id
        self.tags = _parsed_tags(environment.text("MLFLOW_TAGS") or tags)
        self.nested_run = environment.flag("MLFLOW_NESTED_RUN", bool(nested_run))
        self.run_name = run_name
        self.description = description
        super().__init__(_Sink(self), "MLflow")

    def start(self) -> None:
        if self._is_open:
            return
        # MLflow's active run belongs to a thread, so the sink's cannot look it up.
        imported = sys.modules.get("mlflow")
        self._sink.parent = imported.active_run() if imported and self.nested_run else None
        super().start()
        if self._is_open and self._outlet.is_open:
            # So that the script's own `mlflow.log_…` calls go to this run, not to a new one.
            with _impatient_mlflow() as mlflow:
                active = mlflow.active_run()
                if active is None or (self.nested_run and active.info.run_id != self._sink.run_id):
                    mlflow.set_experiment(experiment_id=self.tracker.info.experiment_id)
                    mlflow.start_run(self._sink.run_id, nested=self.nested_run)

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        settings = hyperparameters(values) if self._is_open else {}
        for name, value in list(settings.items()):
            if len(str(value)) > _LONGEST_PARAMETER:
                del settings[name]
                warnings.warn(
                    f"mlflow cannot record the setting {name!r}, which is longer than "
                    f"{_LONGEST_PARAMETER} characters. Log it as an artifact.",
                    stacklevel=user_level(),
                )
        super().store_init_configuration(settings)

    def finish(self) -> None:
        has_run = self._is_open and self._outlet.is_open
        super().finish()
        if has_run:
            with _impatient_mlflow() as mlflow:
                if (active := mlflow.active_run()) and active.info.run_id == self._sink.run_id:
                    mlflow.end_run()

    @property
    def tracker(self) -> Any:
        return self._sink.client.get_run(self._sink.run_id)

    active_run = tracker

    @on_main_process
    def log_figure(self, figure: Any, artifact_file: str, **save_kwargs: Any) -> None:
        self._sink.client.log_figure(self._sink.run_id, figure, artifact_file, **save_kwargs)

    @on_main_process
    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        self._sink.client.log_artifact(self._sink.run_id, local_path, artifact_path)

    @on_main_process
    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        self._sink.client.log_artifacts(self._sink.run_id, local_dir, artifact_path)

    def _log_numbers(self, values: dict[str, float], step: int, options: dict[str, Any]) -> None:
        import mlflow

        metrics = {legal_key(name): value for name, value in values.items()}
        mlflow.log_metrics(metrics, step=step, **{"run_id": self._sink.run_id} | options)


def _parsed_tags(tags: dict[str, Any] | str | None) -> dict[str, Any] | None:
    if not isinstance(tags, str):
        return tags
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(parsed := json.loads(tags), dict):
            return parsed
    raise ValueError(
        f"MLflow's tags, from tags or MLFLOW_TAGS, are {tags!r}. Give a dict, or one in JSON."
    )


@contextlib.contextmanager
def _impatient_mlflow() -> Iterator[Any]:
    """MLflow's active run belongs to a thread, so these calls cannot go to the sink's."""
    import mlflow

    seconds = str(math.ceil(default_timeout(loops.world()) / 4))
    with patched(MLFLOW_HTTP_REQUEST_TIMEOUT=seconds, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"):
        try:
            yield mlflow
        except mlflow.MlflowException as error:
            warnings.warn(
                f"MLflow's active run could not be started or ended: {error}", stacklevel=5
            )
