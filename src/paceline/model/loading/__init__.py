"""Filling a model from safetensors files or a checkpoint. Each process reads only its own parts."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from paceline._torch.compile import plain_keys
from paceline.documents import shortened
from paceline.group import Communicator
from paceline.group.shared_files import Unseen, await_on_all
from paceline.model.loading.files import WeightEntry, is_checkpoint, stored_tensors
from paceline.model.loading.naming import sources_by_key
from paceline.tensors.nested import listed
from paceline.tensors.sharded import ShardedValue, fill, parts_of
from paceline.urls import Location, location_of

T = TypeVar("T")
Targets = Mapping[str, Tensor | ShardedValue]


class Unmatched(NamedTuple):
    """The model's keys that the files lack, and the files' keys that the model lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(
    comm: Communicator,
    model: nn.Module,
    state: dict[str, Any],
    path: str | os.PathLike[str],
    strict: bool,
    name: str | None,
    unfilled: set[str],
) -> Unmatched:
    """Fill the live tensors in `state`. If the files fit on one process only, none changes."""
    targets = {
        key: value for key, value in state.items() if isinstance(value, Tensor | ShardedValue)
    }
    place = location_of(path) if isinstance(path, str | os.PathLike) else None
    if isinstance(place, Path) and comm.node.size < comm.size:
        with contextlib.suppress(Unseen):  # The main process may just have written it.
            await_on_all(comm, "load_weights", place)
    looked = _on_all(comm, "load_weights", lambda: comm.rank == 0 and is_checkpoint(path))
    if place is None or not comm.broadcast("load_weights", looked):
        if name is not None:
            raise ValueError(
                f"name={name!r}, but {place or path} is not a checkpoint. Leave name out."
            )
        return _load(
            comm, targets, lambda: _plan(model, targets, stored_tensors(path), place, strict)
        )
    # Imported late, since training does not need checkpoints.
    from paceline.model.loading.checkpoints import StoredModel

    with contextlib.closing(StoredModel(comm, place, name)) as stored:
        present = stored.left_out if strict else ()
        if present:
            stored.check_left_out(targets, unfilled)
        return _load(
            comm, targets, lambda: _plan(model, targets, stored.entries(), place, strict, present)
        )


def _load(
    comm: Communicator,
    targets: Targets,
    plan: Callable[[], tuple[dict[str, WeightEntry], Unmatched]],
) -> Unmatched:
    sources, unmatched = _on_all(comm, "load_weights", plan)

    def read() -> None:
        for key, source in sources.items():
            if source.fill is None:
                fill(targets[key], source.read())
            else:
                source.fill(targets[key])

    _on_all(comm, "the end of load_weights", read)  # The files may then be replaced.
    return unmatched


def _on_all(comm: Communicator, what: str, work: Callable[[], T]) -> T:
    """This process's result, once the work has succeeded on every process."""
    fault: Exception | None = None
    try:
        result = work()
    except (OSError, ValueError, TypeError, ImportError) as error:
        message = shortened(str(error), 4000)  # It may repeat a file's keys.
        fault = error if message == str(error) else type(error)(message)
    faults = comm.all_gather(what, fault and (type(fault), str(fault)))
    if fault is not None:
        raise fault
    for rank, found in zip(comm.ranks, faults, strict=True):
        if found:
            raise found[0](f"On process {rank}: {found[1]}")
    return result


def _plan(
    model: nn.Module,
    targets: Targets,
    entries: dict[str, WeightEntry],
    path: Location | None,
    strict: bool,
    present: Collection[str] = (),
) -> tuple[dict[str, WeightEntry], Unmatched]:
    """`present`: the keys that the model is known to hold already."""
    stored = plain_keys(entries)
    sources, unexpected = sources_by_key(model, list(targets), stored)
    if not sources:
        raise ValueError(
            f"{path} holds none of this model's weights. It has {listed(stored, str)}, "
            f"and the model has {listed(targets, str)}."
        )
    if misfits := [line for key in sources if (line := _misfit(key, sources[key], targets[key]))]:
        what = listed(misfits, str)
        raise ValueError(
            f"{path} does not fit this model: {what}. Build the model as it was saved."
        )
    missing = []
    for keys in _ties(model, targets):
        first, *others = [key for key in keys if key in sources] or [""]
        missing += [] if first else [key for key in keys if key not in present]
        for other in others:
            if not _agree(targets[first], sources[first], sources.pop(other)):
                raise ValueError(
                    f"{first} and {other} are one tensor in this model, but differ in {path}. "
                    "Build the model without tying them."
                )
    if strict and (missing or unexpected):
        lines = [f"\n  missing there: {listed(missing, str)}"] * bool(missing)
        lines += [f"\n  not in the model: {listed(unexpected, str)}"] * bool(unexpected)
        raise ValueError(
            f"{path} does not have this model's keys.{''.join(lines)}\n"
            "Build the model as it was saved, or pass strict=False to load what matches."
        )
    return sources, Unmatched(missing, unexpected)


def _misfit(key: str, source: WeightEntry, target: Tensor | ShardedValue) -> str | None:
    if source.shape != tuple(target.shape):
        return f"{key} is {source.shape} there and {tuple(target.shape)} here"
    # A cast would take quantised numbers without their scales, or drop fractions.
    kinds = {(d.is_floating_point, d.is_complex) for d in (source.dtype, target.dtype)}
    quantised = source.dtype.is_floating_point and source.dtype.itemsize == 1
    if len(kinds) > 1 or (quantised and source.dtype != target.dtype):
        return f"{key} is {source.dtype} there and {target.dtype} here"
    return None


def _ties(model: nn.Module, targets: Targets) -> list[list[str]]:
    """The keys, grouped by the tensor that they name."""
    live = dict(model.named_parameters(remove_duplicate=False))
    live |= dict(model.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    live = plain_keys(live)
    groups: dict[int, list[str]] = {}
    for key, target in targets.items():
        groups.setdefault(id(live.get(key, target)), []).append(key)
    return list(groups.values())


def _agree(target: Tensor | ShardedValue, one: WeightEntry, other: WeightEntry) -> bool:
    if one is other:
        return True
    first, second = one.read(), other.read()
    return all(torch.equal(first[place], second[place]) for _, place in parts_of(target))
