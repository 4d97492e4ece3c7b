"""The `JSONL` sink: one JSON object on each line."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

from paceline.tracking.names import file_name
from paceline.tracking.summaries import Histogram, Table
from paceline.tracking.values import Hyperparameter, Image, Value, as_json, finite

# JSON allows these bare, but many readers would end the line at them.
_LINE_ENDS = {ord(end): f"\\u{ord(end):04x}" for end in "\x85\u2028\u2029"}
_STEP = re.compile(rb'\{"step": (\d+),')


class JSONL:
    """Appends a line `{"step": 3, "loss": 0.5}` to `path` for each call of `log`.

    A file that is already there is continued from the first step logged: its lines from that step
    on move to `NAME.replaced`. Hyperparameters go to `STEM.hyperparameters.json` and images to the
    folder `STEM.images`. JSON has no NaN or infinity, so those are written as text.
    """

    background = True
    _file: IO[bytes]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b")
        self._continued = False
        self._hyperparameters: dict[str, Any] = {}
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def log(self, values: Mapping[str, Value], step: int) -> None:
        if not self._continued:
            self._cut_at(step)
            self._continued = True
        record = {name: self._stored(name, value, step) for name, value in values.items()}
        self._file.write(_encoded({"step": step} | record))
        self._file.flush()

    def log_hyperparameters(self, values: Mapping[str, Hyperparameter]) -> None:
        self._hyperparameters |= {name: finite(value) for name, value in values.items()}
        path = self.path.with_suffix(".hyperparameters.json")
        path.write_bytes(_encoded(self._hyperparameters, indent=2))

    def _stored(self, name: str, value: Value, step: int) -> Any:
        if isinstance(value, Table | Histogram):
            return {"table" if isinstance(value, Table) else "histogram": as_json(value)}
        if not isinstance(value, Image):
            return finite(value)
        path = self.path.with_suffix(".images") / file_name(name) / f"{step}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value.png())
        return {"image": path.relative_to(self.path.parent).as_posix()}

    def _cut_at(self, step: int) -> None:
        """Move out the lines from `step` on, and one that a crash left unfinished."""
        self._file.seek(0)
        kept, line = 0, b"\n"
        for line in self._file:
            found = _step_of(line)
            if (found is not None and found >= step) or _is_torn(line):
                break
            kept += len(line)
        self._file.seek(kept)
        if replaced := self._file.read():
            with self.path.with_name(f"{self.path.name}.replaced").open("ab") as file:
                file.write(replaced.rstrip(b"\n") + b"\n")
            self._file.truncate(kept)
        elif not line.endswith(b"\n"):
            self._file.write(b"\n")


def _step_of(line: bytes) -> int | None:
    if ours := _STEP.match(line):
        return int(ours[1])
    step = (_record(line) or {}).get("step")  # Another program may have rewritten the file.
    return step if isinstance(step, int) else None


def _is_torn(line: bytes) -> bool:
    return not line.endswith(b"\n") and _record(line) is None


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _encoded(record: dict[str, Any], indent: int | None = None) -> bytes:
    text = json.dumps(record, ensure_ascii=False, indent=indent).translate(_LINE_ENDS)
    return f"{text}\n".encode(errors="backslashreplace")  # A lone surrogate, in JSON's spelling.
