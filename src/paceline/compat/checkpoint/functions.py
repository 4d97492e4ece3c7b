"""The parts of `save_state` and `load_state`, for those who have no `Accelerator` do it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.compat.checkpoint import files, sharded
from paceline.compat.checkpoint.state_files import Contents, StateFiles, own_file, registered_file
from paceline.compat.data import loops

Folder = str | os.PathLike[str]


def save_accelerator_state(
    output_dir: Folder,
    model_states: Sequence[dict[str, Any]],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    dataloaders: Sequence[Any],
    process_index: int,
    step: int,
    scaler: Any = None,
    save_on_each_node: bool = False,
    safe_serialization: bool = True,
) -> Path:
    """Each file is written whole or not at all, but the folder is not, unlike `save_state`'s."""
    (folder := Path(output_dir)).mkdir(parents=True, exist_ok=True)
    contents = _contents(process_index, [], optimizers, schedulers, dataloaders, scaler)
    state = StateFiles(contents, safe_serialization)
    for path, value in (state.weight_files(folder, model_states) | state.collect(folder)).items():
        files.save(value, path, save_on_each_node, path.suffix == ".safetensors")
    files.write_pickle(state.own(step), own_file(folder, process_index))
    return folder


def load_accelerator_state(
    input_dir: Folder,
    models: Sequence[Any],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    dataloaders: Sequence[Any],
    process_index: int,
    scaler: Any = None,
    map_location: Any = None,
    load_kwargs: dict[str, Any] | None = None,
    **load_model_func_kwargs: Any,
) -> dict[str, Any]:
    """Gives the attributes to set on an `Accelerator`. Tensors go where their parameters are."""
    contents = _contents(process_index, models, optimizers, schedulers, dataloaders, scaler)
    state = StateFiles(contents, model_options=load_model_func_kwargs)
    return {"step": state.load(Path(input_dir), load_kwargs or {})}


def save_custom_state(
    obj: Any, path: Folder, index: int = 0, save_on_each_node: bool = False
) -> None:
    files.save(obj.state_dict(), registered_file(Path(path), index), save_on_each_node)


def load_custom_state(obj: Any, path: Folder, index: int = 0) -> None:
    file = registered_file(Path(path), index)
    sharded.restorer(file, obj, {"map_location": "cpu"}, may_hold_shards=True)()


def _contents(
    rank: int,
    models: Sequence[Any],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    loaders: Sequence[Any],
    scaler: Any,
) -> Contents:
    return Contents(
        rank=rank,
        device=loops.world().device,
        models=models,
        optimizers=optimizers,
        schedulers=schedulers,
        loaders=[one for one in loaders if hasattr(one, "snapshot")],  # A plain one has no state.
        scaler=scaler,
    )
