"""A sharded model's weights as one file."""

import os
import shutil
from functools import partial
from pathlib import Path

import torch

from paceline.checkpoint.agreement import on_main
from paceline.checkpoint.export import stored_weights
from paceline.checkpoint.format.reader import Reader
from paceline.checkpoint.format.torch_folders import TorchReader, is_torch_folder, read_folder
from paceline.checkpoint.format.weight_files import write_weights
from paceline.checkpoint.weights import open_checkpoint, weights_in
from paceline.compat import constants
from paceline.compat.checkpoint import files, sharded
from paceline.compat.data import loops
from paceline.tensors.nested import map_tensors


def merge_fsdp_weights(
    checkpoint_dir: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    safe_serialization: bool = True,
    remove_checkpoint_dir: bool = False,
) -> None:
    """From a folder such as `pytorch_model_fsdp_0`, Accelerate's or Paceline's.

    In a job, every process calls it. An optimizer's folder needs safe_serialization=False.
    """
    source, target = Path(checkpoint_dir).expanduser(), Path(output_path).expanduser()
    if remove_checkpoint_dir and target.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{target} would be removed with {source}. Give a folder outside it.")
    merge = partial(_merge, source, target, safe_serialization, remove_checkpoint_dir)
    on_main(loops.together(), "merge_fsdp_weights", merge)


def _merge(source: Path, target: Path, is_safe: bool, remove_source: bool) -> None:
    reader = _open(source)
    try:
        if is_safe:
            _write_weights(reader, target)
        else:
            _write_pickle(reader, target)
    finally:
        reader.close()
    if remove_source:
        shutil.rmtree(source)


def _open(folder: Path) -> Reader:
    if sharded.is_saved(folder):
        return open_checkpoint(folder)
    if is_torch_folder(folder):
        tree = read_folder(folder)
        is_named = len(tree) == 1 and isinstance(next(iter(tree.values())), dict)
        return TorchReader(folder, tree if is_named else {"model": tree})
    inner = sorted(str(path) for path in folder.glob(f"{constants.FSDP_MODEL_NAME}_*/"))
    fix = f"Give {' or '.join(inner)}." if inner else "Give a folder like pytorch_model_fsdp_0."
    raise ValueError(f"{folder} is not the folder of a sharded model. {fix}")


def _write_weights(reader: Reader, folder: Path) -> None:
    """A block at a time, so the model need not fit in memory."""
    if not any(weights_in(reader, name) for name in reader.names):
        raise ValueError(
            f"{reader.folder} holds more than named tensors, as an optimizer's folder does, so it "
            "cannot become a safetensors file. Turn safe serialization off."
        )
    write_weights(folder, stored_weights(reader), None, constants.SAFE_WEIGHTS_NAME)


def _write_pickle(reader: Reader, folder: Path) -> None:
    def read(value: torch.Tensor) -> torch.Tensor:
        return reader.read(stored) if (stored := reader.stored(value)) else value

    trees = {name: map_tensors(read, reader.tree(name)) for name in reader.names}
    folder.mkdir(parents=True, exist_ok=True)
    state = trees if len(trees) > 1 else trees[reader.names[0]]
    files.write_pickle(state, folder / constants.WEIGHTS_NAME)
