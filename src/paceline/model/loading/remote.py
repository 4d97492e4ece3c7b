"""The tensors of a safetensors file in an object store, which cannot be mapped into memory."""

import json
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.tensors.dtypes import DTYPES_BY_CODE
from paceline.tensors.sharded import ShardedValue, parts_of
from paceline.urls import REQUEST_BYTES, REQUESTS, Url, read_span

_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class RemoteTensor:
    url: Url
    version: object
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> Tensor:
        self.fill(whole := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return whole

    @torch.no_grad()
    def fill(self, target: Tensor | ShardedValue) -> None:
        """It fetches only the rows that this process has a part of."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        for part, place in parts_of(target):
            if not part.numel():
                continue
            rows, first = (part, place[0].start) if place else (part[None], 0)
            for band in rows.split(max(1, REQUESTS * REQUEST_BYTES // row_bytes)):
                found = read_span(self.url, self.start + first * row_bytes, len(band) * row_bytes)
                if self.url.version() != self.version:
                    raise replaced(self.url)
                stored = torch.frombuffer(bytearray(found), dtype=self.dtype)
                band.copy_(stored.view(len(band), *self.shape[1:])[(slice(None), *place[1:])])
                first += len(band)


def remote_tensors(url: Url) -> dict[str, RemoteTensor]:
    """Raises ValueError if it is not a whole safetensors file."""
    version, size = url.version(), url.size()
    length = int.from_bytes(read_span(url, 0, min(8, size)), "little")
    if not 0 < length <= min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it does not begin with a header")
    try:
        header = json.loads(read_span(url, 8, length))
        header.pop("__metadata__", None)
        found, end = {}, 0
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = torch.Size(entry["shape"]), DTYPES_BY_CODE[entry["dtype"]]
            start, end = end, end + shape.numel() * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"its header gives {key!r:.200} the wrong place")
            found[key] = RemoteTensor(url, version, 8 + length + start, tuple(shape), dtype)
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"its header cannot be understood: {error!r:.200}") from None
    if size != 8 + length + end:
        raise ValueError(f"it has {size} bytes in place of {8 + length + end}")
    return found


def replaced(path: object) -> OSError:
    return OSError(
        f"{path} was replaced while it was being read, so the model may now hold weights "
        "of both versions. Call load_weights again, or give it a copy."
    )
