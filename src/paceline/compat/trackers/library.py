"""The base of the trackers that call their library themselves, having no sink of Paceline's."""

import contextvars
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from paceline.compat.trackers.base import SinkTracker
from paceline.tracking.values import nested_hyperparameters

Options = dict[str, Any]


class LibraryTracker(SinkTracker):
    """A subclass gives `_begin`, `_configure`, `_write` and `_end`, which run on one thread.

    Its `name` is that of the library's module.
    """

    requires_logging_directory = False
    _plain_types: tuple[type, ...] = (int, float, str)
    _takes_own_objects = False  # Such as the library's images and tables.

    def __init__(self, run_name: str | None, **kwargs: Any) -> None:
        self.run_name = run_name
        self.init_kwargs = kwargs
        self._run: Any = None
        self._changes: dict[contextvars.ContextVar[Any], Any] = {}
        sink = SimpleNamespace(background=True, __enter__=self._open, __exit__=self._close)
        super().__init__(sink, type(self).__name__)

    @property
    def tracker(self) -> Any:
        """The library's own run, or None where it has not started."""
        return self._run

    def start(self) -> None:
        super().start()
        self._adopt_context()

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self._send("store_init_configuration", self._configure, nested_hyperparameters(values))

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        if self._is_open:
            step = None if step is None else int(step)
            self._send("log", self._write, dict(self._loggable(values)), step, kwargs)

    def finish(self) -> None:
        super().finish()
        self._adopt_context()

    def _begin(self) -> Any:
        """Start the run, and return it."""
        raise NotImplementedError

    def _configure(self, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def _write(self, values: dict[str, Any], step: int | None, options: Options) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError

    def _send(
        self, what: str, function: Callable[..., None], values: dict[str, Any], *rest: Any
    ) -> None:
        if self._is_open:
            self._outlet.call(what, values, *rest, function=function)

    def _snapshot(self, value: Any) -> Any:
        parts = value if isinstance(value, list) else [value]
        packages = {type(part).__module__.partition(".")[0] for part in parts}
        if self._takes_own_objects and packages == {self.name}:
            return list(value) if isinstance(value, list) else value
        if not isinstance(found := super()._snapshot(value), self._plain_types):
            raise TypeError(type(value))
        return found

    def _open(self) -> None:
        self._library = importlib.import_module(self.name)
        before = contextvars.copy_context()
        self._run = self._begin()
        self._note_changes(before)

    def _close(self, *_: object) -> None:
        before = contextvars.copy_context()
        self._end()
        self._note_changes(before)

    def _note_changes(self, before: contextvars.Context) -> None:
        after = contextvars.copy_context()
        self._changes = {
            variable: value
            for variable, value in after.items()
            if variable not in before or before[variable] is not value
        }

    def _adopt_context(self) -> None:
        """Trackio keeps its run in a context variable, where the script's own calls look for it."""
        changes, self._changes = self._changes, {}
        for variable, value in changes.items():
            variable.set(value)
