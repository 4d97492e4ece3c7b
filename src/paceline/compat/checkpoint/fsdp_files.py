"""A sharded model or optimizer in a folder of its own, which is one of Paceline's checkpoints.

It loads on any number of processes, and so do the files that Accelerate writes in its place.
Every process makes these calls.
"""

import os
from pathlib import Path
from typing import Any

from torch import nn

from paceline._torch.modules import IncompatibleKeys
from paceline.compat import constants
from paceline.compat.backends.reduction import reduction_of
from paceline.compat.checkpoint import accelerate_fsdp, sharded
from paceline.compat.utils.inspection import is_peft_model
from paceline.optim.optimizers import parameters_of
from paceline.optim.state import load_named_state, named_state, plan_state
from paceline.parallel.state import LocalShardState

Folder = str | os.PathLike[str]


class _Weights:
    def __init__(self, model: nn.Module, adapter_only: bool) -> None:
        self._model = model
        parameters = model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        self._left_out = frozen if adapter_only and is_peft_model(model) else set()

    def state_dict(self) -> dict[str, Any]:
        state = self._model.state_dict()
        return {key: value for key, value in state.items() if key not in self._left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state, strict=not self._left_out)


class _Moments:
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self._named = dict(model.named_parameters())
        self._optimizer = getattr(optimizer, "optimizer", optimizer)

    def state_dict(self) -> dict[str, Any]:
        return named_state(self._named, self._optimizer)

    def _plan_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        return plan_state(self._named, self._optimizer, saved)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_named_state(self._named, self._optimizer, state)


class _SlicedWeights:
    def __init__(self, state: LocalShardState) -> None:
        self.state_dict, self.load_state_dict = state.model_state, state.load_model_state

    def _plan_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        return self.state_dict()


class _SlicedMoments:
    def __init__(self, state: LocalShardState, optimizer: Any) -> None:
        self._state = state.with_optimizer(getattr(optimizer, "optimizer", optimizer))

    def state_dict(self) -> dict[str, Any]:
        return self._state.optimizer_states()[0]

    def _plan_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        return self._state.plan_optimizer_states([saved])[0]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_optimizer_states([state])


def _slices_of(model: nn.Module) -> LocalShardState | None:
    """Under Megatron, a plain tensor may be a part of a larger one."""
    state = (reduction := reduction_of(model)) and reduction.backend.state
    return state if isinstance(state, LocalShardState) else None


def _weights(model: nn.Module, adapter_only: bool) -> Any:
    state = _slices_of(model)
    return _Weights(model, adapter_only) if state is None else _SlicedWeights(state)


def _moments(models: nn.ModuleList, optimizer: Any) -> Any:
    stepped = set(parameters_of(optimizer))
    for model in models:
        if (state := _slices_of(model)) and not stepped.isdisjoint(model.parameters()):
            return _SlicedMoments(state, optimizer)
    return _Moments(models, optimizer)


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: Folder,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    folder = Path(output_dir, f"{constants.FSDP_MODEL_NAME}_{model_index}")
    sharded.save(folder, "model", _weights(model, adapter_only))


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: Folder,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> IncompatibleKeys:
    folder = Path(input_dir, f"{constants.FSDP_MODEL_NAME}_{model_index}")
    if sharded.is_saved(folder):
        sharded.load(folder, "model", _weights(model, adapter_only))
    else:
        accelerate_fsdp.load_model(folder, model)
    return IncompatibleKeys([], [])  # Any difference has raised.


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module | list[nn.Module],
    output_dir: Folder,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    folder = Path(output_dir, f"{constants.OPTIMIZER_NAME}_{optimizer_index}")
    sharded.save(folder, "optimizer", _moments(_listed(model), optimizer))


def load_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module | list[nn.Module],
    input_dir: Folder,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    folder = Path(input_dir, f"{constants.OPTIMIZER_NAME}_{optimizer_index}")
    if sharded.is_saved(folder):
        sharded.load(folder, "optimizer", _moments(_listed(model), optimizer))
        return
    # Accelerate names an optimizer's parameters within the one model that it steps.
    stepped = set(parameters_of(optimizer))
    owners = [one for one in _listed(model) if not stepped.isdisjoint(one.parameters())]
    if len(owners) != 1:
        raise ValueError(f"Accelerate saved {folder.name} for one model, not for {len(owners)}.")
    accelerate_fsdp.load_optimizer(folder, owners[0], optimizer, _Moments(owners[0], optimizer))


def _listed(model: nn.Module | list[nn.Module]) -> nn.ModuleList:
    return nn.ModuleList(model if isinstance(model, list) else [model])
