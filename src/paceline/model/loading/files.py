"""Finding the safetensors files at a path, and the tensors in them."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.model.loading.remote import remote_tensors, replaced
from paceline.tensors.sharded import ShardedValue
from paceline.urls import Location, Url, location_of, read_span, size_of

_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
_MOST_INDEX_BYTES = 2**26  # Enough for half a million tensors.


class WeightEntry(NamedTuple):
    """`read` maps the file anew, so that its pages leave memory with the tensor.

    Where it would have to read everything instead, `fill` reads only a target's own shards.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    fill: Callable[[Tensor | ShardedValue], None] | None = None


def is_checkpoint(given: object) -> bool:
    """One step's folder, a run's without weight files of its own, or torch's sharded one."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = location_of(given)
    if isinstance(path, Url):
        path.check()
        if re.fullmatch(r"step-\d+", path.name) and any(path.parent.glob(f"{path.name}.*")):
            return True
    if (path / "manifest.json").exists() and (path / "state.json").exists():
        return True
    steps = (path.glob(f"{at}step-*/manifest.json") for at in ("", "*/"))
    has_steps = (path / ".metadata").is_file() or any(map(any, steps))
    return has_steps and not any(path.glob("*.safetensors"))


def stored_tensors(given: str | os.PathLike[str]) -> dict[str, WeightEntry]:
    """Of a file, an index of several, or a folder with either."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"load_weights takes a path, not a {type(given).__name__}. "
            "Save the tensors with safetensors.torch.save_file, and pass that file."
        )
    path = location_of(given)
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Pass a safetensors file or a folder of them; for a model on "
            "the Hugging Face hub, pass what huggingface_hub.snapshot_download(name) returns."
        )
    path = _entry(path) if path.is_dir() else path
    if path.suffix.lower() != ".json":
        return _contents(path)
    places = read_index(path)
    for name in set(places.values()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{path} names {name}, but may name only files in its own folder.")
        if not (path.parent / name).is_file():
            raise FileNotFoundError(f"{path} names {name}, which is not there. Fetch it again.")
    files = {name: _contents(path.parent / name) for name in dict.fromkeys(places.values())}
    for key, name in places.items():
        if key not in files[name]:
            raise ValueError(f"{path} places {key} in {name}, which lacks it. Fetch both again.")
    return {key: files[name][key] for key, name in places.items()}


def _entry(folder: Location) -> Location:
    for name in _USUAL_NAMES:
        if (folder / name).exists():
            return folder / name
    for pattern in ("*.safetensors.index.json", "*.safetensors"):
        # macOS leaves a "._" file beside each one that it copies.
        found = sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return folder / found[0]
        if found:
            raise ValueError(
                f"{folder} holds {found[0]}, {found[1]} and no {_USUAL_NAMES[1]}. "
                "Pass the one file or index to load."
            )
    raise FileNotFoundError(
        f"{folder} holds no safetensors file and no checkpoint. "
        "Convert pickled weights (.bin, .pt) first."
    )


def read_index(path: Location) -> dict[str, str]:
    """The name of the file that holds each key."""
    if (size := size_of(path)) > _MOST_INDEX_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, and an index may have {_MOST_INDEX_BYTES:,}. "
            "Fetch it again."
        )
    try:
        index = json.loads(read_span(path, 0, size))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f'{path} is not an index: it has no "weight_map" from keys to file names.')
    return places


def _contents(path: Location) -> dict[str, WeightEntry]:
    try:
        if isinstance(path, Url):
            found = remote_tensors(path).items()
            return {
                key: WeightEntry(one.shape, one.dtype, one.read, one.fill) for key, one in found
            }
        read = functools.partial(_read, path, _identity(path))
        with safe_open(path, "pt") as file:
            mapped = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (no dict)
    except (SafetensorError, ValueError) as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). If it was cut short or is a Git "
            "LFS pointer, fetch it again. Convert pickled weights (.bin, .pt) first."
        ) from None
    return {
        key: WeightEntry(tuple(tensor.shape), tensor.dtype, functools.partial(read, key))
        for key, tensor in mapped.items()
    }


def _read(path: Path, identity: object, key: str) -> Tensor:
    try:
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
    finally:
        if _identity(path) != identity:
            raise replaced(path)
    return tensor


def _identity(path: Path) -> tuple[int, int] | None:
    """Not the inode, which some FUSE file systems change as they like."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns
