"""What all trackers share, and how a built-in one keeps its library from stopping training."""

import atexit
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paceline.compat.data import loops
from paceline.group.late_checks import user_level
from paceline.tensors.rng import Generators
from paceline.tracking.outlet import Outlet, default_timeout
from paceline.tracking.values import checked, hyperparameters, plain


def on_main_process(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a tracker's method: run it on the main process only, if `main_process_only` is set."""

    @functools.wraps(function)
    def tracked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "main_process_only", False) and not loops.world().is_main:
            return None
        return function(self, *args, **kwargs)

    return tracked


class GeneralTracker:
    """Subclass it with `name`, `requires_logging_directory` and `tracker`. As it is, it is mute."""

    main_process_only = True
    name: str
    requires_logging_directory: bool

    def __init__(self, _blank: bool = False) -> None:
        needed = ("name", "requires_logging_directory", "tracker")
        if not _blank and (missing := [name for name in needed if name not in dir(self)]):
            raise NotImplementedError(f"{type(self).__name__} must define {', '.join(missing)}.")

    def start(self) -> None:
        """Open whatever `log` writes to."""

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """Record the run's settings."""

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record one step's values."""

    def finish(self) -> None:
        """Close what `start` opened."""


class SinkTracker(GeneralTracker):
    """Calls a sink through an `Outlet`, which turns its failures and stalls into warnings."""

    def __init__(self, sink: Any, label: str | None = None) -> None:
        self._sink = sink
        self._label = label
        self._is_open = False
        self._next_step = 0

    def start(self) -> None:
        if loops.world().is_main and not self._is_open:
            self._outlet = Outlet(self._sink, default_timeout(loops.world()), self._label)
            with Generators():  # Vendors draw names from the global generators.
                self._outlet.__enter__()
            self._is_open = True
            atexit.register(self.finish)  # Many scripts never call `end_training`.

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        if self._is_open:
            self._outlet.call("log_hyperparameters", hyperparameters(values))

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        if not self._is_open:
            return
        step = self._next_step if step is None else int(step)
        self._next_step = step + 1
        rest = dict(self._loggable(values))
        if kwargs:
            # The options are for the library's own call, which takes only numbers.
            numbers = {name: one for name, one in rest.items() if isinstance(one, int | float)}
            rest = {name: one for name, one in rest.items() if name not in numbers}
            self._outlet.call("log", numbers, step, kwargs, function=self._log_numbers)
        if rest:
            self._outlet.call("log", rest, step)

    def finish(self) -> None:
        if self._is_open:
            self._is_open = False
            atexit.unregister(self.finish)  # Or the run would be kept, with its files' locks.
            self._outlet.__exit__(None, None, None)

    def _log_numbers(self, values: dict[str, float], step: int, options: dict[str, Any]) -> None:
        """On the sink's thread, for a call of `log` that has options."""
        raise NotImplementedError

    def _loggable(self, values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            if isinstance(value, Mapping):
                yield from self._loggable(value, f"{prefix}{name}/")
                continue
            try:
                yield f"{prefix}{name}", self._snapshot(value)
            except TypeError:
                # Scripts send one dict to all of their trackers, so this is no reason to stop.
                words = f"{self.name} cannot record {name!r}, a {type(value).__name__}."
                warnings.warn(words, stacklevel=user_level())

    def _snapshot(self, value: Any) -> Any:
        """The value as it is now, for the sink to read later. TypeError if it cannot take it."""
        return plain(checked({"value": value})["value"])
