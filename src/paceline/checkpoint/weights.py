"""Finding a model's weights in a checkpoint, for those who want nothing else of it."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from paceline._torch.compile import plain_key
from paceline.checkpoint.agreement import on_main, together
from paceline.checkpoint.choosing import choose, verified
from paceline.checkpoint.format.manifest import MANIFEST, STATE, Damaged
from paceline.checkpoint.format.reader import Reader, StoredTensor
from paceline.checkpoint.format.torch_folders import (
    TorchReader,
    is_torch_folder,
    named_trees,
    read_folder,
)
from paceline.checkpoint.storage import commit, storage_at
from paceline.checkpoint.storage.base import version_of
from paceline.group import Communicator
from paceline.group.context import DistributedContext
from paceline.group.shared_files import refresh
from paceline.tensors.nested import listed
from paceline.urls import Location, Url

_WHAT = "the opening of a checkpoint"


def lone_comm() -> Communicator:
    return Communicator(DistributedContext(torch.device("cpu"), None, timeout=0), "alone", [0])


def open_checkpoint(path: Location, comm: Communicator | None = None) -> Reader:
    """One checkpoint's folder, the newest whole one in a run's, or torch.distributed.checkpoint's.

    `comm` verifies it first.
    """
    comm = comm or lone_comm()
    if isinstance(path, Url):
        together(comm, _WHAT, path.check)
    if on_main(comm, _WHAT, partial(is_torch_folder, path)):
        readers = []
        together(
            comm, _WHAT, lambda: readers.append(TorchReader(path, named_trees(read_folder(path))))
        )
        return readers[0]
    reader = _open_own(path, comm)
    together(comm, _WHAT, lambda: reader.names)  # Reading may fail on one process.
    return reader


def _open_own(path: Location, comm: Communicator) -> Reader:
    for _ in range(3):  # Another job may be saving this step again.
        if name := on_main(comm, _WHAT, partial(_name_if_one, path)):
            if isinstance(whole := verified(comm, storage_at(path.parent), name, None), str):
                raise Damaged(whole)
            if whole is not None:
                return Reader(*whole, comm.rank, comm.size)
    is_dir = on_main(comm, _WHAT, partial(_is_dir, path))
    choice = choose(comm, storage_at(path), None, {}) if is_dir else None
    if choice is None or choice.found is None:
        inner = sorted({str(found.parent.parent) for found in path.glob(f"*/step-*/{MANIFEST}")})
        fix = "Give the folder that Checkpoints was given, or a step-NNNNNNNN in it."
        raise ValueError(
            f"{path} is neither a checkpoint, with a {MANIFEST} and a {STATE}, nor a folder of "
            f"them. {f'Give one of {listed(inner)}.' if inner else fix}"
        )
    for notice in choice.notices() if comm.rank == 0 else ():
        warnings.warn(notice, stacklevel=3)
    return Reader(*choice.found, comm.rank, comm.size)


def _name_if_one(path: Location) -> str | None:
    one = path
    if isinstance(path, Url):
        if path.parent == path:
            return None
        if (version := version_of(path.name)) and not version.number:  # The step's newest save.
            one = path.parent / storage_at(path.parent).saved_steps().get(version.step, path.name)
    elif path.name:
        refresh(path)
        one = commit.current(path)
    return (one.name or ".") if (one / STATE).exists() and (one / MANIFEST).exists() else None


def _is_dir(path: Location) -> bool:
    if not (path.exists() if isinstance(path, Url) else os.path.lexists(path)):
        raise FileNotFoundError(f"{path} does not exist.")
    return path.is_dir()


def model_name(reader: Reader, name: str | None, argument: str) -> str:
    """`name` if it is that of an engine or module, or else the only one's."""
    if name is None:
        models = [other for other in reader.names if weights_in(reader, other)]
        if len(models) != 1:
            raise ValueError(
                f"{reader.folder} holds {len(models)} models among {listed(reader.names)}."
                + (f" Choose one of {listed(models)} with {argument}." if models else "")
            )
        return models[0]
    if name not in reader.names or not weights_in(reader, name):
        raise ValueError(
            f"{reader.folder} has no model called {name!r}. It holds {listed(reader.names)}."
        )
    return name


def tensors_of(reader: Reader, name: str) -> dict[str, StoredTensor]:
    found = {plain_key(key): reader.stored(one) for key, one in weights_in(reader, name).items()}
    return {key: stored for key, stored in found.items() if stored}


def weights_in(reader: Reader, name: str) -> Mapping[str, Any]:
    """An engine's state has them under "model"; a module's is nothing else."""
    tree = reader.tree(name)
    if isinstance(tree, Mapping) and isinstance(tree.get("model"), Mapping):
        tree = tree["model"]
    if not isinstance(tree, Mapping) or not all(isinstance(key, str) for key in tree):
        return {}
    tensors = [reader.stored(item) for key, item in tree.items() if "_extra_state" not in key]
    return tree if tensors and all(tensors) else {}
