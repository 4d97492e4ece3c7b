"""safetensors files, a block at a time.

The safetensors package wants all of a file's tensors in memory at once, and reads through a memory
map that counts against a job's limit. The format is only a JSON header and raw bytes.
"""

import errno
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import BufferedIOBase
from typing import BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor

from paceline.tensors.dtypes import DTYPE_CODES
from paceline.tensors.memory import as_bytes
from paceline.urls import Location, Url


class Streamed(NamedTuple):
    """A tensor that need not be in memory: `blocks()` yields its elements in row-major order."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Written(NamedTuple):
    size: int
    checksum: str


class Contents:
    """The bytes of a file of these tensors, as often as they are asked for.

    A dtype that safetensors lacks is written as bytes, with one more dimension.
    """

    def __init__(self, tensors: Mapping[str, Tensor | Streamed]) -> None:
        self._tensors = tensors

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return _contents(self._tensors)


def write_file(path: Location, blocks: list[bytes] | Contents) -> Written:
    """Write a new file, and wait until it is on the disk or in the store."""

    def fill(file: BinaryIO) -> Written:
        digest, size = xxhash.xxh3_128(), 0
        for block in blocks:
            file.write(block)
            digest.update(block)
            size += len(block)
        return Written(size, digest.hexdigest())

    if isinstance(path, Url):
        return path.write(fill)
    with open(path, "xb") as file:
        written = fill(file)
        file.flush()
        os.fsync(file.fileno())
    return written


def write_tensors(path: Location, tensors: Mapping[str, Tensor | Streamed]) -> Written:
    return write_file(path, Contents(tensors))


def read_starts(file: BufferedIOBase) -> dict[str, int]:
    """Where in the file each tensor's bytes begin."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(length, size)))
    header.pop("__metadata__", None)
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}


def read_into(tensor: Tensor, file: BufferedIOBase, start: int) -> None:
    """Fill a contiguous CPU tensor with the file's bytes from `start` on."""
    memory = as_bytes(tensor).numpy().data
    file.seek(start)
    if file.readinto(memory) != len(memory):
        raise OSError(errno.EIO, "The file became shorter while it was being read")


def _contents(tensors: Mapping[str, Tensor | Streamed]) -> Iterator[bytes | memoryview]:
    # The widest elements go first, which aligns every tensor without padding.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        code = DTYPE_CODES.get(tensor.dtype)
        shape = [*tensor.shape] if code else [*tensor.shape, tensor.dtype.itemsize]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        for block in [tensor] if isinstance(tensor, Tensor) else tensor.blocks():
            if block.numel():
                plain = block.detach().cpu().resolve_conj().resolve_neg().contiguous()
                yield as_bytes(plain).numpy().data
