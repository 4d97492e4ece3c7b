"""Single files of state: written whole or not at all, and read without running any code."""

import logging
import os
import pickle
from collections import deque
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from paceline._torch.tensors import local
from paceline.checkpoint.format.tensors import identity
from paceline.checkpoint.format.weight_files import (
    into_files,
    parse_size,
    shard_index,
    write_weights,
)
from paceline.checkpoint.objects import refilled
from paceline.checkpoint.storage import commit
from paceline.compat import constants
from paceline.compat.data import loops
from paceline.compat.processes import writes_files
from paceline.model.loading.files import read_index
from paceline.tensors.nested import listed, refill
from paceline.tensors.sharded import is_dtensor

_NUMBER_TYPES = "? b B h H i I l L q Q e f d"
_REBUILDERS = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
# NumPy's arrays and numbers, under the module names of NumPy 1 and 2.
_HARMLESS: list[Any] = [
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in _NUMBER_TYPES.split()),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")  # type: ignore[union-attr]
        for function in _REBUILDERS
        for core in ("core", "_core")
    ),
]


def load(f: Any, map_location: Any = None, **kwargs: Any) -> Any:
    """`torch.load` of tensors, arrays and plain values only."""
    if not kwargs.pop("weights_only", True):
        raise ValueError(
            "weights_only=False would let a file run code. Name the classes that you trust with "
            "torch.serialization.add_safe_globals instead."
        )
    already = torch.serialization.get_safe_globals()  # Leaving the block would take those away.
    with torch.serialization.safe_globals([one for one in _HARMLESS if one not in already]):
        try:
            return torch.load(f, map_location=map_location, weights_only=True, **kwargs)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{f} is damaged, or holds objects other than tensors and plain values. If you "
                "trust it, name their classes with torch.serialization.add_safe_globals."
            ) from error


def save(
    obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False
) -> None:
    """Write `obj` once, or once on each machine. If it holds DTensors, every process calls it."""
    obj = gathered(obj, keep=writes_files(save_on_each_node))
    if not writes_files(save_on_each_node):
        return
    if not isinstance(f, str | os.PathLike):
        torch.save(obj, f)
    elif safe_serialization:
        if dropped := obj.keys() - (kept := untied(obj)).keys():
            logging.getLogger("paceline").warning(
                "%s share memory with other tensors, so %s holds them only under those ones' keys.",
                listed(sorted(dropped), str),
                f,
            )
        write_weights(Path(f).parent, kept, None, Path(f).name)
    else:
        write_pickle(obj, Path(f))


def holds_shards(state: Any) -> bool:
    if isinstance(state, Mapping):
        return any(map(holds_shards, state.values()))
    if isinstance(state, list | tuple | deque):
        return any(map(holds_shards, state))
    return is_dtensor(state)


def gathered(state: Any, *, keep: bool) -> Any:
    """With whole tensors for any DTensors, or with None for them where they are not to be kept."""
    if not holds_shards(state):
        return state
    loops.together().barrier("the saving of DTensors, which every process must call")
    wholes: dict[Hashable, Tensor] = {}

    def whole(value: Any) -> Any:
        if not holds_shards(value):
            return value
        if isinstance(value, Mapping):
            return refill(value, {key: whole(item) for key, item in value.items()})
        if not is_dtensor(value):
            return refilled(value, [whole(item) for item in value])
        tensor = value.full_tensor().detach()  # type: ignore[attr-defined]
        same = identity(value) if local(value).numel() else id(value)  # Tied weights stay tied.
        return wholes.setdefault(same, tensor.cpu()) if keep else None

    try:
        return whole(state)
    finally:
        wholes.clear()  # `whole` refers to itself, so it lives until a collection.


def write_pickle(obj: Any, path: Path) -> None:
    staging = commit.staging_path(path)
    try:
        with open(staging, "wb") as file:
            torch.save(obj, file)
        commit.sync(staging)
        os.replace(staging, path)
    finally:
        staging.unlink(missing_ok=True)


def clean_state_dict_for_safetensors(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor contiguous, and only under the first of its names."""
    return {
        name: value.contiguous() if isinstance(value, Tensor) else value
        for name, value in _first_names(state_dict).items()
    }


def untied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor under the first of its names, as a safetensors file wants it."""
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, which a safetensors file cannot hold. "
                "Pass safe_serialization=False."
            )
    return {name: tensor.detach().cpu() for name, tensor in _first_names(weights).items()}


def _first_names(state: Mapping[str, Any]) -> dict[str, Any]:
    first: dict[object, str] = {}
    for name, value in state.items():
        has_memory = isinstance(value, Tensor) and value.numel() and value.data_ptr()
        first.setdefault(_identity(value) if has_memory else name, name)
    return {name: state[name] for name in first.values()}


def _identity(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def write_model(weights: Mapping[str, Tensor], folder: Path, size: int | str, safe: bool) -> None:
    """In the layout that transformers reads."""
    if safe:
        write_weights(folder, untied(weights), parse_size(size))
        return
    parts = into_files(weights, parse_size(size), constants.WEIGHTS_NAME)
    index = folder / constants.WEIGHTS_INDEX_NAME
    commit.make_folder(folder)
    index.unlink(missing_ok=True)
    for name, shard in parts.items():
        write_pickle(shard, folder / name)
    if len(parts) > 1:
        index.write_bytes(shard_index(parts))
        (folder / constants.WEIGHTS_NAME).unlink(missing_ok=True)


def read_weights(path: Path) -> dict[str, Tensor]:
    """From a file of weights, an index of several, or the folder that holds either."""
    if path.is_dir():
        names = (constants.SAFE_WEIGHTS_NAME, constants.WEIGHTS_NAME)
        options = [path / f"{name}{end}" for name in names for end in ("", ".index.json")]
        if (found := next(filter(Path.exists, options), None)) is None:
            raise FileNotFoundError(f"{path} holds no {' or '.join(names)}, and no index of them.")
        path = found
    if path.suffix == ".json":
        shards = dict.fromkeys(read_index(path).values())
        parts = (read_weights(path.parent / Path(shard).name) for shard in shards)
        return {name: tensor for part in parts for name, tensor in part.items()}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return dict(load(path, map_location="cpu"))


def retied(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """`weights` with every name of the model's shared tensors, of which a file has one."""
    names: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    completed = dict(weights)
    for group in names.values():
        if stored := [name for name in group if name in weights]:
            completed |= {name: weights[stored[0]] for name in group if name not in weights}
    return completed
