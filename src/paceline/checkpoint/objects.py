"""The user's objects: their state, and the tree into which each loads a checkpoint.

An object may answer for itself with `_plan_load(saved)`. It gets its stored tree, with meta tensors
in place of tensors. It changes nothing, raises ValueError where the checkpoint does not fit, and
returns the tree that its `load_state_dict` is to get. There, a meta tensor becomes a new CPU tensor
and any other is filled in place, from what is stored at the same place in the tree.

`_plan_save(objects)` stands in for `state_dict` where the state depends on what is saved beside it.
It returns the four fields of `data.progress.Saved`. `_expect_load()` tells that a load may follow.
`_mark(objects)` is `_plan_save` without a wait for a device. At a step's end it gets no objects.

An object with parts that a load may skip names them in `_skippable`, and then gets them as
`_plan_load(saved, skip=parts)`. `_replaced_settings(planned)` lists the settings of the script's
that this tree would replace.

An engine also has `_model()` and `_weights()`, and keeps its weights under "model".
"""

import dataclasses
import random
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._torch.compile import plain_key
from paceline.checkpoint.format.tensors import held, is_sharded
from paceline.checkpoint.format.values import Place, is_named_tuple, spell
from paceline.group import PerProcess
from paceline.tensors.nested import listed, refill
from paceline.tensors.sharded import ShardedValue, is_dtensor

Generator: TypeAlias = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def state_of(obj: Stateful) -> Any:
    """A module's keys are the same with and without `torch.compile` or torch's own DDP."""
    state = _unwrapped(obj).state_dict()
    if isinstance(obj, nn.Module) and isinstance(state, Mapping):
        return {plain_key(key): value for key, value in state.items()}
    return state


class Weights(NamedTuple):
    """A model's live state, and which of its keys are frozen and which have no values yet."""

    state: dict[str, Any]
    frozen: set[str]
    unfilled: set[str]


def model_of(obj: Any) -> nn.Module | None:
    return (
        _unwrapped(obj) if isinstance(obj, nn.Module) else obj._model() if _is_engine(obj) else None
    )


def weights_of(obj: Any) -> Weights | None:
    if _is_engine(obj):
        return Weights(*obj._weights())
    if (model := model_of(obj)) is None or not isinstance(state := state_of(obj), dict):
        return None
    named = {plain_key(key): one for key, one in model.named_parameters(remove_duplicate=False)}
    frozen = {key for key, one in named.items() if not one.requires_grad}
    empty = {key for key, one in named.items() if one.is_meta or nn.parameter.is_lazy(one)}
    return Weights(state, frozen, empty)


def place_of_weights(obj: Any) -> Place:
    """In the tree of an engine or module."""
    return ("model",) if _is_engine(obj) else ()


def _is_engine(obj: Any) -> bool:
    return hasattr(type(obj), "_weights") and hasattr(type(obj), "_plan_load")


class Moment:
    """The state of all objects for one save.

    Attributes:
        positions: in the run, of the objects that have one. All ranks must be at the same.
        random: what to save for the global generators, where a step is to be repeated.
    """

    def __init__(
        self, objects: Mapping[str, Stateful], *, for_mark: bool = False, at_step_end: bool = False
    ) -> None:
        self.trees: dict[str, Any] = {}
        self.positions: dict[str, object] = {}
        self.notices: list[str] = []
        self.random: dict[str, Any] | None = None
        for name, obj in objects.items():
            if not hasattr(obj, "_plan_save"):
                self.trees[name] = state_of(obj)
                continue
            plan = getattr(obj, "_mark" if for_mark else "_plan_save")
            beside = {} if at_step_end else objects
            self.trees[name], self.positions[name], notice, random = plan(beside)
            self.notices += [notice] if notice else []
            self.random = self.random or random


def expect_load(objects: Mapping[str, Stateful]) -> None:
    for obj in objects.values():
        if hasattr(obj, "_expect_load"):
            obj._expect_load()


def plan_load(name: str, obj: Stateful, saved: Any, skip: frozenset[str]) -> Any:
    obj = _unwrapped(obj)
    if hasattr(obj, "_plan_load"):
        return obj._plan_load(saved, skip=skip) if skip else obj._plan_load(saved)
    if isinstance(obj, Optimizer):
        return _for_optimizer(obj, saved, (name,))
    current = obj.state_dict()
    if isinstance(obj, nn.Module) and isinstance(current, Mapping):
        return _for_module(current, saved, (name,))
    if isinstance(obj, LRScheduler):
        _refuse_other_kind(obj, current, saved, (name,))
    return _for_anything(current, saved, (name,))


def load_into(obj: Stateful, tree: Any) -> None:
    _unwrapped(obj).load_state_dict(tree)


def refilled(sequence: Any, items: list[Any]) -> Any:
    """Other items in a list, tuple, named tuple or deque like `sequence`."""
    if type(sequence) is deque:
        return deque(items, sequence.maxlen)
    return sequence._make(items) if is_named_tuple(sequence) else type(sequence)(items)


def _unwrapped(obj: Any) -> Any:
    inner = getattr(obj, "_orig_mod", obj)
    return _unwrapped(inner.module) if isinstance(inner, DistributedDataParallel) else inner


def _refuse_other_keys(current: Collection[Any], saved: Any, place: Place) -> None:
    saved = saved if isinstance(saved, Mapping) else {}
    extra = [key for key in saved if key not in current]
    missing = [key for key in current if key not in saved]
    if extra or missing:
        raise ValueError(
            f"{spell(place)} has other keys.\n  Only in the checkpoint: {listed(extra)}\n"
            f"  Only in this run: {listed(missing)}"
        )


def _refuse_other_kind(obj: object, current: Collection[Any], saved: Any, place: Place) -> None:
    # Keys on one side alone come with a new version of torch; on both, with another class.
    if not isinstance(saved, Mapping) or (set(current) - set(saved) and set(saved) - set(current)):
        try:
            _refuse_other_keys(current, saved, place)
        except ValueError as error:
            raise ValueError(f"It was not saved from a {type(obj).__name__}: {error}") from None


def _for_module(current: Mapping[Any, Any], saved: Any, place: Place) -> Any:
    if isinstance(saved, Mapping):
        saved = {plain_key(key): value for key, value in saved.items()}
    _refuse_other_keys(dict.fromkeys(map(plain_key, current)), saved, place)
    plan = {}
    for key, value in current.items():
        if str(key).endswith("_extra_state") or not isinstance(value, Tensor | ShardedValue):
            plan[key] = _for_anything(value, saved[plain_key(key)], (*place, key))
        elif isinstance(value, Tensor) and nn.parameter.is_lazy(value):
            plan[key] = saved[plain_key(key)]
        else:
            held(value, (*place, key))  # Refuses a meta tensor, which would load into nothing.
            plan[key] = value
    return refill(current, plan)


def _for_optimizer(optimizer: Optimizer, saved: Any, place: Place) -> Any:
    current = optimizer.state_dict()
    _refuse_other_keys(current, saved, place)
    if not {"state", "param_groups"} <= set(current):
        return _for_anything(current, saved, place)
    then, now = ([len(g["params"]) for g in tree["param_groups"]] for tree in (saved, current))
    if then != now:
        raise ValueError(
            f"{spell(place)} has groups of {then} parameters in the checkpoint, "
            f"and of {now} in this run."
        )
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        _refuse_other_kind(optimizer, optimizer.defaults, group, (*place, "param_groups"))
        for index, parameter in zip(group["params"], live["params"], strict=True):
            state = saved["state"].get(index)
            if isinstance(state, dict):
                at = (*place, "state", index)
                saved["state"][index] = _for_parameter(optimizer, parameter, state, at)
    rest = {key: item for key, item in saved.items() if key != "state"}
    return dict(saved) | _for_anything(current, rest, place)


def _for_parameter(
    optimizer: Optimizer, parameter: Tensor, saved: dict[Any, Any], place: Place
) -> dict[Any, Any]:
    """A fresh optimizer has no state to compare with, but its parameters have shapes and shards."""
    is_torchs = type(optimizer).__module__.startswith("torch.") and type(optimizer) is not LBFGS
    plan = dict(saved)
    for key, value in saved.items():
        if not isinstance(value, Tensor) or not value.ndim:
            continue
        if is_torchs and not _broadcasts(value.shape, parameter.shape):
            raise ValueError(
                f"{spell((*place, key))} has shape {tuple(value.shape)} in the checkpoint, "
                f"but its parameter has {tuple(parameter.shape)}."
            )
        live = optimizer.state.get(parameter, {}).get(key)
        if isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype):
            plan[key] = live
        elif is_dtensor(parameter) and value.shape == parameter.shape:
            plan[key] = torch.empty_like(parameter, dtype=value.dtype)
    return plan


def _broadcasts(shape: torch.Size, whole: torch.Size) -> bool:
    """Adafactor's moments have a size of 1 along one of their parameter's dimensions."""
    pairs = zip(shape, whole, strict=False)
    return len(shape) == len(whole) and all(size in (1, other) for size, other in pairs)


def _for_anything(current: Any, saved: Any, place: Place) -> Any:
    """The saved tree, with each tensor on the device and in the shards of the one there now.

    Plain tensors are new and may have any shape: a history grows, and nothing says who else
    uses the old one's memory.
    """
    if isinstance(saved, Tensor):
        if is_sharded(current):
            return current
        if isinstance(current, Tensor) and not (current.is_cpu or current.is_meta):
            return torch.empty(saved.shape, dtype=saved.dtype, device=current.device)
        return saved
    if isinstance(current, Mapping) and hasattr(current, "_metadata"):  # A module's, inside.
        return _for_module(current, saved, place)
    if isinstance(current, Mapping) and isinstance(saved, dict):
        items = {key: _for_anything(current.get(key), saved[key], (*place, key)) for key in saved}
        return refill(saved, items)
    is_sequence = type(saved) in (list, tuple, deque) or is_named_tuple(saved)
    if isinstance(current, list | tuple | deque) and is_sequence:
        pairs = enumerate(zip([*current, *[None] * len(saved)], saved, strict=False))
        return refilled(saved, [_for_anything(now, then, (*place, i)) for i, (now, then) in pairs])
    if isinstance(current, PerProcess) and isinstance(saved, PerProcess):
        return dataclasses.replace(saved, value=_for_anything(current.value, saved.value, place))
    return saved


class SavedGenerator:
    """Gives one of the user's generators a `state_dict`. It resumes as the global ones do."""

    def __init__(self, generator: Generator, rank: int) -> None:
        self._generator = generator
        self._rank = rank

    def state_dict(self) -> dict[str, Any]:
        generator = self._generator
        state: Any
        if isinstance(generator, torch.Generator):
            kind, state = f"torch {generator.device.type}", generator.get_state().numpy()
        elif isinstance(generator, random.Random):
            kind, state = "python", generator.getstate()
        elif isinstance(generator, np.random.Generator):
            state = generator.bit_generator.state
            kind = f"numpy {state['bit_generator']}"
        else:
            state = generator.get_state(legacy=False)
            kind = f"numpy legacy {state['bit_generator']}"
        return {"generator": kind, "state": PerProcess(state, alike=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generator, states = self._generator, state["state"].saved
        own = states[self._rank % len(states)]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.from_numpy(own))
        elif isinstance(generator, random.Random):
            generator.setstate(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = own
        else:
            generator.set_state(own)

    def _plan_load(self, saved: Any) -> Any:
        then = saved.get("generator") if isinstance(saved, dict) else None
        if then != (now := self.state_dict()["generator"]):
            raise ValueError(f"The generator is of the kind {now!r}, but was saved as {then!r}.")
        return saved
