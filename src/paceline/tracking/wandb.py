"""The `WandB` sink."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from paceline.extras import require
from paceline.tracking.names import encodable, file_name
from paceline.tracking.outlet import warn_of_replay
from paceline.tracking.summaries import Histogram, Table
from paceline.tracking.values import Hyperparameter, Image, Value


class WandB:
    """Logs to a Weights & Biases run, which is `run`. `options` go to `wandb.init`.

    Given an `id`, it continues the run of that id, where there is one. W&B cannot replace values,
    so steps that the run has already are left out.
    """

    background = True
    run: Any

    def __init__(self, **options: Any) -> None:
        self._options = options

    def __enter__(self) -> Self:
        self._wandb = require("wandb", extra="wandb")
        options = dict(self._options)
        if options.get("id") and not self._is_offline() and not self._resumes_its_own_way():
            options["resume"] = "allow"
        self.run = self._wandb.init(**options)
        self._next_new_step = self.run.step if self.run.resumed else 0
        self._note: Path | None = None
        if options.get("id") and self.run.offline:
            # Offline there is no server to ask, and syncing joins the starts that share an id.
            name = file_name(f"{self.run.project}/{self.run.id}")
            self._note = Path(self.run.dir).parents[1] / f"next-step-{name}"
            noted = self._note.read_text() if self._note.exists() else ""
            self._next_new_step = int(noted or 0)
        self._step: int | None = None
        self._warned = False
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.run.finish(exit_code=0 if kind is None else 1)
        self._note_finished_step()

    def log(self, values: Mapping[str, Value], step: int) -> None:
        if step < self._next_new_step:
            if not self._warned:
                self._warned = True
                warn_of_replay(self, step, self._next_new_step - 1)
            return
        self.run.log({name: self._converted(value) for name, value in values.items()}, step=step)
        if step != self._step:  # W&B holds a step's values back until a later step comes.
            self._note_finished_step()
            self._step = step

    def log_hyperparameters(self, values: Mapping[str, Hyperparameter]) -> None:
        settings = {name: self._converted(value) for name, value in values.items()}
        self.run.config.update(settings, allow_val_change=True)

    def _converted(self, value: Any) -> Any:
        if isinstance(value, Image):
            return self._wandb.Image(value.pil())
        if isinstance(value, Histogram):
            return self._wandb.Histogram(np_histogram=(value.counts, value.edges))
        if isinstance(value, Table):
            columns = list(map(encodable, value.columns))
            rows = [list(map(self._converted, row)) for row in value.rows]
            return self._wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
        return encodable(value) if isinstance(value, str) else value

    def _is_offline(self) -> bool:
        given = self._options.get("settings")
        mode = given.get("mode") if isinstance(given, Mapping) else None
        if isinstance(given, self._wandb.Settings) and "mode" in given.model_fields_set:
            mode = given.mode
        mode = self._options.get("mode") or mode or self._wandb.setup().settings.mode
        return mode in ("offline", "dryrun")

    def _resumes_its_own_way(self) -> bool:
        return any(self._options.get(name) for name in ("resume", "resume_from", "fork_from"))

    def _note_finished_step(self) -> None:
        if self._note is not None and self._step is not None:
            self._note.write_text(str(self._step + 1))
