"""The files in a `save_state` folder, under Accelerate's names."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.checkpoint.format.tensor_files import write_tensors
from paceline.compat import constants
from paceline.compat.backends import deepspeed_engine
from paceline.compat.backends.models import under_fsdp
from paceline.compat.checkpoint import files, fsdp_files
from paceline.compat.optimizers import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from paceline.compat.utils import rng
from paceline.compat.utils.inspection import extract_model_from_parallel
from paceline.optim.optimizers import parameters_of

if TYPE_CHECKING:
    from paceline.compat.accelerator.core import Core

_LOADERS_KEY = "paceline_loaders"


def own_file(folder: Path, rank: int) -> Path:
    return folder / f"{constants.RNG_STATE_NAME}_{rank}.pkl"


def _numbered(folder: Path, stem: str, index: int, extension: str = "bin") -> Path:
    return folder / (f"{stem}_{index}.{extension}" if index else f"{stem}.{extension}")


class StateFiles:
    def __init__(
        self, accelerator: "Core", safe: bool = True, model_options: dict[str, Any] | None = None
    ) -> None:
        self._accelerator = accelerator
        self._safe = safe
        self._options = model_options or {}
        self._engines, self._sharded, self._whole = [], [], []
        for model in accelerator._models:
            if deepspeed_engine.is_engine(model):
                self._engines.append(model)
            elif (plain := extract_model_from_parallel(model, True, False)) in under_fsdp:
                self._sharded.append(plain)
            else:
                self._whole.append(model)
        self.is_sharded = bool(self._engines or self._sharded)

    def _small_parts(self, folder: Path) -> dict[Path, Any]:
        """What is the same on every process, apart from the models."""
        accelerator = self._accelerator
        parts: dict[Path, Any] = {}
        for index, optimizer in enumerate(accelerator._optimizers):
            if not (isinstance(optimizer, DeepSpeedOptimizerWrapper) or self._is_split(optimizer)):
                parts[_numbered(folder, constants.OPTIMIZER_NAME, index)] = optimizer
        for index, scheduler in enumerate(accelerator._schedulers):
            if not isinstance(scheduler, DeepSpeedSchedulerWrapper):
                parts[_numbered(folder, constants.SCHEDULER_NAME, index)] = scheduler
        if accelerator.scaler is not None:
            parts[folder / constants.SCALER_NAME] = accelerator.scaler
        for index, custom in enumerate(accelerator._custom_objects):
            parts[folder / f"custom_checkpoint_{index}.pkl"] = custom
        return parts

    def _is_split(self, optimizer: Any) -> bool:
        sharded = {id(parameter) for model in self._sharded for parameter in model.parameters()}
        return any(id(parameter) in sharded for parameter in parameters_of(optimizer))

    def _split_optimizers(self) -> list[tuple[int, Any]]:
        numbered = enumerate(self._accelerator._optimizers)
        return [(index, optimizer) for index, optimizer in numbered if self._is_split(optimizer)]

    def run_save_hooks(self, folder: Path) -> list[dict[str, Any]]:
        """The weights that the hooks have left to be saved."""
        weights = [extract_model_from_parallel(model).state_dict() for model in self._whole]
        for hook in list(self._accelerator._save_model_state_pre_hook.values()):
            hook(list(self._accelerator._models), weights, str(folder))
        return weights

    def write_shared(self, folder: Path, weights: list[dict[str, Any]]) -> None:
        for index, state in enumerate(weights):
            if self._safe:
                path = _numbered(folder, constants.SAFE_MODEL_NAME, index, "safetensors")
                write_tensors(path, files.untied(state))
            else:
                files.write_pickle(state, _numbered(folder, constants.MODEL_NAME, index))
        for path, part in self._small_parts(folder).items():
            files.write_pickle(part.state_dict(), path)

    def write_sharded(self, folder: Path) -> None:
        """Every process calls it."""
        for index, engine in enumerate(self._engines):
            engine.save_checkpoint(str(folder), _tag(index), **self._options)
        for index, model in enumerate(self._sharded):
            fsdp_files.save_fsdp_model(None, None, model, folder, index)
        for index, optimizer in self._split_optimizers():
            fsdp_files.save_fsdp_optimizer(None, None, optimizer, self._sharded, folder, index)

    def own(self) -> dict[str, Any]:
        """What differs between processes."""
        accelerator = self._accelerator
        loaders = [loader.snapshot() for loader in accelerator._dataloaders]
        random = rng.host_state() | rng.device_state(accelerator.device)
        return {"step": accelerator.step, _LOADERS_KEY: loaders} | random

    def load(self, folder: Path, options: dict[str, Any]) -> None:
        """Files are read before anything is set, so that a missing one changes nothing."""
        accelerator = self._accelerator

        def read(path: Path) -> Any:
            if not path.is_file():
                raise FileNotFoundError(
                    f"{folder} has no {path.name}. Prepare and register the same objects as the "
                    "run that saved it, before load_state."
                )
            return files.load(path, **{"map_location": "cpu"} | options)

        saved = len(list(folder.glob("custom_checkpoint_*.pkl")))
        if saved != len(accelerator._custom_objects):
            raise RuntimeError(
                f"{folder} holds {saved} registered objects, but {len(accelerator._custom_objects)}"
                " are registered here. Register the same ones, in the same order."
            )
        states = [(part, read(path)) for path, part in self._small_parts(folder).items()]
        mine, first = own_file(folder, accelerator.process_index), own_file(folder, 0)
        own = read(mine if mine.exists() else first) if mine.exists() or first.exists() else {}
        models = list(self._whole)
        for hook in list(accelerator._load_model_state_pre_hook.values()):
            hook(models, str(folder))
        weights = [_read_model(folder, index) for index in range(len(models))]
        self._load_sharded(folder)
        for model, state in zip(map(extract_model_from_parallel, models), weights, strict=True):
            model.load_state_dict(files.retied(_unprefixed(state, model), model), **self._options)
        for part, state in states:
            part.load_state_dict(state)
        self._load_loaders(folder, own.get(_LOADERS_KEY))
        accelerator.step = own.get("step", 0)
        if mine.exists():
            rng.set_host_state(own)
            rng.set_device_state(own, accelerator.device)
        else:
            words = f"{folder} has no {mine.name}, so this process's random generators are not set."
            warnings.warn(words, stacklevel=3)

    def _load_sharded(self, folder: Path) -> None:
        for index, engine in enumerate(self._engines):
            if engine.load_checkpoint(str(folder), _tag(index), **self._options)[0] is None:
                raise FileNotFoundError(f"{folder} holds no DeepSpeed checkpoint {_tag(index)}.")
        for index, model in enumerate(self._sharded):
            fsdp_files.load_fsdp_model(None, None, model, folder, index)
        for index, optimizer in self._split_optimizers():
            fsdp_files.load_fsdp_optimizer(None, None, optimizer, self._sharded, folder, index)

    def _load_loaders(self, folder: Path, states: list[dict[str, Any]] | None) -> None:
        loaders = self._accelerator._dataloaders
        if states is None:  # Accelerate's folder.
            for index, loader in enumerate(loaders):
                path = _numbered(folder, "dl_state_dict", index)
                if loader.use_stateful_dataloader and path.exists():
                    loader.load_state_dict(files.load(path))
            return
        for loader, state in zip(loaders, states, strict=False):
            loader.restore(state)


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
