"""What can be logged, and its plain form for the sinks."""

import copy
import dataclasses
import enum
import io
import json
import math
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from paceline.extras import require
from paceline.tracking.summaries import Histogram, Table

_CHANNELS = (1, 3, 4)


class Image:
    """Marks a picture for `Tracker.log`.

    `pixels` is a tensor with the channels first, a NumPy array with the channels last, or a PIL
    image. It has 1, 3 or 4 channels, or no such dimension. Whole numbers run from 0 to 255 and
    floats from 0 to 1; anything outside is clipped.
    """

    def __init__(self, pixels: Any) -> None:
        if _is_pil(pixels):
            pixels = np.array(pixels.convert("RGBA" if pixels.has_transparency_data else "RGB"))
        if not isinstance(pixels, Tensor | np.ndarray):
            raise TypeError(
                f"pixels is a {type(pixels).__name__}: expected a tensor, an array or a PIL image."
            )
        shape, first = tuple(pixels.shape), isinstance(pixels, Tensor)
        fits = len(shape) == 2 or (len(shape) == 3 and shape[0 if first else 2] in _CHANNELS)
        if not fits or 0 in shape:
            layout = "(channels, height, width)" if first else "(height, width, channels)"
            raise ValueError(
                f"pixels has shape {shape}: expected (height, width), or {layout} with 1, 3 or 4 "
                "channels. Join a batch into one picture first."
            )
        self._pixels = pixels

    def png(self) -> bytes:
        """The picture as the contents of a PNG file."""
        self.pil().save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()

    def pil(self) -> Any:
        """The picture as a PIL image."""
        if isinstance(self._pixels, Tensor):
            pixels = self._pixels.detach().cpu()
            pixels = pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels
        else:
            pixels = torch.from_numpy(self._pixels.copy())
        scale = 255 if pixels.is_floating_point() or pixels.dtype is torch.bool else 1
        levels = (pixels.float().nan_to_num() * scale).round().clamp(0, 255).to(torch.uint8)
        levels = levels.squeeze(2) if levels.ndim == 3 else levels
        module = require("PIL.Image", extra="tensorboard", package="pillow")
        return module.fromarray(levels.contiguous().numpy())


Value: TypeAlias = int | float | str | Image | Table | Histogram
Hyperparameter: TypeAlias = bool | int | float | str | None


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without nesting, as in `val/loss`. It reads no tensor, so waits for no GPU."""
    flat = _flat(values, "/")
    for name, value in flat.items():
        if name == "step":
            raise ValueError("The name 'step' is taken by the step itself. Choose another.")
        if _is_pil(value):
            flat[name] = Image(value)
        elif not isinstance(value, str | Image | Table | Histogram) and not _is_number(value):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"{name!r} is a {type(value).__name__}{shape}, which cannot be logged. Give a real "
                "number, a tensor of one, text, a tracking.Image, Table or Histogram, or a dict of "
                "these."
            )
    return flat


def plain(value: Any) -> Value:
    """A checked value as the sinks take it."""
    if isinstance(value, Image):  # A sink may read it after the script has changed its pixels.
        pixels, value = value._pixels, copy.copy(value)
        value._pixels = (
            pixels.detach().to("cpu", copy=True) if isinstance(pixels, Tensor) else pixels.copy()
        )
    if isinstance(value, str | Image | Table | Histogram):
        return value
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def size_of(values: Mapping[str, Any]) -> int:
    """About how many bytes of memory plain values hold."""
    return sum(map(_size, (values, *values, *values.values())))


def _size(value: Any) -> int:
    if isinstance(value, Table):
        return sum(sys.getsizeof(cell) for row in value.rows for cell in (row, *row))
    if isinstance(value, Histogram):
        return sum(map(sys.getsizeof, (*value.edges, *value.counts)))
    return value._pixels.nbytes if isinstance(value, Image) else sys.getsizeof(value)


def as_json(value: Table | Histogram) -> dict[str, Any]:
    """A table's keys are those that MLflow and pandas read."""
    if isinstance(value, Histogram):
        return {"edges": value.edges, "counts": value.counts, "not_finite": value.not_finite}
    return {"columns": value.columns, "data": [list(map(finite, row)) for row in value.rows]}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def hyperparameters(given: Any) -> dict[str, Hyperparameter]:
    """A mapping or dataclass without nesting, as in `optim.lr`. What is no scalar becomes text."""
    return {name: _scalar(value) for name, value in _flat(_opened(given), ".").items()}


def nested_hyperparameters(given: Any) -> Any:
    """The same, for a service that keeps dicts and lists as they are."""
    opened = _opened(given)
    if isinstance(opened, Mapping):
        return {name: nested_hyperparameters(item) for name, item in opened.items()}
    if isinstance(opened, list | tuple):
        return [nested_hyperparameters(item) for item in opened]
    return _scalar(opened)


def _opened(value: Any, nested: bool = False) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind = {"kind": type(value).__name__.lower()} if nested else {}
        value = kind | {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(name): _opened(item, nested=True) for name, item in value.items()}
    return value


def _scalar(value: Any) -> Hyperparameter:
    if isinstance(value, enum.Enum):
        return value.name
    if _is_number(value):
        value = value.item() if hasattr(value, "item") else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _flat(values: Any, separator: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"values is a {type(values).__name__}: expected a dict of values by name.")
    flat = {}
    for name, value in _leaves(values, "", separator):
        if name in flat:
            raise ValueError(f"{name!r} is given twice, once through nesting. Remove one.")
        flat[name] = value
    return flat


def _leaves(values: Mapping[Any, Any], prefix: str, separator: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"{name!r} cannot name a value: a name is text, and not empty.")
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}{separator}", separator)
        else:
            yield prefix + name, value


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)


def _is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)
