"""The `TensorBoard` sink."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from paceline.extras import require
from paceline.tracking.names import encodable
from paceline.tracking.summaries import Histogram, Table
from paceline.tracking.values import Hyperparameter, Image, Value


class TensorBoard:
    """Writes event files in `folder`. `options` go to torch's `SummaryWriter`, which is `writer`.

    A folder that holds a run already is continued from the first step logged: TensorBoard hides
    the earlier values from that step on.
    """

    background = True
    writer: Any

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._options = options

    def __enter__(self) -> Self:
        self._events = require("tensorboard.compat.proto.event_pb2", extra="tensorboard")
        self._summaries = require("tensorboard.compat.proto.summary_pb2", extra="tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # Files are read in the order of their names, which tell the time in whole seconds.
        if any(self.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)
        self.writer = SummaryWriter(str(self.folder), **{"flush_secs": 5} | self._options)
        self._continued = False
        self._hyperparameters: dict[str, Any] = {}
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._write_hyperparameters()
        finally:
            self.writer.close()

    def log(self, values: Mapping[str, Value], step: int) -> None:
        if not self._continued:
            start = self._events.SessionLog(status=self._events.SessionLog.START)
            self.writer.file_writer.add_event(self._events.Event(session_log=start), step)
            self._continued = True
        self._write_hyperparameters()
        for name, value in values.items():
            if isinstance(value, Image):
                self.writer.file_writer.add_summary(self._image(name, value), step)
            elif isinstance(value, Table):
                self.writer.file_writer.add_summary(self._table(name, value), step)
            elif isinstance(value, Histogram):
                self._add_histogram(name, value, step)
            elif isinstance(value, str):
                self.writer.add_text(name, _verbatim(encodable(value)), step)
            else:
                self.writer.add_scalar(name, value, step)

    def log_hyperparameters(self, values: Mapping[str, Hyperparameter]) -> None:
        # TensorBoard reads only a run's first set, so they wait until the first step.
        for name, value in values.items():
            is_text = value is None or isinstance(value, str)
            self._hyperparameters[name] = encodable(str(value)) if is_text else value

    def _write_hyperparameters(self) -> None:
        if self._hyperparameters:
            plugin = require("tensorboard.plugins.hparams.summary_v2", extra="tensorboard")
            self.writer.file_writer.add_summary(plugin.hparams_pb(self._hyperparameters))
            self._hyperparameters = {}

    def _table(self, name: str, table: Table) -> Any:
        """TensorBoard shows a matrix of texts as a table."""
        text = require("tensorboard.plugins.text.summary_v2", extra="tensorboard")
        rows: list[Any] = [table.columns, *table.rows]
        cells = [
            [_verbatim(encodable("" if one is None else str(one))) for one in row] for row in rows
        ]
        return text.text_pb(name, np.array(cells, dtype=object))

    def _add_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        edges, counts = np.array(histogram.edges), np.array(histogram.counts)
        middles = edges[:-1] / 2 + edges[1:] / 2  # It wants sums, which it does not show.
        sums = float(counts @ middles), float(counts @ middles**2)
        self.writer.add_histogram_raw(
            name, edges[0], edges[-1], counts.sum(), *sums, edges[1:], counts.tolist(), step
        )

    def _image(self, name: str, image: Image) -> Any:
        summary, picture = self._summaries.Summary, image.pil()
        encoded = summary.Image(
            height=picture.height,
            width=picture.width,
            colorspace=len(picture.getbands()),
            encoded_image_string=image.png(),
        )
        return summary(value=[summary.Value(tag=name, image=encoded)])


def _verbatim(text: str) -> str:
    """TensorBoard renders text as Markdown and HTML, except inside a code block."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"
