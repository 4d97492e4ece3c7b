"""What a script changes in mid-run: which parameters are frozen, and the optimizers' groups.

A restarted script sets both up as the run began. So a checkpoint holds that start too. A script
that still has it gets the run's later changes; one that has another start meant it, and keeps it.
"""

import warnings
import weakref
from collections.abc import Iterator
from itertools import chain, takewhile
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.compile import plain_key
from paceline.engine.modes import ModeChanges
from paceline.optim.optimizers import parameters_of
from paceline.optim.state import regroup, saved_groups
from paceline.parallel.backend import Backend
from paceline.tensors.nested import listed

Members = dict[Optimizer, list[list[Tensor]]]

BY_GROUP = ("_lrs", "_momentums", "lr_lambdas")  # How a scheduler's lists by group are named.


class Thawing:
    """Parameters go by their number in the model, which is the same under every strategy."""

    def __init__(self, backend: Backend, schedulers: list[Any]) -> None:
        self._backend = backend
        self._schedulers = schedulers
        self._parameters: list[Tensor] = list(backend.model.parameters())
        self._trained: list[bool] | None = None  # `requires_grad` at the last backward.
        self._has_loaded = self._regrouped = False
        self._unsure: list[int] = []
        self._modes = ModeChanges(backend.model, backend.axes.world.rank == 0)
        self._lengths: list[tuple[Any, str, int]] = []  # Of the schedulers' lists, as loaded.
        self.note_start()

    def note_start(self) -> None:
        """Call wherever the script may be about to load, so that like is compared with like."""
        if self._trained is None and not self._has_loaded:
            self._start: dict[str, Any] = {"frozen": self._frozen(), "groups": self._sizes()}

    def before_backward(self) -> None:
        self._trained = [parameter.requires_grad for parameter in self._parameters]
        self._modes.before_backward()
        self._settle_schedulers()
        if self._unsure:
            unsure, self._unsure = [n for n in self._unsure if not self._trained[n]], []
            self._warn(
                unsure,
                "The loaded checkpoint is too old to say what was frozen. Its run had trained "
                "{names}, which are frozen now. If the script unfroze them in mid-run, do so "
                "again after load().",
            )

    def state_dict(self) -> dict[str, Any]:
        functions = [one.lr_lambdas for one in self._lambda_schedulers()]
        frozen = self._frozen()
        if len(frozen) == len(self._parameters) and self._trained:  # For a while, as to evaluate.
            frozen = [number for number in frozen if not self._trained[number]]
        return {
            "frozen": frozen,
            "start": dict(self._start),
            "modes": self._modes.state_dict(),
            # Functions cannot be saved, but an added group often shares an earlier one's.
            "lambdas": [[some.index(one) for one in some] for some in functions],
        }

    def always_frozen(self) -> set[str]:
        """The keys of the parameters that were frozen at the start, and are now."""
        numbers = set(self._frozen()).intersection(self._start["frozen"])
        frozen = {self._parameters[number] for number in numbers}
        named = self._backend.model.named_parameters(remove_duplicate=False)
        return {plain_key(name) for name, parameter in named if parameter in frozen}

    def members(self, saved: dict[str, Any]) -> Members:
        """The saved groups of each optimizer whose groups the run has changed."""
        self.note_start()
        stepped, found = self._backend.state._stepped(), {}
        pairs = zip(stepped.values(), self._parameters, strict=True)
        frozen = {one for one, parameter in pairs if not parameter.requires_grad}
        for number, optimizer in enumerate(self._backend.optimizers):
            if (groups := saved_groups(stepped, optimizer, saved["optimizers"][number])) is None:
                continue
            if "thawing" in saved:
                began = saved["thawing"]["start"]["groups"][number]
                is_partly_replayed = len(began) < len(optimizer.param_groups) < len(groups)
                fits = began == self._start["groups"][number] or is_partly_replayed
            else:  # The first release saved no start, but what it added is frozen at the start.
                then, now = set(chain(*groups)), set(parameters_of(optimizer))
                fits = now < then <= now | frozen
            if fits:
                found[optimizer] = groups
        return found

    def load_groups(self, saved: dict[str, Any]) -> None:
        """Also what is frozen. The optimizers' state and settings come next."""
        members, stepped = self.members(saved), self._backend.state._stepped()
        own = dict(zip(stepped.values(), self._parameters, strict=True))  # They differ under ZeRO.
        added: list[Tensor] = []
        for optimizer, groups in members.items():
            new = [[own[p] for p in group] for group in groups[len(optimizer.param_groups) :]]
            regroup(optimizer, groups)
            _accept_again(optimizer, new)
            added += chain(*new)
        if "thawing" in saved:
            self._load_frozen(saved["thawing"], self._start)
            self._modes.load_state_dict(saved["thawing"]["modes"])
        else:
            for parameter in added:
                parameter.requires_grad_(True)
            trained = {name for state in saved["optimizers"] for name in state["state"]}
            names = list(stepped)
            self._unsure = [number for number in self._frozen() if names[number] in trained]
        self._has_loaded, self._regrouped = True, bool(members)

    def _load_frozen(self, saved: dict[str, Any], start: dict[str, Any]) -> None:
        frozen, began = set(saved["frozen"]), set(saved["start"]["frozen"])
        now, changed = set(self._frozen()), frozen ^ began
        if self._trained is not None:  # Going back. What was set since the last step is meant.
            was = {number for number, trains in enumerate(self._trained) if not trains}
            restored = (now ^ frozen) - (now ^ was) if set(start["frozen"]) == began else set()
        elif now ^ began <= changed or (self._has_loaded and set(start["frozen"]) == began):
            restored, start = now ^ frozen, saved["start"]
        else:
            restored = set()
            self._warn(
                sorted(changed & (now ^ frozen)),
                "This script freezes other parameters than the saved run began with, so its own "
                "choice stands. That run had frozen or unfrozen {names} on its way, which is not "
                "restored. Set their requires_grad before load().",
            )
        for number in restored:
            self._parameters[number].requires_grad_(number not in frozen)
        self._start = start | {"groups": saved["start"]["groups"]}
        if self._trained is not None:
            self._trained = [trains != (n in restored) for n, trains in enumerate(self._trained)]

    def load_schedulers(self, saved: dict[str, Any]) -> None:
        regrouped = self._regrouped
        shares = saved["thawing"]["lambdas"] if regrouped and "thawing" in saved else []
        for scheduler, shared in zip(self._lambda_schedulers(), shares, strict=False):
            functions = scheduler.lr_lambdas
            del functions[len(shared) :]
            for first in shared[len(functions) :]:
                functions.append(functions[first] if first < len(functions) else SimpleNamespace())
        for scheduler, state in zip(self._schedulers, saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        self._lengths = []
        for scheduler in _within(self._schedulers) if regrouped else ():
            count = len(scheduler.optimizer.param_groups) if hasattr(scheduler, "optimizer") else 0
            for name, values in vars(scheduler).items():
                if name.endswith(BY_GROUP) and count and isinstance(values, list):
                    self._lengths.append((scheduler, name, count))
        for scheduler in self._lambda_schedulers():
            scheduler.lr_lambdas[:] = takewhile(callable, scheduler.lr_lambdas)

    def _settle_schedulers(self) -> None:
        """A script that adds a restored group again may lengthen its schedulers' lists again."""
        for scheduler, name, loaded in self._lengths:
            values = getattr(scheduler, name)
            if name == "lr_lambdas" and len(values) < loaded:
                raise ValueError(
                    "The saved run had added a parameter group with a schedule of its own: its "
                    f"scheduler had {loaded} lr_lambdas, and this one has {len(values)}. Functions "
                    "cannot be saved, so append it to scheduler.lr_lambdas again after load()."
                )
            extra = max(0, len(values) - len(scheduler.optimizer.param_groups))
            del values[loaded : loaded + extra]

    def _lambda_schedulers(self) -> list[Any]:
        found = _within(self._schedulers)
        return [one for one in found if isinstance(getattr(one, "lr_lambdas", None), list)]

    def _frozen(self) -> list[int]:
        return [number for number, p in enumerate(self._parameters) if not p.requires_grad]

    def _sizes(self) -> list[list[int]]:
        optimizers = self._backend.optimizers
        return [[len(group["params"]) for group in one.param_groups] for one in optimizers]

    def _warn(self, numbers: list[int], text: str) -> None:
        if numbers and self._backend.axes.world.rank == 0:
            names = [name for name, _ in self._backend.model.named_parameters()]
            warnings.warn(text.format(names=listed([names[n] for n in numbers], str)), stacklevel=4)


def _within(schedulers: list[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _within(getattr(scheduler, "_schedulers", []))


def _accept_again(optimizer: Optimizer, restored: list[list[Tensor]]) -> None:
    """torch would refuse a script that adds these groups itself, unaware that the load has."""
    expected, owner = [set(group) for group in restored], weakref.ref(optimizer)

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if not isinstance(given, Tensor | set):
            param_group["params"] = given = list(given)
        listing = [given] if isinstance(given, Tensor) else given
        parameters = {one[1] if isinstance(one, tuple) else one for one in listing}
        if parameters in expected:
            expected.remove(parameters)
        elif (alive := owner()) is not None:
            type(alive).add_param_group(alive, param_group)

    vars(optimizer)["add_param_group"] = add_param_group
