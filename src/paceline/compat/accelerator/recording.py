"""An `Accelerator`'s trackers and profiler."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from paceline.compat import constants
from paceline.compat.accelerator.core import Core
from paceline.compat.settings import ProfileKwargs
from paceline.compat.trackers import LOGGER_TYPE_TO_CLASS, GeneralTracker

Options = dict[str, dict[str, Any]] | None


class Recording(Core):
    _has_ended = False  # Finished trackers stay in `trackers`, for scripts that read their runs.

    def init_trackers(
        self, project_name: str, config: dict[str, Any] | None = None, init_kwargs: Options = None
    ) -> None:
        """Start what `log_with` names, on the main process. `init_kwargs` go by tracker's name."""
        if self._has_ended:
            self.trackers, self._has_ended = [], False
        for wish in self.log_with if self.is_main_process else ():
            tracker = wish
            if not isinstance(wish, GeneralTracker):
                kind: Any = LOGGER_TYPE_TO_CLASS[wish]
                folder = [self.logging_dir] if kind.requires_logging_directory else []
                tracker = kind(project_name, *folder, **(init_kwargs or {}).get(wish, {}))
            tracker.start()
            self.trackers.append(tracker)
            if config is not None:
                tracker.store_init_configuration(config)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """Where no tracker runs, as on the other processes, it gives one that does nothing."""
        for tracker in self.trackers:
            if tracker.name == name:
                return tracker.tracker if unwrap else tracker  # type: ignore[attr-defined]
        if self.trackers:
            raise ValueError(f"No tracker is named {name!r}: {[t.name for t in self.trackers]}.")
        return GeneralTracker(_blank=True)

    def log(
        self, values: dict[str, Any], step: int | None = None, log_kwargs: Options = None
    ) -> None:
        for tracker in () if self._has_ended else self.trackers:
            tracker.log(values, step=step, **(log_kwargs or {}).get(tracker.name, {}))

    def end_training(self) -> None:
        """Close the trackers. The processes stay connected until they exit."""
        running = [] if self._has_ended else self.trackers
        self._has_ended = True
        with contextlib.ExitStack() as stack:  # One that raises leaves no other unfinished.
            for tracker in reversed(running):
                stack.callback(tracker.finish)

    @contextlib.contextmanager
    def profile(self, profile_handler: ProfileKwargs | None = None) -> Iterator[Any]:
        handler = profile_handler or self.profile_handler
        with handler.build() as profiler:
            yield profiler
        if handler.output_trace_dir is not None:
            os.makedirs(handler.output_trace_dir, exist_ok=True)
            name = constants.PROFILE_PATTERN_NAME.format(suffix=self.process_index)
            profiler.export_chrome_trace(os.path.join(handler.output_trace_dir, name))
            self.wait_for_everyone()
