"""The settings of optimizers and schedulers, where a restarted script's differ from the run's.

A run changes its own settings as it goes. So a checkpoint also holds those that it started from,
and it is those that a script's are compared with.
"""

import copy
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from paceline._torch.optim import mark_stepped
from paceline.engine.thawing import BY_GROUP
from paceline.optim.state import check_kept_state, hyperparameters

# Of torch's schedulers: how far they have come.
_PROGRESS = ("last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial")


@dataclass(frozen=True)
class Snapshot:
    groups: list[list[dict[str, Any]]]  # For each optimizer.
    schedulers: list[Any]


class Settings:
    """`updates`, in each method, is how often the live schedulers have been stepped."""

    def __init__(self, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._loaded_at: int | None = None
        self.note_start(0)

    def note_start(self, updates: int) -> None:
        """Call wherever the script may be about to load."""
        if not updates and self._loaded_at is None:
            self._script = self._snapshot()
            self._own = self._named(self._script)
            self._start: dict[str, Any] | None = self._own  # Of the settings now in force.

    def state_dict(self, updates: int) -> dict[str, Any]:
        return {"updates": updates, "start": self._start and dict(self._start)}

    def replaced(self, saved: dict[str, Any]) -> list[str]:
        """A line for each of the script's settings that loading `saved` would replace."""
        lines = self._other_values(saved)
        for number, pair in enumerate(zip(self._schedulers, saved["schedulers"], strict=True)):
            lines += _other_functions(f"scheduler {number}", *pair)
        return lines

    def loaded(self, saved: dict[str, Any]) -> None:
        """The saved settings are in force."""
        start = saved.get("settings", {}).get("start")
        self._start = start or (None if self._other_values(saved) else self._own)
        self._loaded_at = saved_updates(saved)

    def plan(self, saved: dict[str, Any], updates: int) -> Snapshot:
        """The script's settings as they would be at the saved step. It changes nothing."""
        live, wanted = self._snapshot(), saved_updates(saved)
        is_untouched = not updates and self._loaded_at is None
        has_trained = updates != (self._loaded_at or 0)
        start = live if is_untouched or (has_trained and not self._schedulers) else self._script
        rows = zip(self._optimizers, start.groups, saved["optimizers"], strict=True)
        for optimizer, groups, state in rows:
            if not len(groups) == len(optimizer.param_groups) == len(state["param_groups"]):
                raise ValueError(
                    f"The saved optimizer has {len(state['param_groups'])} parameter groups, and "
                    f"the script began with settings for {len(groups)}. For its settings to "
                    "stand, it must add the run's groups before its first load()."
                )
            check_kept_state(groups, state)
        try:
            if has_trained and self._schedulers and not self._leads_to(start, updates, live):
                raise ValueError(
                    "The script has changed its rates or schedulers in mid-run, so they cannot be "
                    "wound back to the saved step. Load them too, and change them after load()."
                )
            return self._advanced(start, wanted)
        finally:
            self._restore(live)

    def keep(self, planned: Snapshot, updates: int) -> None:
        """The script's settings are in force, as `plan` gave them."""
        self._restore(planned)
        self._start, self._loaded_at = self._own, updates

    def _leads_to(self, start: Snapshot, updates: int, live: Snapshot) -> bool:
        return self._named(self._advanced(start, updates)) == self._named(live)

    def _advanced(self, start: Snapshot, updates: int) -> Snapshot:
        """One step at a time, as most schedulers work from the last rate."""
        self._restore(start)
        for optimizer in self._optimizers:
            mark_stepped(optimizer)
        for done in range(updates if self._schedulers else 0):
            for scheduler in self._schedulers:
                try:
                    scheduler.step()
                except (ValueError, LookupError, ArithmeticError) as error:
                    raise ValueError(
                        f"The run has made {updates} updates, but the script's "
                        f"{type(scheduler).__name__} fails after {done}: {error}. A schedule "
                        "counts from the start of the run, so make it longer."
                    ) from error
        return self._snapshot()

    def _snapshot(self) -> Snapshot:
        groups = [list(map(hyperparameters, one.param_groups)) for one in self._optimizers]
        return Snapshot(_copied(groups), [_copied(one.state_dict()) for one in self._schedulers])

    def _restore(self, snapshot: Snapshot) -> None:
        for scheduler, state in zip(self._schedulers, snapshot.schedulers, strict=True):
            scheduler.load_state_dict(_copied(state))
        for optimizer, groups in zip(self._optimizers, snapshot.groups, strict=True):
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                for name in hyperparameters(group).keys() - settings.keys():
                    del group[name]
                group.update(_copied(settings))

    def _other_values(self, saved: dict[str, Any]) -> list[str]:
        groups = [list(map(hyperparameters, one["param_groups"])) for one in saved["optimizers"]]
        reached = dict(_values(Snapshot(groups, saved["schedulers"])))
        if (start := saved.get("settings", {}).get("start")) is None:
            # The first release saved no start. These are the ones that stepping leaves alone.
            fixed = {"initial_lr", "_milestones", *_arguments(self._schedulers)}
            start = {name: v for name, v in reached.items() if name.split()[-1] in fixed}
        differing = [
            name
            for name, value in self._own.items()
            if start.get(name, value) != value and (name not in reached or reached[name] != value)
        ]
        if rates := [name for name in differing if name.endswith(" initial_lr")]:
            derived = {name.replace(" initial_lr", " lr") for name in rates}
            differing = [n for n in differing if n not in derived and " base_lrs " not in n]
        return [f"{name}: saved {start[name]}, script {self._own[name]}" for name in differing]

    def _named(self, snapshot: Snapshot) -> dict[str, Any]:
        kinds = {
            f"scheduler {number}": type(one).__name__
            for number, one in enumerate(self._schedulers)
            if type(one).__module__.startswith("torch.")  # A user may rename their own.
        }
        return kinds | dict(_values(snapshot))


def saved_updates(saved: dict[str, Any]) -> int:
    """The first release did not count them, but its schedulers did."""
    if "settings" in saved:
        return int(saved["settings"]["updates"])
    counts = (one.get("last_epoch") for one in saved["schedulers"] if isinstance(one, dict))
    return next((n for n in counts if isinstance(n, int)), int(saved["draws"]["backward_calls"]))


def _values(snapshot: Snapshot) -> Iterator[tuple[str, Any]]:
    for number, groups in enumerate(snapshot.groups):
        for index, group in enumerate(groups):
            yield from _flat(f"optimizer {number} group {index}", group)
    for number, state in enumerate(snapshot.schedulers):
        yield from _flat(f"scheduler {number} state", state)


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Lists by group go item by item, since a run may lengthen them."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for key in [key for key in value if key not in _PROGRESS]:
            yield from _flat(f"{name.removesuffix(' state')} {key}", value[key])
    elif isinstance(value, list) and (
        name.endswith(BY_GROUP) or any(isinstance(item, dict) for item in value)
    ):
        for index, item in enumerate(value):
            yield from _flat(f"{name} {index}", item)
    elif (plain := _plain(value)) is not ...:
        yield name, plain


def _plain(value: Any) -> Any:
    """As JSON would have it, or `...` where it cannot be compared."""
    if isinstance(value, dict):  # MultiStepLR's milestones.
        value = sorted(value.items(), key=repr)
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return ... if ... in items else items
    if getattr(value, "shape", None) in ((), (1,)) and not getattr(value, "is_meta", False):
        value = value.item()
    is_plain = value is None or type(value) in (bool, int, float, str)
    return value if is_plain and value == value else ...


def _arguments(schedulers: list[Any]) -> Iterator[str]:
    for scheduler in schedulers:
        if type(scheduler).__module__.startswith("torch."):
            yield from inspect.signature(type(scheduler)).parameters
        yield from _arguments(getattr(scheduler, "_schedulers", []))


def _other_functions(name: str, scheduler: Any, saved: Any) -> Iterator[str]:
    """LambdaLR's functions are not saved, but the last rate that each gave is."""
    if not isinstance(saved, dict):
        return
    inner = zip(getattr(scheduler, "_schedulers", ()), saved.get("_schedulers", ()), strict=False)
    for index, pair in enumerate(inner):
        yield from _other_functions(f"{name} _schedulers {index}", *pair)
    is_plain = getattr(type(scheduler), "get_lr", None) is LambdaLR.get_lr
    if not is_plain or "lr_lambdas" not in saved or (step := saved["last_epoch"]) < 0:
        return
    stored = saved["lr_lambdas"], saved["base_lrs"], saved["_last_lr"]
    rows = zip(scheduler.lr_lambdas, scheduler.base_lrs, *stored, strict=False)
    for index, (function, own_base, attributes, base, rate) in enumerate(rows):
        if attributes or isinstance(rate, Tensor):  # An object's attributes are compared instead.
            continue
        try:
            factor = float(function(step))
        except (ValueError, LookupError, ArithmeticError):  # It does not reach that far.
            factor = math.nan
        # The run may have changed its base rate since the scheduler's last step.
        if not any(math.isclose(one * factor, rate, rel_tol=1e-9) for one in (base, own_base)):
            yield (
                f"{name} lr_lambdas {index}, as the rate after {step} updates: saved {rate:g}, "
                f"script {own_base * factor:g} (later rates follow the script's function)"
            )


def _copied(value: Any) -> Any:
    """Not `deepcopy`, since a scheduler's state may refer to anything, even the model."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _copied(item)
        return copied
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
