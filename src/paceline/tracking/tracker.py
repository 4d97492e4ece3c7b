"""`Tracker`: one call that writes to every sink, on the main process only."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any, Protocol, Self

from paceline.group import Group, comm_of
from paceline.tensors.rng import Generators
from paceline.tracking.outlet import Outlet, default_timeout
from paceline.tracking.values import Value, checked, hyperparameters, plain


class Sink(Protocol):
    """Anything with this `log` is a sink.

    It may also have `log_hyperparameters(values)`, and may be a context manager. Open files and
    connections on entering, which only the main process does. With `background = True`, all its
    calls come from a thread of its own, so that it cannot hold the training up.
    """

    def log(self, values: Mapping[str, Value], step: int, /) -> object: ...


class Tracker:
    """Writes values to `sinks`, on the main process of `world`. Use it in a `with` block.

    It never communicates, so the other processes may call it or not. A sink that cannot open
    raises; one that fails later, or stalls, warns, and the training goes on.

    Args:
        timeout: how many seconds to wait for each sink to open, and to finish; by default 60, or a
            quarter of `paceline.init`'s timeout if that is less.
    """

    def __init__(self, world: Group, *sinks: Sink, timeout: float | None = None) -> None:
        comm_of(world)
        timeout = default_timeout(world) if timeout is None else timeout
        if (
            isinstance(timeout, bool)
            or not isinstance(timeout, int | float)
            or not 0 < timeout < 1e8
        ):
            raise ValueError(f"timeout={timeout!r}: give seconds, above 0 and below 1e8.")
        for sink in sinks:
            if isinstance(sink, type) or not callable(getattr(sink, "log", None)):
                raise TypeError(
                    f"{sink!r} is not a sink: an object with log(values, step). Pass each as an "
                    "argument of its own, as in Tracker(world, JSONL(path), Progress())."
                )
        self._outlets = [Outlet(sink, timeout) for sink in sinks] if world.is_main else []
        self._stack: contextlib.ExitStack | None = None
        self._step = 0

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("This Tracker is open already. Enter it once.")
        # Vendors draw names from the global generators, which must stay alike on all processes.
        with contextlib.ExitStack() as stack, Generators():
            for outlet in self._outlets:
                stack.enter_context(outlet)
            self._stack, self._step = stack.pop_all(), 0
        return self

    def __exit__(self, *error: Any) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.__exit__(*error)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """Write numbers, tensors of one number, text, `Image`s, `Table`s and `Histogram`s.

        Nested dicts join with `/`. `step` may repeat but never falls. On the main process,
        a tensor on a GPU is waited for.
        """
        self._check_open()
        if isinstance(step, bool) or not hasattr(step, "__index__"):
            hint = " Pass step.index." if hasattr(step, "ends_epoch") else ""
            raise TypeError(f"step is a {type(step).__name__}: expected a whole number.{hint}")
        if (step := operator.index(step)) < self._step:
            raise ValueError(
                f"step={step}: the log has reached step {self._step}, and steps never fall. "
                "Log every value, an epoch's too, at the training step."
            )
        flat = checked(values)
        self._step = step
        if self._outlets and flat:
            self._send("log", {name: plain(value) for name, value in flat.items()}, step)

    def log_hyperparameters(self, values: Any) -> None:
        """Write the run's settings, from a dict or a dataclass; nested ones join with `.`."""
        self._check_open()
        self._send("log_hyperparameters", hyperparameters(values))

    def _check_open(self) -> None:
        if self._stack is None:
            raise RuntimeError(
                "This Tracker is not open. Use it in `with Tracker(...) as tracker`."
            )

    def _send(self, method: str, values: dict[str, Any], *rest: int) -> None:
        for outlet in self._outlets:
            outlet.call(method, dict(values), *rest)
