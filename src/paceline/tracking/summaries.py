"""`Table` and `Histogram`: values that are many numbers or texts at once."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Cell = bool | int | float | str | None

_MOST_BINS = 512  # W&B takes no more.


class Table:
    """Rows of text and numbers for `Tracker.log`, such as prompts, answers and rewards.

    Give it a dict of columns, or a list of rows that are dicts. It keeps a copy.

    Attributes:
        columns: their names.
        rows: each has a cell for every column, which is None where it was not given.
    """

    def __init__(self, data: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]) -> None:
        columns = _of_columns(data) if isinstance(data, Mapping) else _of_rows(data)
        if wrong := [name for name in columns if not isinstance(name, str)]:
            raise TypeError(f"{wrong[0]!r} cannot name a column: a name is text.")
        if len(lengths := {len(cells) for cells in columns.values()}) > 1:
            found = {name: len(cells) for name, cells in columns.items()}
            raise ValueError(f"The columns have the lengths {found}. Give all the same.")
        self.columns: list[str] = list(columns)
        self.rows: list[list[Cell]] = [
            [_cell(name, cells[row]) for name, cells in columns.items()]
            for row in range(max(lengths, default=0))
        ]


class Histogram:
    """How the numbers in a tensor, an array or a list are spread, for `Tracker.log`.

    It counts them at once. For a sharded tensor, every process must build it.

    Attributes:
        edges: of the equally wide bins, from the least finite value to the greatest.
        counts: one fewer than the edges.
        not_finite: how many NaNs and infinities were left out.
    """

    def __init__(self, values: Any, bins: int = 64) -> None:
        if isinstance(bins, bool) or not isinstance(bins, int) or not 1 <= bins <= _MOST_BINS:
            raise ValueError(f"bins={bins!r}: give a whole number from 1 to {_MOST_BINS}.")
        every = _numbers(values)
        finite = every[np.isfinite(every)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        shares = np.linspace(0, 1, bins + 1 if low < high else 2)
        # NumPy's own edges fail where the range is below a float's precision, or above its reach.
        edges = np.maximum.accumulate(np.clip(low * (1 - shares) + high * shares, low, high))
        self.edges: list[float] = edges.tolist()
        self.counts: list[int] = np.histogram(finite, edges)[0].tolist()
        self.not_finite = len(every) - len(finite)


def _of_columns(data: Mapping[str, Any]) -> dict[str, list[Any]]:
    columns = {}
    for name, cells in data.items():
        cells = cells.tolist() if isinstance(cells, Tensor | np.ndarray) else cells
        if isinstance(cells, str | bytes | Mapping) or not isinstance(cells, Iterable):
            raise TypeError(
                f"The column {name!r} is a {type(cells).__name__}. Give a list of its cells, or "
                "for one row, Table([row])."
            )
        columns[name] = list(cells)
    return columns


def _of_rows(data: Any) -> dict[str, list[Any]]:
    rows = list(data) if isinstance(data, Iterable) else [data]
    if wrong := [row for row in rows if not isinstance(row, Mapping)]:
        raise TypeError(
            f"A row is a {type(wrong[0]).__name__}. Give a dict of columns, or a list of dicts."
        )
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _cell(column: str, value: Any) -> Cell:
    if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(
        f"The column {column!r} holds a {type(value).__name__}. A cell is text, one real number, "
        "or None."
    )


def _numbers(values: Any) -> np.ndarray[Any, Any]:
    if isinstance(values, Tensor) and not values.is_complex():
        whole = values.detach()
        whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole
        values = whole.to_dense().cpu().to(torch.float64).numpy()
    elif isinstance(values, list | tuple):
        values = [one.item() if isinstance(one, Tensor) else one for one in values]
    array = np.asarray(values) if not isinstance(values, Tensor) else None
    if array is None or array.dtype.kind not in "biuf":
        raise TypeError(
            f"values is a {type(values).__name__} that does not hold real numbers alone. Give "
            "Histogram a tensor, an array or a list of them."
        )
    return array.astype(np.float64, copy=False).ravel()
