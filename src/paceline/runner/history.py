"""What a runner saves beside the registered objects."""

import math
import warnings
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

import paceline
from paceline import Group


class Place(NamedTuple):
    """Of a step in the run."""

    number: int
    epoch: int
    ends_epoch: bool


@dataclass
class History:
    """The evaluations so far, and the settings that led to them."""

    latest: dict[str, Any] = field(default_factory=dict)
    best: float | None = None
    since_best: int = 0
    watched: tuple[str | None, str] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    setups: dict[str, str] = field(default_factory=dict)  # As `Changes` takes them.
    skipped: list[str] = field(default_factory=list)
    values: "Values | None" = None
    # The fields of a `Place`: that step's update is made, but its evaluation and saves are not.
    unfinished: tuple[int, int, bool] | None = None

    def watch(self, name: str | None, best_is: str) -> None:
        """A run that is resumed with another measure has no best value yet."""
        if self.watched != (name, best_is):
            self.watched, self.best, self.since_best = (name, best_is), None, 0

    def record(self, values: dict[str, Any], world: Group) -> bool:
        """Take in an evaluation, and tell whether it is the best so far. A NaN never is."""
        self.latest = {k: v for k, v in values.items() if isinstance(v, Real | Tensor)}
        name, best_is = self.watched or (None, "min")
        if name is None:
            return False
        if name not in values:
            raise ValueError(f"best={name!r}, but evaluation gives {list(values)}.")
        value = world.broadcast(float(values[name]))  # So that all decide alike.
        sign = 1 if best_is == "min" else -1
        improved = not math.isnan(value) and (self.best is None or sign * value < sign * self.best)
        self.best, self.since_best = (value, 0) if improved else (self.best, self.since_best + 1)
        return improved

    def state_dict(self) -> dict[str, Any]:
        changed = self.values and self.values.changed()
        return vars(self) | {"values": paceline.PerProcess(changed, alike=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.values is not None and "values" in state:
            self.values.restore(state["values"].saved)
        vars(self).update({"unfinished": None} | state, values=self.values)


class Values:
    """The plain numbers and tensors among a runner's attributes.

    Only those that the run has changed are saved. The restarted script makes the others again,
    which may follow from a setting or from the number of processes.
    """

    def __init__(self, attributes: dict[str, Any], world: Group) -> None:
        self._attributes, self._world = attributes, world
        self._start = self._found()
        self._marks = {name: _mark(value) for name, value in self._start.items()}
        self.keeps_changed = False  # Whether one that the script now starts otherwise stays.

    def changed(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "value": value,
                "start": self._marks.get(name),
                "in_place": isinstance(value, Tensor) and value is self._start.get(name),
                "on_cpu": getattr(value, "is_cpu", True),
            }
            for name, value in self._found().items()
            if name not in self._marks or _mark(value) != self._marks[name]
        }

    @torch.no_grad()
    def restore(self, saved: tuple[dict[str, dict[str, Any]], ...]) -> None:
        world, attributes = self._world, self._attributes
        if len(saved) != world.size and world.is_main:
            marks = [{(name, _mark(one["value"])) for name, one in own.items()} for own in saved]
            if names := sorted({name for own in marks for name, _ in own ^ marks[0]}):
                warnings.warn(
                    f"{names} differed between the {len(saved)} processes that saved them, and "
                    f"cannot be divided among {world.size}. Keep such a count in a metric.",
                    stacklevel=2,
                )
        attributes.update({name: self._start[name] for name in self.changed().keys() & self._start})
        for name, one in saved[world.rank % len(saved)].items():
            value, start = one["value"], self._start.get(name)
            if self.keeps_changed and one["start"] != self._marks.get(name, one["start"]):
                continue
            if one["in_place"] and isinstance(start, Tensor) and start.shape == value.shape:
                start.copy_(value)  # Other objects may hold it too.
            else:
                attributes[name] = value if one["on_cpu"] else value.to(world.device)
        self.keeps_changed = False

    def _found(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._attributes.items()
            if _is_value(value) and name not in ("_counted", "_has_weights")
        }


def _is_value(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout is torch.strided and not (value.is_meta or value.is_quantized)
    return type(value) in (bool, int, float, complex) or isinstance(value, np.number | np.bool_)


def _mark(value: Any) -> str:
    """Equal for equal values."""
    if not isinstance(value, Tensor):
        return repr(value)
    dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
    return f"{value.dtype} {tuple(value.shape)} {xxhash.xxh3_64_hexdigest(raw)}"
