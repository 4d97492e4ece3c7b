"""Loading: take a whole checkpoint, check that it fits, read its tensors, hand them over."""

import contextlib
import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline._torch.compile import plain_key
from paceline.checkpoint.agreement import together
from paceline.checkpoint.choosing import ATTEMPTS, Spoiled, always_replaced, choose, read_together
from paceline.checkpoint.format.manifest import Damaged
from paceline.checkpoint.format.reader import Reader, StoredTensor
from paceline.checkpoint.format.tensors import held, identity, is_sharded
from paceline.checkpoint.format.values import (
    Place,
    dtype_name,
    is_named_tuple,
    refuse_absent,
    spell,
)
from paceline.checkpoint.frozen import check_frozen
from paceline.checkpoint.objects import (
    Stateful,
    load_into,
    place_of_weights,
    plan_load,
    refilled,
    weights_of,
)
from paceline.checkpoint.skipping import Skip, notice_of_replaced, parts_of
from paceline.checkpoint.storage import Storage
from paceline.documents import shortened
from paceline.group import Communicator, PerProcess
from paceline.tensors.nested import listed, refill
from paceline.tensors.rng import set_global_rng_state
from paceline.tensors.sharded import ShardedValue
from paceline.urls import Location

_SHOWN = 6
_WHAT = "Checkpoints.load"


def restore(
    comm: Communicator,
    storage: Storage,
    wanted: int | None,
    objects: Mapping[str, Stateful],
    skip: Skip,
    device: torch.device,
    damaged: set[int],
) -> tuple[int, Reader] | None:
    """Load a step, or the newest whole one. It adds the steps that it finds damaged to `damaged`.

    In an object store, a fault shows only as the bytes arrive, and then it chooses again.
    """
    spoiled: dict[int, str] = {}
    removals, overwritten_by = 0, None
    while removals < ATTEMPTS:
        with _warning_of(overwritten_by):
            choice = choose(comm, storage, wanted, spoiled)
            damaged.update(choice.damaged)
            for notice in choice.notices() if comm.rank == 0 else ():
                warnings.warn(notice, stacklevel=3)
            if choice.found is None and removals:
                raise FileNotFoundError(f"{storage.folder} was emptied while it was being read.")
            if choice.found is None:
                return None
            step, reader = choice.found[1].step, Reader(*choice.found, comm.rank, comm.size)
            try:
                read_together(comm, storage, partial(getattr, reader, "names"))
                load = Load(reader, objects, skip)
                load.check_frozen(comm)
                read_together(comm, storage, partial(_plan, load, comm.rank == 0))
                overwritten_by = reader.folder
                read_together(comm, storage, load.read)
            except Spoiled as fault:
                reader.close()
                removals += fault.damage is None
                spoiled |= {step: fault.damage} if fault.damage else {}
                continue
        together(comm, _WHAT, partial(load.hand_over, device))
        return step, reader
    with _warning_of(overwritten_by):
        raise always_replaced(storage.folder)


def _plan(load: "Load", is_main: bool) -> None:
    load.plan()
    if is_main and (notice := load.notice()):
        warnings.warn(notice, stacklevel=7)


@contextlib.contextmanager
def _warning_of(overwritten_by: Location | None) -> Iterator[None]:
    """A script may take a ValueError to mean that nothing has changed, and train on."""
    try:
        yield
    except (ValueError, OSError) as error:
        if overwritten_by is None:
            raise
        raise RuntimeError(
            f"{error}\nThe weights now hold a part of {overwritten_by}, so do not train on."
        ) from error


class Load:
    def __init__(self, reader: Reader, objects: Mapping[str, Stateful], skip: Skip) -> None:
        self._reader = reader
        self._objects = {name: obj for name, obj in objects.items() if name not in skip.names}
        self._skip = skip
        self._left_out = reader.notes("frozen")
        self._kept: set[Place] = set()  # Of those weights, which stay as they are.
        self._trees: dict[str, Any] = {}
        self._at: dict[Place, StoredTensor] = {}
        self._new: dict[StoredTensor, Tensor] = {}
        self._fills: dict[Hashable, tuple[StoredTensor, ShardedValue, Place, object]] = {}
        self._misfits: list[str] = []

    def check_frozen(self, comm: Communicator) -> None:
        """Every process calls it, before `plan`."""
        with self._explaining():
            for name in [name for name in self._objects if name in self._left_out]:
                if (weights := weights_of(self._objects[name])) is None:
                    raise ValueError(
                        f"It leaves out frozen weights of {name!r}, so that must be an Engine or "
                        "a module that has them."
                    )
                check_frozen(comm, _WHAT, self._left_out[name], weights.state, weights.unfilled)

    def plan(self) -> None:
        """Changes nothing, and raises ValueError where the checkpoint does not fit."""
        with self._explaining():
            if missing := [name for name in self._objects if name not in self._reader.names]:
                raise ValueError(
                    f"It holds {listed(self._reader.names)}, but not {listed(missing)}. "
                    "To load a part of it, give Checkpoints only those names, or skip the others."
                )
            for name in self._objects:
                saved = self._reader.tree(name)
                _map_tensors(saved, (name,), self._note)
                planned = self._planned(name, self._with_frozen(name, saved))
                refuse_absent(planned, (name,))
                self._trees[name] = _map_tensors(planned, (name,), self._aim)
            if more := self._misfits[_SHOWN:]:
                self._misfits[_SHOWN:] = [f"{len(more)} more tensors differ."]
            if self._misfits:
                raise ValueError("\n".join(self._misfits))
        self._random = self._reader.random_state()

    def notice(self) -> str | None:
        """After `plan`: a warning, where saved settings will replace the script's."""
        return notice_of_replaced(self._objects, self._trees, self._skip)

    @torch.no_grad()
    def read(self) -> None:
        self._reader.fill_all((stored, one.shards) for stored, one, _, _ in self._fills.values())
        self._reader.close()

    def hand_over(self, device: torch.device) -> None:
        self._fills.clear()
        self._new.clear()
        for name, obj in self._objects.items():
            load_into(obj, self._trees.pop(name))
        set_global_rng_state(self._random, device)  # Last, since loading may draw from them.

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Damaged:
            raise
        except ValueError as error:
            self._reader.close()
            message = shortened(f"{self._reader.folder} does not fit this run. {error}", 4000)
            raise ValueError(message) from error

    def _planned(self, name: str, saved: Any) -> Any:
        """An error names the `skip` that would get past it, if there is one."""
        obj, skipped = self._objects[name], self._skip.parts[name]
        try:
            return plan_load(name, obj, saved, skipped)
        except ValueError as error:
            for part in [part for part in parts_of(obj) if part not in skipped]:
                try:
                    plan_load(name, obj, saved, skipped | {part})
                except ValueError:
                    continue
                skip = self._skip.spelled(f"{name}.{part}")
                fix = f"To keep the script's {part}, load with skip={skip}."
                raise ValueError(f"{error}\n{fix}") from None
            raise

    def _with_frozen(self, name: str, saved: Any) -> Any:
        """The live weights stand in for those that the save left out."""
        obj = self._objects[name]
        if name not in self._left_out or (weights := weights_of(obj)) is None:
            return saved
        place, live = place_of_weights(obj), {k: weights.state[k] for k in self._left_out[name]}
        self._kept |= {(name, *place, key) for key in live}
        return saved | ({place[0]: saved.get(place[0], {}) | live} if place else live)

    def _note(self, placeholder: Tensor | ShardedValue, place: Place) -> Any:
        if stored := self._reader.stored(placeholder):
            self._at[tuple(map(plain_key, place))] = stored
        return placeholder

    def _aim(self, target: Tensor | ShardedValue, place: Place) -> Any:
        """Arrange for a tensor of the planned tree to be filled, and return what stands there."""
        if tuple(map(plain_key, place)) in self._kept:
            return target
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
