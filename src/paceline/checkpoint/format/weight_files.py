"""Model weights in the layout that transformers reads: one file, or several with an index."""

import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

from torch import Tensor

from paceline.checkpoint.format.tensor_files import Streamed, write_file, write_tensors
from paceline.checkpoint.storage import commit
from paceline.tensors.dtypes import DTYPE_CODES
from paceline.urls import Location

Weights = Mapping[str, Tensor | Streamed]

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" or "512MiB"."""
    count = 0
    if found := _SIZE.fullmatch(str(size)):
        power = " KMGT".index((found[2] or " ").upper())
        count = int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)
    if count < 1:
        raise ValueError(f"{size!r} is not a size. Write it as 5GB, 512MiB or a number of bytes.")
    return count


def weight_files(folder: Location, name: str = "model.safetensors") -> list[Location]:
    """The files of an earlier `write_weights`, the one that a reader opens first at the front."""
    stem = re.escape(name.removesuffix(".safetensors"))
    ours = re.compile(rf"{stem}(-\d{{5}}-of-\d{{5}})?\.safetensors|{re.escape(name)}\.index\.json")
    found = [path for path in folder.glob("*") if ours.fullmatch(path.name)]
    return sorted(found, key=lambda path: path.name, reverse=True)


def write_weights(
    folder: Path, weights: Weights, max_bytes: int | None, name: str = "model.safetensors"
) -> list[Path]:
    """Write files of at most `max_bytes` of tensors each; a larger tensor gets a file to itself.

    Earlier weights under this name go only once the new are written, and other files stay. An
    interruption never leaves an index to a mix of old and new.
    """
    for key, tensor in weights.items():
        if tensor.dtype not in DTYPE_CODES:
            raise ValueError(f"{key} is {tensor.dtype}, which a safetensors file cannot hold.")
    files = into_files(weights, max_bytes, name)

    commit.make_folder(folder)
    commit.tidy(folder / name)
    staging = commit.staging_path(folder / name)
    staging.mkdir()
    try:
        for file, shard in files.items():
            write_tensors(staging / file, shard)
        written = list(files)
        if len(files) > 1:
            written.append(f"{name}.index.json")
            write_file(staging / written[-1], [shard_index(files)])
        for earlier in weight_files(folder, name):
            if [earlier.name] != written:
                earlier.unlink()
        for file in written:
            os.replace(staging / file, folder / file)
        commit.sync(folder)
    finally:
        commit.remove(staging)
    return [folder / file for file in written]


def into_files(weights: Weights, max_bytes: int | None, name: str) -> dict[str, Weights]:
    """The weights in order, by file: `name` alone, or numbered after it as transformers expects."""
    shards: list[dict[str, Tensor | Streamed]] = [{}]
    size = 0
    for key, tensor in weights.items():
        if max_bytes is not None and shards[-1] and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    if (count := len(shards)) == 1:
        return {name: shards[0]}
    stem, suffix = os.path.splitext(name)
    return {
        f"{stem}-{number:05}-of-{count:05}{suffix}": shard for number, shard in enumerate(shards, 1)
    }


def shard_index(files: Mapping[str, Weights]) -> bytes:
    """The contents of the file that says which of these holds each tensor."""
    size = sum(tensor.nbytes for shard in files.values() for tensor in shard.values())
    places = {key: file for file, shard in files.items() for key in shard}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2).encode()
