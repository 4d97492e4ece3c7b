"""`save_state`, `load_state`, and saving a model."""

import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from paceline.checkpoint.storage import commit
from paceline.compat.accelerator.core import Core
from paceline.compat.backends import deepspeed_engine
from paceline.compat.backends.reduction import Shards, reduction_of
from paceline.compat.big_models.alignment import whole_state_dict
from paceline.compat.checkpoint import files, state_folders
from paceline.compat.checkpoint.state_files import Contents, StateFiles, own_file
from paceline.compat.data import loops
from paceline.compat.processes import writes_files
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils.inspection import extract_model_from_parallel
from paceline.group.shared_files import await_on_all, refresh

PathLike = str | os.PathLike[str]


class Saving(Core):
    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        files.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        """For a sharded model every process calls it, and only the main one gets the weights."""
        if deepspeed_engine.is_engine(model):
            return deepspeed_engine.weights(model)
        if isinstance(reduction := reduction_of(model), Shards):
            loops.together()
            return reduction.backend.state.weights()
        return whole_state_dict(extract_model_from_parallel(model) if unwrap else model)

    def save_model(
        self,
        model: Any,
        save_directory: PathLike,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        if os.path.isfile(save_directory):
            raise NotADirectoryError(f"{save_directory} is a file. save_model takes a folder.")
        is_writer = writes_files(self.project_configuration.save_on_each_node)
        weights = files.gathered(self.get_state_dict(model), keep=is_writer)
        if weights and is_writer:
            files.write_model(weights, Path(save_directory), max_shard_size, safe_serialization)

    def register_for_checkpointing(self, *objects: Any) -> None:
        for one in objects:
            if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
                raise ValueError(
                    f"A {type(one).__name__} cannot be saved: it needs state_dict and "
                    "load_state_dict."
                )
        self._custom_objects.extend(objects)

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, weights, output_dir)` may pop the weights that it saves itself."""
        handle = RemovableHandle(self._save_model_state_pre_hook)
        self._save_model_state_pre_hook[handle.id] = hook
        return handle

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, input_dir)` may pop the models that it loads itself."""
        handle = RemovableHandle(self._load_model_state_pre_hook)
        self._load_model_state_pre_hook[handle.id] = hook
        return handle

    def save_state(
        self,
        output_dir: PathLike | None = None,
        safe_serialization: bool = True,
        **save_model_func_kwargs: Any,
    ) -> Path:
        """Write everything prepared or registered, whole or not at all, and return the folder.

        Every process calls it. Unless something is sharded, the main one may also call it alone.
        """
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = self._checkpoints_folder() / f"checkpoint_{project.iteration}"
        if output_dir is None:
            raise ValueError("save_state needs a folder, or automatic_checkpoint_naming=True.")
        target, options = Path(output_dir), self._passed_on(save_model_func_kwargs)
        state = StateFiles(self._contents(), safe_serialization, options)
        if state.is_sharded():
            self._save_together(state, target)
        elif writes_files(project.save_on_each_node):
            self._save_as_writer(state, target)
        else:
            self._hand_over(state, target)
        project.iteration += 1
        return target

    def _contents(self) -> Contents:
        return Contents(
            rank=self.process_index,
            device=self.device,
            models=self._models,
            optimizers=self._optimizers,
            schedulers=self._schedulers,
            loaders=self._dataloaders,
            scaler=self.scaler,
            registered=self._custom_objects,
            save_hooks=list(self._save_model_state_pre_hook.values()),
            load_hooks=list(self._load_model_state_pre_hook.values()),
        )

    @functools.cached_property
    def _handover(self) -> state_folders.Handover:
        world, by_node = loops.world(), self.project_configuration.save_on_each_node
        return state_folders.Handover(world.node if by_node else world)

    def _save_as_writer(self, state: StateFiles, target: Path) -> None:
        loops.fetch_idle()
        self._handover.begin()
        with self._handover.announcing(), self._new_folder(target) as folder:
            state.write_shared(state.collect(folder))
            files.write_pickle(state.own(self.step), own_file(folder, self.process_index))
            for rank, contents in self._handover.take().items():
                own_file(folder, rank).write_bytes(contents)

    def _hand_over(self, state: StateFiles, target: Path) -> None:
        loops.fetch_idle()
        self._handover.begin()
        with tempfile.TemporaryDirectory() as scratch:
            # Hooks run on every process, and may make calls together.
            (folder := Path(scratch, target.resolve().name)).mkdir()
            state.collect(folder)
            torch.save(own := state.own(self.step), stream := io.BytesIO())
            is_taken = self._handover.give(stream.getvalue())
            refresh(target)  # No more than that: Accelerate lets the machines have separate disks.
            if not is_taken:
                target.mkdir(parents=True, exist_ok=True)
                files.write_pickle(own, own_file(target, self.process_index))
            if any(folder.iterdir()):
                shutil.copytree(folder, target, copy_function=_copy_whole, dirs_exist_ok=True)

    def _save_together(self, state: StateFiles, target: Path) -> None:
        comm = loops.together()
        with contextlib.ExitStack() as stack:
            made = stack.enter_context(self._new_folder(target)) if self.is_main_process else None
            folder = comm.broadcast("save_state", made)
            await_on_all(comm, "save_state", folder)
            whole = state.write_sharded(folder, state.collect(folder))
            if self.is_main_process:
                state.write_shared(whole)
            files.write_pickle(state.own(self.step), own_file(folder, self.process_index))
            comm.barrier("save_state")
        await_on_all(comm, "save_state", target)

    @contextlib.contextmanager
    def _new_folder(self, target: Path) -> Iterator[Path]:
        project = self.project_configuration
        if project.automatic_checkpoint_naming and target.exists():
            raise ValueError(
                f"{target} exists already. Call load_state() first to go on from the newest, or "
                "set project_configuration.iteration past it."
            )
        with state_folders.writing(target) as folder:
            yield folder
        if project.automatic_checkpoint_naming and project.total_limit is not None:
            others = [path for _, path in self._numbered_checkpoints() if path != target]
            for old in others[: max(0, len(others) + 1 - project.total_limit)]:
                commit.remove(old)

    def load_state(
        self,
        input_dir: PathLike | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Restore what `save_state` wrote, here or in Accelerate. It runs no code from a file."""
        project, saved = self.project_configuration, []
        if input_dir is None:
            if not project.automatic_checkpoint_naming:
                raise ValueError("load_state needs a folder, or automatic_checkpoint_naming=True.")
            if not (saved := self._numbered_checkpoints()):
                raise FileNotFoundError(f"{self._checkpoints_folder()} holds no checkpoint.")
            input_dir = saved[-1][1]
        folder = Path(input_dir).expanduser()
        refresh(folder)
        if not folder.is_dir():
            raise ValueError(f"Tried to load the state in {folder}, but there is no such folder.")
        load_model_func_kwargs.pop("map_location", None)  # Tensors follow their parameters.
        state = StateFiles(self._contents(), model_options=load_model_func_kwargs)
        self.step = state.load(state_folders.readable(folder), load_kwargs or {})
        if project.automatic_checkpoint_naming and (saved := self._numbered_checkpoints()):
            project.iteration = max(project.iteration, saved[-1][0] + 1)

    def _checkpoints_folder(self) -> Path:
        if self.project_dir is None:
            raise ValueError("automatic_checkpoint_naming=True needs a project_dir.")
        return Path(self.project_dir, "checkpoints")

    def _numbered_checkpoints(self) -> list[tuple[int, Path]]:
        refresh(self._checkpoints_folder())
        paths = self._checkpoints_folder().glob("checkpoint_*")
        named = ((re.fullmatch(r"checkpoint_(\d+)", path.name), path) for path in paths)
        return sorted((int(found[1]), path) for found, path in named if found)

    def _passed_on(self, options: dict[str, Any]) -> dict[str, Any]:
        if options and self.deepspeed_plugin is None:
            raise refusal(f"save_state with {sorted(options)}", "Only DeepSpeed takes options.")
        return options


def _copy_whole(source: str, destination: str) -> None:
    staging = commit.staging_path(Path(destination))
    os.replace(shutil.copyfile(source, staging), destination)
