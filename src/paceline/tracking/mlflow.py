"""The `MLflow` sink."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from typing import Any, Self

import xxhash

from paceline.environment import patched
from paceline.extras import require
from paceline.tracking.names import encodable, file_name
from paceline.tracking.outlet import current_call, warn_of_replay
from paceline.tracking.summaries import Histogram, Table
from paceline.tracking.values import Hyperparameter, Image, Value, as_json

_ID_TAG = "paceline.id"
_LONGEST_KEY = 240
_MOST_METRICS = 1000  # In one request.


class MLflow:
    """Logs to an MLflow run, which is `run_id` for `client`.

    `experiment` is a name, created if need be; it and `tracking_uri` default to MLflow's own
    settings. Given an `id` of your choice, it continues the experiment's run that was started with
    that id, where there is one. MLflow cannot replace values, so steps that the run has already
    are left out. Values other than numbers become artifacts.
    """

    background = True
    client: Any
    run_id: str

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        id: str | None = None,
        tracking_uri: str | os.PathLike[str] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        self._experiment, self._name, self._id = experiment, name or id, id
        self._uri = None if tracking_uri is None else os.fspath(tracking_uri)
        self._tags = dict(tags or {})

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # Its retries would draw from Python's global generator, in the middle of a step.
            stack.enter_context(patched(MLFLOW_HTTP_REQUEST_BACKOFF_JITTER="0"))
            self._open()
            self._stack = stack.pop_all()
        return self

    def _open(self) -> None:
        self._mlflow = require("mlflow", extra="mlflow", package="mlflow-skinny")
        self.client = self._mlflow.MlflowClient(self._uri)
        run = self._run()
        self.run_id = run.info.run_id
        self._parameters = dict(run.data.params)
        # The client's runs give each metric's latest value, but not its step.
        self._last_steps = {
            key: max(each.step for each in self.client.get_metric_history(self.run_id, key))
            for key in run.data.metrics
        }
        self._warned = False
        self._metrics: list[Any] = []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        with self._stack:
            self._stack.callback(self.client.set_terminated, self.run_id, status)
            self._send_metrics()

    def log(self, values: Mapping[str, Value], step: int) -> None:
        call = current_call.get()
        now = int(1000 * (call.made_at if call else time.time()))
        for name, value in values.items():
            if isinstance(value, Image):
                self.client.log_image(self.run_id, value.pil(), f"{file_name(name)}/{step}.png")
            elif isinstance(value, Table | Histogram):
                self.client.log_dict(self.run_id, as_json(value), f"{file_name(name)}/{step}.json")
            elif isinstance(value, str):
                self.client.log_text(self.run_id, encodable(value), f"{file_name(name)}/{step}.txt")
            elif step > self._last_steps.get(key := legal_key(name), -1):
                self._metrics.append(self._mlflow.entities.Metric(key, float(value), now, step))
            elif not self._warned:
                self._warned = True
                warn_of_replay(self, step, max(self._last_steps.values()))
        # A server that is slower than the steps keeps up by taking many in each request.
        if not (call and call.is_followed) or len(self._metrics) >= _MOST_METRICS:
            self._send_metrics()

    def log_hyperparameters(self, values: Mapping[str, Hyperparameter]) -> None:
        self._send_metrics()
        entities, parameters, tags = self._mlflow.entities, [], []
        for name, value in values.items():
            key, text = legal_key(name), encodable(str(value))
            if key not in self._parameters:
                parameters.append(entities.Param(key, text))
            elif self._parameters[key] != text:  # MLflow refuses to change a parameter.
                tags.append(entities.RunTag(f"changed.{key}", text))
        self.client.log_batch(self.run_id, params=parameters, tags=tags)
        self._parameters |= {each.key: each.value for each in parameters}

    def _send_metrics(self) -> None:
        metrics, self._metrics = self._metrics, []
        if metrics:
            self.client.log_batch(self.run_id, metrics=metrics)

    def _experiment_id(self) -> Any:
        variables = self._mlflow.environment_variables
        name = self._experiment or variables.MLFLOW_EXPERIMENT_NAME.get()
        if name is None and (known := variables.MLFLOW_EXPERIMENT_ID.get()):
            return known
        found = self.client.get_experiment_by_name(name := name or "Default")
        return found.experiment_id if found else self._create_experiment(name)

    def _create_experiment(self, name: str) -> Any:
        return self.client.create_experiment(name)

    def _run(self) -> Any:
        experiment_id, tags = self._experiment_id(), dict(self._tags)
        if self._id is not None:
            # A digest, since the filter language cannot quote every text.
            tags[_ID_TAG] = digest = xxhash.xxh3_128_hexdigest(ascii(self._id).encode())
            for run in self.client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{digest}'"):
                self.client.update_run(run.info.run_id, status="RUNNING")
                return run
        return self.client.create_run(experiment_id, tags=tags, run_name=self._name)


def legal_key(name: str) -> str:
    """`name` in the characters that MLflow allows. It also refuses what could leave a folder."""
    parts = (re.sub(r"^\.|[^\w. -]", "_", part) or "_" for part in name.split("/"))
    return "/".join(parts)[:_LONGEST_KEY]
