"""A stage's state, under the whole model's names. What other stages hold has no shards here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.compile import plain_key
from paceline.group import Communicator
from paceline.model.placement import assembled
from paceline.optim.state import hyperparameters
from paceline.parallel.pipeline.stages import Stages
from paceline.parallel.state import BackendState
from paceline.tensors.absent import is_absent
from paceline.tensors.nested import listed, map_tensors
from paceline.tensors.sharded import ShardedValue, is_dtensor

States = dict[str, dict[str, Any]]  # An optimizer's, by parameter name.


class _Whole(ShardedValue):
    """A plain tensor, which the other stages lack."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype, [((0,) * tensor.ndim, tensor)])
        self.tensor = tensor.detach()


class _Gradient(NamedTuple):
    """For a gradient that is saved before its update."""

    local: Tensor

    def sharded(self, gradient: Tensor) -> Any:
        return _held(gradient)


class StageState(BackendState):
    """A state must have the same keys on every rank, without any message when it is asked for.

    So after each update, the stages tell each other the outline of their optimizers' state.
    """

    def __init__(
        self, own: BackendState, stages: Stages, world: Communicator, comm: Communicator
    ) -> None:
        super().__init__(own.model, own.optimizers, world)
        self.targets = own.targets
        self._comm = comm
        self._stage_of = {
            plain_key(key): part.stage
            for part in stages.parts
            for key, _ in part.module.named_buffers(part.name, remove_duplicate=False)
        }
        self.parts = {p: _Gradient(p) for p in self.model.parameters() if not is_dtensor(p)}
        self._told: dict[Optimizer, Any] = {}
        self._foreign: dict[Optimizer, States] = {optimizer: {} for optimizer in self.optimizers}
        for optimizer in self.optimizers:
            self._exchange(optimizer)
            optimizer.register_step_post_hook(self._exchange)

    @torch.no_grad()
    def weights(self) -> dict[str, Any]:
        self.world.barrier("weights")
        whole, copies = {}, {}
        with self.world.tracked("weights"):
            for key, value in self.model_state().items():
                if isinstance(value, Tensor | ShardedValue) and id(value) not in copies:
                    full = assembled(value, self.world, value.dtype)
                    copies[id(value)] = full.cpu() if self.world.rank == 0 else None
                whole[key] = copies.get(id(value), value)
        return whole if self.world.rank == 0 else {}

    def model_state(self) -> dict[str, Any]:
        state, made = {}, dict[int, Any]()
        for name, value in self.model.state_dict(keep_vars=True).items():
            key = plain_key(name)
            if self._stage_of.get(key, self._comm.rank) != self._comm.rank:
                value = made.setdefault(id(value), _missing(value))
            elif isinstance(value, torch.nn.Parameter) or key in self._stage_of:
                value = made.setdefault(id(value), _held(value.detach()))
            state[key] = value
        return state

    def load_model_state(self, state: dict[str, Any]) -> None:
        here = {key: _local(value) for key, value in state.items() if not _is_missing(value)}
        self.model.load_state_dict(self._under_live_keys(here), strict=False)

    def optimizer_states(self) -> list[dict[str, Any]]:
        states, names = [], list(self._stepped())
        for optimizer, own in zip(self.optimizers, super().optimizer_states(), strict=True):
            found = self._foreign[optimizer] | _mapped(_held, own["state"])
            states.append(own | {"state": {name: found[name] for name in names if name in found}})
        return states

    def plan_optimizer_states(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        own, foreign = zip(*map(self._divided, saved), strict=True)
        planned = super().plan_optimizer_states(list(own))
        pairs = zip(planned, foreign, strict=True)
        return [state | {"state": state["state"] | theirs} for state, theirs in pairs]

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        own, foreign = zip(*map(self._divided, states), strict=True)
        super().load_optimizer_states([s | {"state": _mapped(_local, s["state"])} for s in own])
        self._foreign = dict(zip(self.optimizers, foreign, strict=True))
        self._told.clear()

    def _divided(self, state: dict[str, Any]) -> tuple[dict[str, Any], States]:
        """An optimizer's state with only this stage's parameters, and the outline of the rest."""
        absent = {name for name, parameter in self._stepped().items() if is_absent(parameter)}
        own = {name: values for name, values in state["state"].items() if name not in absent}
        rest = {name: values for name, values in state["state"].items() if name in absent}
        return state | {"state": own}, _mapped(_missing, rest)

    def _exchange(self, optimizer: Optimizer, *_: Any) -> None:
        names = {parameter: name for name, parameter in self._stepped().items()}
        states = {
            names[p]: values for p, values in optimizer.state.items() if values and p in names
        }
        outline = _mapped(lambda one: (one.shape, one.dtype), states)
        news = None
        if outline != self._told.get(optimizer):
            own = super().optimizer_states()[self.optimizers.index(optimizer)]["state"]
            self._told[optimizer], news = outline, _mapped(_missing, own)
        settings = [_numbers(hyperparameters(group)) for group in optimizer.param_groups]
        found = self._comm.all_gather("the optimizer's step", (settings, news))
        for theirs, states_there in found:
            _check_alike(optimizer, found[0][0], theirs)
            self._foreign[optimizer].update(states_there or {})
        absent = {name for parameter, name in names.items() if is_absent(parameter)}
        for name in self._foreign[optimizer].keys() - absent:
            del self._foreign[optimizer][name]


def _check_alike(optimizer: Optimizer, first: list[Any], other: list[Any]) -> None:
    pairs = zip(first, other, strict=False)
    if keys := {key for ours, theirs in pairs for key in ours if ours[key] != theirs.get(key)}:
        raise ValueError(
            f"The stages' {type(optimizer).__name__} optimizers differ in {listed(sorted(keys))}. "
            "Each sees only its own stage's parameters, so use one that adds up nothing over all "
            "of them, and change its settings alike on every process."
        )


def _numbers(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: repr(value) for key, value in settings.items() if isinstance(value, int | float)}


def _mapped(change: Any, value: Any) -> Any:
    """`change` for each tensor in an optimizer's state, sharded or not."""
    if isinstance(value, Tensor | ShardedValue):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(change, one) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, one) for one in value)
    return map_tensors(change, value)


def _held(value: Any) -> Any:
    if is_absent(value):
        return _missing(value)
    return value if isinstance(value, ShardedValue) or is_dtensor(value) else _Whole(value)


def _missing(value: Any) -> ShardedValue:
    return ShardedValue(value.shape, value.dtype)


def _is_missing(value: Any) -> bool:
    return type(value) is ShardedValue and not value.shards


def _local(value: Any) -> Any:
    return value.tensor if isinstance(value, _Whole) else value
