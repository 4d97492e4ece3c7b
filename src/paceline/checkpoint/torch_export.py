"""A checkpoint's model and optimizers, as a folder that torch.distributed.checkpoint loads."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from paceline.checkpoint.format.reader import Reader, StoredTensor
from paceline.checkpoint.format.torch_folders import METADATA
from paceline.checkpoint.storage import commit
from paceline.checkpoint.weights import tensors_of
from paceline.tensors.nested import map_tensors
from paceline.urls import Location


def torch_files(folder: Location) -> list[Location]:
    """Those of an earlier export, the one that a reader opens first at the front."""
    return [*folder.glob(METADATA), *folder.glob("*.distcp")]


def write_torch_folder(
    reader: Reader, name: str, folder: Path, dtype: torch.dtype | None, with_optimizer: bool
) -> int:
    """Returns how many tensors it wrote. It holds one at a time; `dtype` is for the weights."""
    planner = _ReadingLate(reader)
    weights = tensors_of(reader, name)
    state: dict[str, Any] = {
        "model": {key: planner.stand_in(weights[key], dtype) for key in weights}
    }
    if with_optimizer:
        optimizers = map_tensors(planner.stand_in_for, _optimizers(reader, name))
        state |= (
            {"optimizer": optimizers[0]} if len(optimizers) == 1 else {"optimizers": optimizers}
        )

    commit.make_folder(folder)
    commit.tidy(folder / "torch")
    staging = commit.staging_path(folder / "torch")
    try:
        # With one file for all, torch's writer keeps every tensor until that file is closed.
        writer = dcp.FileSystemWriter(staging, single_file_per_rank=False, per_thread_copy_ahead=0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)
        for earlier in torch_files(folder):
            earlier.unlink()
        for file in reversed(torch_files(staging)):
            os.replace(staging / file.name, folder / file.name)
        commit.sync(folder)
    except dcp.CheckpointException as error:  # It is not even an Exception.
        raise error.failures[0][0] from None
    finally:
        commit.remove(staging)
    return len(planner.sources)


def _optimizers(reader: Reader, name: str) -> list[Any]:
    """An engine keeps each by its parameters' names, as torch's `get_optimizer_state_dict` does."""
    if not (found := reader.tree(name).get("optimizers")):
        raise ValueError(
            f"{name!r} in {reader.folder} is not an Engine with an optimizer. "
            "Leave --with-optimizer out."
        )
    return list(found)


class _ReadingLate(DefaultSavePlanner):
    """Plans with meta tensors, and reads each one's values when the writer asks for them."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader
        self.sources: dict[Tensor, StoredTensor] = {}

    def stand_in(self, stored: StoredTensor, dtype: torch.dtype | None = None) -> Tensor:
        kind = dtype if dtype and stored.dtype.is_floating_point else stored.dtype
        self.sources[meta := torch.empty(stored.shape, dtype=kind, device="meta")] = stored
        return meta

    def stand_in_for(self, placeholder: Tensor) -> Tensor:
        stored = self._reader.stored(placeholder)
        return placeholder if stored is None else self.stand_in(stored)

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        return super().transform_object(write_item, map_tensors(self._read, object))

    def _read(self, meta: Tensor) -> Tensor:
        return self._reader.read(self.sources[meta]).to(meta.dtype)
