"""The files in a `save_state` folder, under Accelerate's names."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.format.tensor_files import write_tensors
from paceline.compat import constants
from paceline.compat.backends import deepspeed_engine
from paceline.compat.backends.models import under_fsdp
from paceline.compat.big_models.alignment import has_offloaded_params, whole_state_dict
from paceline.compat.checkpoint import files, fsdp_files, sharded
from paceline.compat.optimizers import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from paceline.compat.utils import rng
from paceline.compat.utils.inspection import extract_model_from_parallel
from paceline.optim.optimizers import parameters_of
from paceline.tensors.sharded import is_dtensor

_LOADERS_KEY = "paceline_loaders"
_REGISTERED = re.compile(r"custom_checkpoint_(\d+)(\.pkl)?")


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What one process saves or loads. With `registered=None`, those files are left alone."""

    rank: int
    device: torch.device
    models: Sequence[Any] = ()
    optimizers: Sequence[Any] = ()
    schedulers: Sequence[Any] = ()
    loaders: Sequence[Any] = ()
    scaler: Any = None
    registered: Sequence[Any] | None = None
    save_hooks: Sequence[Callable[..., None]] = ()
    load_hooks: Sequence[Callable[..., None]] = ()


def registered_file(folder: Path, index: int) -> Path:
    return folder / f"custom_checkpoint_{index}.pkl"


def own_file(folder: Path, rank: int) -> Path:
    return folder / f"{constants.RNG_STATE_NAME}_{rank}.pkl"


def _numbered(folder: Path, stem: str, index: int, extension: str = "bin") -> Path:
    return folder / (f"{stem}_{index}.{extension}" if index else f"{stem}.{extension}")


class StateFiles:
    def __init__(
        self, contents: Contents, safe: bool = True, model_options: dict[str, Any] | None = None
    ) -> None:
        self._contents = contents
        self._safe = safe
        self._options = model_options or {}
        self._engines, self._sharded, self._whole = [], [], []
        for model in contents.models:
            if deepspeed_engine.is_engine(model):
                self._engines.append(model)
                continue
            plain = extract_model_from_parallel(model, True, False)
            if plain in under_fsdp or any(map(is_dtensor, plain.parameters())):
                self._sharded.append(plain)
            else:
                self._whole.append(model)

    def is_sharded(self) -> bool:
        """Whether every process has a part of the state to write."""
        states = (one.state_dict() for one in self._contents.registered or ())
        return bool(self._engines or self._sharded) or any(map(files.holds_shards, states))

    def _small_parts(self, folder: Path) -> dict[Path, Any]:
        """Everything but the models, and the optimizers of those that are sharded."""
        contents = self._contents
        parts: dict[Path, Any] = {}
        for index, optimizer in enumerate(contents.optimizers):
            if not (isinstance(optimizer, DeepSpeedOptimizerWrapper) or self._is_split(optimizer)):
                parts[_numbered(folder, constants.OPTIMIZER_NAME, index)] = optimizer
        for index, scheduler in enumerate(contents.schedulers):
            if not isinstance(scheduler, DeepSpeedSchedulerWrapper):
                parts[_numbered(folder, constants.SCHEDULER_NAME, index)] = scheduler
        if contents.scaler is not None:
            parts[folder / constants.SCALER_NAME] = contents.scaler
        for index, custom in enumerate(contents.registered or ()):
            parts[registered_file(folder, index)] = custom
        return parts

    def _is_split(self, optimizer: Any) -> bool:
        split = {id(parameter) for model in self._sharded for parameter in model.parameters()}
        return any(id(parameter) in split for parameter in parameters_of(optimizer))

    def _split_optimizers(self) -> list[tuple[int, Any]]:
        numbered = enumerate(self._contents.optimizers)
        return [(index, optimizer) for index, optimizer in numbered if self._is_split(optimizer)]

    def collect(self, folder: Path) -> dict[Path, Any]:
        """Run the save hooks, and give the contents of each file that is written once.

        Every process calls it, since a hook or a `state_dict` may make calls together.
        """
        weights = [whole_state_dict(extract_model_from_parallel(model)) for model in self._whole]
        for hook in self._contents.save_hooks:
            hook(list(self._contents.models), weights, str(folder))
        states = {path: part.state_dict() for path, part in self._small_parts(folder).items()}
        return self.weight_files(folder, weights) | states

    def weight_files(self, folder: Path, weights: Sequence[Any]) -> dict[Path, Any]:
        stem = constants.SAFE_MODEL_NAME if self._safe else constants.MODEL_NAME
        extension = "safetensors" if self._safe else "bin"
        return {_numbered(folder, stem, n, extension): state for n, state in enumerate(weights)}

    def write_shared(self, states: dict[Path, Any]) -> None:
        for path, state in states.items():
            if path.suffix == ".safetensors":
                write_tensors(path, files.untied(state))
            else:
                files.write_pickle(state, path)

    def write_sharded(self, folder: Path, states: dict[Path, Any]) -> dict[Path, Any]:
        """Every process calls it. It gives those of `states` that are still to be written."""
        for index, engine in enumerate(self._engines):
            engine.save_checkpoint(str(folder), _tag(index), **self._options)
        for index, model in enumerate(self._sharded):
            fsdp_files.save_fsdp_model(None, None, model, folder, index)
        for index, optimizer in self._split_optimizers():
            fsdp_files.save_fsdp_optimizer(None, None, optimizer, self._sharded, folder, index)
        whole = dict(states)
        for path, part in self._small_parts(folder).items():
            if files.holds_shards(states[path]):
                sharded.save_in_place_of(path, part)
                del whole[path]
        return whole

    def own(self, step: int) -> dict[str, Any]:
        """What differs between processes."""
        loaders = [loader.snapshot() for loader in self._contents.loaders]
        random = rng.host_state() | rng.device_state(self._contents.device)
        return {"step": step, _LOADERS_KEY: loaders} | random

    def load(self, folder: Path, options: dict[str, Any]) -> int:
        """Gives the saved step. Small files are read first, so a missing one changes nothing."""
        contents, options = self._contents, {"map_location": "cpu"} | options
        if contents.registered is not None:
            _check_count(folder, len(contents.registered))
        is_sharded = bool(self._sharded)
        restores = [
            sharded.restorer(path, part, options, may_hold_shards=is_sharded)
            for path, part in self._small_parts(folder).items()
        ]
        mine, first = own_file(folder, contents.rank), own_file(folder, 0)
        found = next(filter(Path.exists, (mine, first)), None)
        own = files.load(found, **options) if found else {}
        models = list(self._whole)
        for hook in contents.load_hooks:
            hook(models, str(folder))
        if any(has_offloaded_params(part) for model in models for part in model.modules()):
            raise ValueError(
                "load_state cannot fill an offloaded model. Call remove_hook_from_submodules "
                "first, or load its weights with load_checkpoint_and_dispatch."
            )
        weights = [_read_model(folder, index) for index in range(len(models))]
        self._load_sharded(folder)
        for model, state in zip(map(extract_model_from_parallel, models), weights, strict=True):
            model.load_state_dict(files.retied(_unprefixed(state, model), model), **self._options)
        for restore in restores:
            restore()
        self._load_loaders(folder, own.get(_LOADERS_KEY))
        if mine.exists():
            rng.set_host_state(own)
            rng.set_device_state(own, contents.device)
        else:
            words = f"{folder} has no {mine.name}, so this process's random generators are not set."
            warnings.warn(words, stacklevel=3)
        return int(own.get("step", 0))

    def _load_sharded(self, folder: Path) -> None:
        for index, engine in enumerate(self._engines):
            if engine.load_checkpoint(str(folder), _tag(index), **self._options)[0] is None:
                raise FileNotFoundError(f"{folder} holds no DeepSpeed checkpoint {_tag(index)}.")
        for index, model in enumerate(self._sharded):
            fsdp_files.load_fsdp_model(None, None, model, folder, index)
        for index, optimizer in self._split_optimizers():
            fsdp_files.load_fsdp_optimizer(None, None, optimizer, self._sharded, folder, index)

    def _load_loaders(self, folder: Path, states: list[dict[str, Any]] | None) -> None:
        loaders = self._contents.loaders
        if states is None:  # Accelerate's folder.
            for index, loader in enumerate(loaders):
                path = _numbered(folder, "dl_state_dict", index)
                if loader.use_stateful_dataloader and path.exists():
                    loader.load_state_dict(files.load(path))
            return
        for loader, state in zip(loaders, states, strict=False):
            loader.restore(state)


def _check_count(folder: Path, count: int) -> None:
    saved = {found[1] for path in folder.iterdir() if (found := _REGISTERED.fullmatch(path.name))}
    if len(saved) != count:
        raise RuntimeError(
            f"{folder} holds {len(saved)} registered objects, but {count} are registered here. "
            "Register the same ones, in the same order."
        )


def _tag(index: int) -> str:
    return f"{constants.MODEL_NAME}_{index}" if index else constants.MODEL_NAME


def _read_model(folder: Path, index: int) -> dict[str, Any]:
    safe = _numbered(folder, constants.SAFE_MODEL_NAME, index, "safetensors")
    pickled = _numbered(folder, constants.MODEL_NAME, index)
    if not (safe.exists() or pickled.exists()):
        raise FileNotFoundError(f"{folder} has no {safe.name} and no {pickled.name}.")
    return files.read_weights(safe if safe.exists() else pickled)


def _unprefixed(state: dict[str, Any], model: Any) -> dict[str, Any]:
    """Accelerate leaves the names of its wrappers in the keys."""
    own = model.state_dict().keys()
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if own.isdisjoint(state) and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state
