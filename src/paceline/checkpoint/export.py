"""A checkpoint's model weights, as tensors that are read only while they are written."""

import warnings
from functools import partial

import torch

from paceline.checkpoint.format.reader import Reader
from paceline.checkpoint.format.tensor_files import Streamed
from paceline.checkpoint.weights import model_name, tensors_of, weights_in


def stored_weights(
    reader: Reader, name: str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Streamed]:
    """The weights of the engine or module called `name`, or of the only one.

    `dtype` applies to floating-point tensors. Tied weights come under each of their keys.
    """
    name = model_name(reader, name, "--name")
    for key, value in weights_in(reader, name).items():
        if value is not None and not reader.stored(value):
            warnings.warn(f"{key} is not a tensor, so it is left out.", stacklevel=2)
    streamed = {}
    for key, stored in tensors_of(reader, name).items():
        kind = dtype if dtype and stored.dtype.is_floating_point else stored.dtype
        streamed[key] = Streamed(kind, stored.shape, partial(reader.blocks, stored, kind))
    return streamed
