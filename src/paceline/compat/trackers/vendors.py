"""Accelerate's trackers for Aim, ClearML, Comet, DVCLive, SwanLab and Trackio.

The options of each go to the call that starts its library's run.
"""

import copy
import os
from typing import Any

from paceline.compat.trackers.library import LibraryTracker, Options
from paceline.compat.utils import environment


class AimTracker(LibraryTracker):
    name = "aim"
    requires_logging_directory = True
    writer = LibraryTracker.tracker
    _takes_own_objects = True

    def __init__(
        self, run_name: str, logging_dir: str | os.PathLike[str] | None = ".", **kwargs: Any
    ) -> None:
        super().__init__(run_name, **kwargs)
        self.aim_repo_path = logging_dir

    def log_images(
        self,
        values: dict[str, Any],
        step: int | None = None,
        kwargs: dict[str, Options] | None = None,
    ) -> None:
        """Each value is an image, or an image and its caption.

        `kwargs` holds options under "aim_image" and "track".
        """
        self._send("log_images", self._write_images, copy.deepcopy(values), step, kwargs or {})

    def _begin(self) -> Any:
        folder = self.aim_repo_path and os.fspath(self.aim_repo_path)
        run = self._library.Run(**{"repo": folder} | self.init_kwargs)
        run.name = self.run_name
        return run

    def _configure(self, values: dict[str, Any]) -> None:
        self._run["hparams"] = values

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        for name, value in values.items():
            tracked = self._library.Text(value) if isinstance(value, str) else value
            self._run.track(tracked, name=name, step=step, **options)

    def _write_images(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        for name, value in values.items():
            pixels, caption = value if isinstance(value, tuple) else (value, "")
            image = self._library.Image(pixels, caption=caption, **options.get("aim_image", {}))
            self._write({name: image}, step, options.get("track", {}))

    def _end(self) -> None:
        self._run.close()


class ClearMLTracker(LibraryTracker):
    """Where the script has started a task itself, it logs to that one and leaves it open."""

    name = "clearml"
    task = LibraryTracker.tracker
    _plain_types = (int, float)

    def __init__(self, run_name: str | None = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)

    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self._send("log_images", self._write_images, copy.deepcopy(values), step, kwargs)

    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Without `columns`, the first row of `data` names them."""
        if dataframe is not None:
            table = dataframe
        elif data is not None:
            table = [columns, *data] if columns else data
        else:
            raise ValueError(f"The table {table_name!r} has no rows. Pass data or dataframe.")
        self._send(
            "log_table", self._write_tables, {table_name: copy.deepcopy(table)}, step, kwargs
        )

    def _begin(self) -> Any:
        current = self._library.Task.current_task()
        self._owns_task = current is None
        names = {
            "project_name": environment.text("CLEARML_PROJECT") or self.run_name,
            "task_name": environment.text("CLEARML_TASK") or self.run_name,
        }
        return self._library.Task.init(**names | self.init_kwargs) if self._owns_task else current

    def _configure(self, values: dict[str, Any]) -> None:
        self._run.connect_configuration(values)

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        logger = self._run.get_logger()
        for name, value in values.items():
            if step is None:
                logger.report_single_value(name, value, **options)
            else:
                logger.report_scalar(*_title_and_series(name), value, step, **options)

    def _write_images(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        report = self._run.get_logger().report_image
        for name, image in values.items():
            report(*_title_and_series(name), iteration=step, image=image, **options)

    def _write_tables(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        report = self._run.get_logger().report_table
        for name, table in values.items():
            report(*_title_and_series(name), iteration=step, table_plot=table, **options)

    def _end(self) -> None:
        if self._owns_task:
            self._run.close()


def _title_and_series(name: str) -> tuple[str, str]:
    """So that `train_loss` and `eval_loss` share one of ClearML's plots."""
    series, _, title = name.partition("_")
    return (title, series) if title and series in ("train", "eval", "test") else (name, "train")


class CometMLTracker(LibraryTracker):
    name = "comet_ml"
    writer = LibraryTracker.tracker

    def _begin(self) -> Any:
        return self._library.start(**{"project_name": self.run_name} | self.init_kwargs)

    def _configure(self, values: dict[str, Any]) -> None:
        self._run.log_parameters(values)

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        if step is not None:
            self._run.set_step(step)
        for name, value in values.items():
            if isinstance(value, str):
                self._run.log_other(name, value)
            else:
                self._run.log_metric(name, value, step=step, **options)

    def _end(self) -> None:
        self._run.end()


class DVCLiveTracker(LibraryTracker):
    """It logs to `live` if that is given. DVCLive has no use for `run_name`."""

    name = "dvclive"
    live = LibraryTracker.tracker

    def __init__(self, run_name: str | None = None, live: Any = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self._run = self._given = live

    def _begin(self) -> Any:
        return self._library.Live(**self.init_kwargs) if self._given is None else self._given

    def _configure(self, values: dict[str, Any]) -> None:
        self._run.log_params(values)

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        if step is not None:
            self._run.step = step
        for name, value in values.items():
            self._run.log_metric(name, value, **options)
        self._run.next_step()

    def _end(self) -> None:
        self._run.end()


class SwanLabTracker(LibraryTracker):
    name = "swanlab"
    run = LibraryTracker.tracker
    _takes_own_objects = True

    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Each value is a list of images."""
        self._send("log_images", self._write_images, copy.deepcopy(values), step, kwargs)

    def _begin(self) -> Any:
        return self._library.init(**{"project": self.run_name} | self.init_kwargs)

    def _configure(self, values: dict[str, Any]) -> None:
        self._run.config.update(values)

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        texts = {
            name: self._library.Text(one) for name, one in values.items() if isinstance(one, str)
        }
        self._run.log(values | texts, step=step, **options)

    def _write_images(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        images = {name: list(map(self._library.Image, found)) for name, found in values.items()}
        self._write(images, step, options)

    def _end(self) -> None:
        self._run.finish()


class TrackioTracker(LibraryTracker):
    name = "trackio"
    run = LibraryTracker.tracker
    _takes_own_objects = True

    def _begin(self) -> Any:
        return self._library.init(**{"project": self.run_name} | self.init_kwargs)

    def _configure(self, values: dict[str, Any]) -> None:
        self._run.config.update(values)

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        self._run.log(values, step=step, **options)

    def _end(self) -> None:
        self._library.finish()
