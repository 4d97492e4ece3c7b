"""The `Progress` sink: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self, TextIO

from tqdm import tqdm

from paceline.tracking.values import Value

_LONGEST_TEXT = 40


class Progress:
    """Shows the step, the rate, the time left and each name's latest value.

    Steps count from 0, so step `total - 1` ends the bar. Where `stream` (by default, standard
    error) is not a terminal, it gets a plain line every `interval` seconds, and one at the end.
    """

    background = True

    def __init__(
        self, total: int | None = None, *, interval: float = 10.0, stream: TextIO | None = None
    ) -> None:
        if total is not None and not (isinstance(total, int) and total >= 0):
            raise ValueError(f"total={total!r}: expected the number of steps, as len(steps) gives.")
        self._total, self._interval, self._given_stream = total, interval, stream

    def __enter__(self) -> Self:
        self._stream = self._given_stream or sys.stderr
        self._latest: dict[str, str] = {}
        self._bar: Any = None
        self._start: tuple[float, int] | None = None
        self._done = 0
        self._due = 0.0
        self._unprinted = False
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unprinted:
            self._print()

    def log(self, values: Mapping[str, Value], step: int) -> None:
        for name, value in values.items():
            if isinstance(value, int | float | str):
                self._latest[name] = f"{_printable(name)}={_shown(value)}"
        self._done = step + 1
        # The rate counts from here, so neither start-up nor a resumed run's past distorts it.
        self._start = self._start or (time.monotonic(), self._done)
        if self._stream.isatty():
            self._draw()
        elif time.monotonic() >= self._due:
            self._print()
        else:
            self._unprinted = True

    def _draw(self) -> None:
        latest = " ".join(self._latest.values())
        if self._bar is None:
            self._bar = tqdm(
                total=self._total,
                initial=self._done,
                file=self._stream,
                unit="step",
                dynamic_ncols=True,
                miniters=0,
                postfix=latest,
            )
        self._bar.set_postfix_str(latest, refresh=False)
        self._bar.update(self._done - self._bar.n)

    def _print(self) -> None:
        assert self._start is not None
        now, (started, first) = time.monotonic(), self._start
        parts = [f"step {self._done}" + (f"/{self._total}" if self._total else "")]
        if self._done > first and now > started:
            rate = (self._done - first) / (now - started)
            parts.append(f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step")
            if self._total:
                left = max(self._total - self._done, 0) / rate
                parts.append(f"{tqdm.format_interval(left)} left")
        print("  ".join([*parts, *self._latest.values()]), file=self._stream, flush=True)
        self._due, self._unprinted = now + self._interval, False


def _shown(value: int | float | str) -> str:
    if isinstance(value, str):
        return repr(value[:_LONGEST_TEXT]) + ("..." if len(value) > _LONGEST_TEXT else "")
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
