"""Loading, in three stages: check that everything fits, read the tensors, hand them over."""

import dataclasses
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint import generators
from paceline.checkpoint.format.classes import is_named_tuple
from paceline.checkpoint.format.reader import Reader, StoredTensor
from paceline.checkpoint.format.tensors import held, identity, is_sharded
from paceline.checkpoint.format.values import Place, dtype_name, refuse_absent, spell
from paceline.checkpoint.objects import Stateful, listed, load_into, plain_key, plan_load, refilled
from paceline.group import PerProcess
from paceline.tensors.nested import refill
from paceline.tensors.sharded import ShardedValue

_SHOWN = 6


class Load:
    def __init__(self, reader: Reader, objects: Mapping[str, Stateful]) -> None:
        self._reader = reader
        self._objects = objects
        self._trees: dict[str, Any] = {}
        self._at: dict[Place, StoredTensor] = {}
        self._new: dict[StoredTensor, Tensor] = {}
        self._fills: dict[Hashable, tuple[StoredTensor, ShardedValue, Place, object]] = {}
        self._misfits: list[str] = []

    def plan(self) -> None:
        """Changes nothing, and raises ValueError where the checkpoint does not fit."""
        try:
            if missing := [name for name in self._objects if name not in self._reader.names]:
                raise ValueError(
                    f"It holds {listed(self._reader.names)}, but not {listed(missing)}. "
                    "To load a part of it, give Checkpoints only those names."
                )
            for name, obj in self._objects.items():
                saved = self._reader.tree(name)
                _map_tensors(saved, (name,), self._note)
                planned = plan_load(name, obj, saved)
                refuse_absent(planned, (name,))
                self._trees[name] = _map_tensors(planned, (name,), self._aim)
            if more := self._misfits[_SHOWN:]:
                self._misfits[_SHOWN:] = [f"{len(more)} more tensors differ."]
            if self._misfits:
                raise ValueError("\n".join(self._misfits))
        except ValueError as error:
            raise ValueError(f"{self._reader.folder} does not fit this run. {error}") from error
        self._random = self._reader.random_state()

    @torch.no_grad()
    def read(self) -> None:
        for stored, sharded, _, _ in self._fills.values():
            self._reader.fill(stored, sharded.shards)

    def hand_over(self, device: torch.device) -> None:
        self._fills.clear()
        self._new.clear()
        for name, obj in self._objects.items():
            load_into(obj, self._trees.pop(name))
        generators.restore(self._random, device)  # Last, since loading may draw from them.

    def _note(self, placeholder: Tensor | ShardedValue, place: Place) -> Any:
        if stored := self._reader.stored(placeholder):
            self._at[tuple(map(plain_key, place))] = stored
        return placeholder

    def _aim(self, target: Tensor | ShardedValue, place: Place) -> Any:
        """Arrange for a tensor of the planned tree to be filled, and return what stands there."""
        stored = self._reader.stored(target) or self._at.get(tuple(map(plain_key, place)))
        if stored is None:
            self._misfits.append(
                f"{spell(place)} is a tensor in this run, but not in the checkpoint."
            )
        elif stored.shape != target.shape or not _converts(stored.dtype, target.dtype):
            self._misfits.append(
                f"{spell(place)} is {_described(stored)} in the checkpoint, "
                f"and {_described(target)} in this run."
            )
        else:
            if isinstance(target, Tensor) and target.is_meta and not is_sharded(target):
                if stored not in self._new:
                    self._new[stored] = torch.empty_like(target, device="cpu")
                target = self._new[stored]
            fill = (stored, held(target, place), place, target)
            earlier, _, other, _ = self._fills.setdefault(identity(target), fill)
            if earlier is not stored:
                self._misfits.append(
                    f"{spell(other)} and {spell(place)} are two tensors in the checkpoint, "
                    "but tied in this run."
                )
        return target


def _converts(saved: torch.dtype, live: torch.dtype) -> bool:
    """As `load_state_dict` does, float32 weights go into a bfloat16 model."""
    return saved == live or (saved.is_floating_point and live.is_floating_point)


def _described(tensor: Tensor | ShardedValue | StoredTensor) -> str:
    return f"{dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}"


def _map_tensors(
    tree: Any, place: Place, change: Callable[[Tensor | ShardedValue, Place], Any]
) -> Any:
    if isinstance(tree, Tensor | ShardedValue):
        return change(tree, place)
    if isinstance(tree, dict):
        return refill(tree, {k: _map_tensors(v, (*place, k), change) for k, v in tree.items()})
    if type(tree) in (list, tuple, deque) or is_named_tuple(tree):
        items = [_map_tensors(item, (*place, index), change) for index, item in enumerate(tree)]
        return refilled(tree, items)
    if isinstance(tree, PerProcess):
        return dataclasses.replace(tree, **_map_tensors(vars(tree), place, change))
    return tree
