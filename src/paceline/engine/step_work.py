"""What an engine has done in the step that is out, for a save that comes before the step's end.

Such a step is given again on resume, and its `backward` calls run again. What the saved state
already holds of them is put back afterwards: the buffers, and a gradient summed over earlier steps.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.data import Step
from paceline.data.progress import SAVE_AT_THE_END, Loops, Progress, call_site, settings_of
from paceline.engine.rng_tracker import RNGTracker
from paceline.optim import gradients
from paceline.parallel.backend import Backend


@dataclass(slots=True)
class _Notes:
    draws: dict[str, Any]  # As the step began.
    calls: int = 0  # Of `backward`, finished.
    accumulates: bool = False  # Whether the first of them found a gradient.
    broke_off: bool = False


class _Calls:
    """It stands apart, so that an optimizer's hook does not keep the engine alive."""

    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        self.is_updating = False
        self.awaits_update = False
        self.updates = 0

    def note(self, *, updates: bool) -> None:
        self.awaits_update = not updates
        if inside := self.loops.inside_steps():
            site = call_site()
            for progress in inside:
                progress.note(site, updates=updates)

    def end_update(self) -> None:
        self.is_updating = False
        self.updates += 1
        self.note(updates=True)

    def after_optimizer(self, is_first: bool, *_: Any) -> None:
        if not self.is_updating:  # The script has stepped the optimizer itself.
            self.updates += is_first
            self.note(updates=True)


class StepWork:
    def __init__(self, backend: Backend, rng: RNGTracker) -> None:
        self._backend = backend
        self._rng = rng
        self._parameters = list(backend.model.parameters())
        self.trains = bool(backend.optimizers)
        self._calls = _Calls(backend.comm.context.attachment(Loops))
        self._held_calls = 0  # Of the repeated step, which the loaded state holds already.
        self._holds_gradient = False
        for number, optimizer in enumerate(backend.optimizers):
            self._calls.loops.optimizers.add(optimizer)
            optimizer.register_step_post_hook(partial(self._calls.after_optimizer, number == 0))

    @property
    def updates(self) -> int:
        """How many the run has made, skipped ones included, as its schedulers count them."""
        return self._calls.updates

    def is_pending(self) -> bool:
        """Whether there is a gradient that no update has used."""
        waits = self.trains and self._calls.awaits_update
        return waits and any(p.grad is not None for p in self._backend.parameters)

    def notes(self) -> list[tuple[Progress, _Notes]]:
        """Call before anything that draws."""
        inside = self._calls.loops.inside_steps()
        for progress in inside:
            if self._rng not in progress.work:
                progress.work[self._rng] = _Notes(self._rng.state_dict())
        return [(progress, progress.work[self._rng]) for progress in inside]

    @contextlib.contextmanager
    def backward(self, step: Any) -> Iterator[str | None]:
        """It gives a warning, where a save has missed this call."""
        notes, is_pending, notice = self.notes(), self.is_pending(), None
        self._drop_repeated(notes)
        for progress, mine in notes:
            mine.accumulates |= is_pending and not mine.calls
            mine.broke_off = True
            if isinstance(step, Step):
                progress.note_step(step._assignment)
            if self.trains and isinstance(step, Step) and step.index == progress.step:
                notice = progress.take_missed_by_save() or notice
        with self._repeating() if self._held_calls else contextlib.nullcontext():
            yield notice
        for _, mine in notes:
            mine.calls, mine.broke_off = mine.calls + 1, False
        self._drop_repeated(notes)
        self._calls.note(updates=False)

    @contextlib.contextmanager
    def update(self) -> Iterator[str | None]:
        missed = [one.take_missed_by_save() for one, mine in self.notes() if mine.calls]
        self._calls.is_updating = True
        try:
            yield next(filter(None, missed), None)
        except Exception:  # Not an interrupt, which may come between two parameters.
            self._calls.end_update()
            raise
        self._calls.end_update()

    def add_to(self, state: dict[str, Any], again: Progress | None, has_others: bool) -> str | None:
        """For a save, to the engine's state. `again`: that step is repeated. Gives a warning."""
        notice = _INTERRUPTED_UPDATE if self._calls.is_updating else None
        keeps_gradient = self.is_pending()
        if again is None:
            if self._held_calls:  # Loaded, and not begun.
                state["begun"] = {"calls": self._held_calls, "gradient": self._holds_gradient}
        else:
            mine = again.work.get(self._rng) or _Notes(self._rng.state_dict())
            held = self._held_calls if again.repeats else 0
            if calls := max(mine.calls, held):
                keeps_gradient &= self._holds_gradient if held else mine.accumulates
                state["begun"] = {"calls": calls, "gradient": keeps_gradient}
            state["draws"] = mine.draws
            has_changed = self._rewind_settings(state["optimizers"], again)
            if mine.broke_off and self._has_running_statistics():
                notice = _INTERRUPTED_BACKWARD
            elif has_others and (mine.calls or has_changed):
                notice = notice or _REPEATED_BODY.format(step=again.step)
        if keeps_gradient:
            state["gradients"] = self.gradients()
        return notice

    def _rewind_settings(self, states: list[dict[str, Any]], again: Progress) -> bool:
        """The repeated step makes its changes again, such as a decay of the learning rate."""
        has_changed = False
        for optimizer, state in zip(self._backend.optimizers, states, strict=True):
            pairs = zip(state["param_groups"], again.settings.get(optimizer, ()), strict=False)
            for group, earlier in pairs:
                has_changed |= settings_of(group) != earlier
                group.update(earlier)
        return has_changed

    def plan(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Tensors to fill with a saved gradient."""
        holders = self._holders()
        planned: dict[int, Any] = {}
        for number, gradient in saved.get("gradients", {}).items():
            local, part = holders[number]
            if isinstance(gradient, dict):
                planned[number] = gradient
            else:
                empty = torch.empty_like(local, requires_grad=False)
                planned[number] = empty if part is None else part.sharded(empty)
        return {"gradients": planned} if planned else {}

    @torch.no_grad()
    def load(self, state: dict[str, Any], updates: int) -> None:
        self._calls.updates = updates
        begun = state.get("begun", {"calls": 0, "gradient": False})
        self._held_calls, self._holds_gradient = begun["calls"], begun["gradient"]
        self._calls.is_updating = False
        if "gradients" not in state and "begun" not in state:
            return
        self._backend.clear_gradients()
        holders = self._holders()
        for number, gradient in state.get("gradients", {}).items():
            local, part = holders[number]
            if isinstance(gradient, dict):
                parts = gradient["indices"], gradient["values"], local.shape
                gradient = torch.sparse_coo_tensor(*parts, check_invariants=True).to(local)
            elif part is not None:
                filled, gradient = gradient, torch.empty_like(local)
                for (_, ours), (_, saved) in zip(
                    part.sharded(gradient).shards, filled.shards, strict=True
                ):
                    ours.copy_(saved)
            local.grad = gradient
        self._calls.awaits_update = "gradients" in state

    def _drop_repeated(self, notes: list[tuple[Progress, _Notes]]) -> None:
        if not any(one.repeats and mine.calls < self._held_calls for one, mine in notes):
            self._held_calls = 0

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        backend = self._backend
        buffers = {name: one.clone() for name, one in backend.model.named_buffers()}
        held = gradients.set_aside(backend.parameters, copy=True) if self._holds_gradient else None
        try:
            yield
        finally:
            if held is not None:
                backend.clear_gradients()
                gradients.add_back(backend.parameters, held)
            with torch.no_grad():
                for name, buffer in backend.model.named_buffers():
                    was = buffers.get(name, buffer)
                    # An expanded buffer cannot be written to, and has not changed.
                    if was.shape == buffer.shape and not torch.equal(buffer, was):
                        buffer.copy_(was)

    def gradients(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for number, (local, part) in enumerate(self._holders()):
            if (gradient := local.grad) is None:
                continue
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                found[number] = {"indices": gradient.indices(), "values": gradient.values()}
            else:
                found[number] = gradient if part is None else part.sharded(gradient)
        return found

    def _holders(self) -> list[tuple[Tensor, Any]]:
        """For each parameter, the tensor that has its gradient, and which part of it that is."""
        parts = getattr(self._backend.state, "parts", {})
        return [(parts[p].local, parts[p]) if p in parts else (p, None) for p in self._parameters]

    def _has_running_statistics(self) -> bool:
        modules = self._backend.model.modules()
        return any(one.training and getattr(one, "track_running_stats", False) for one in modules)


_STOP = "To stop on a signal between steps, use paceline.Stop."
_INTERRUPTED_UPDATE = (
    "This save comes after an engine.step() that was interrupted, so only some of the weights may "
    f"have been updated. Resume from an earlier checkpoint. {_STOP}"
)
_INTERRUPTED_BACKWARD = (
    "This save comes after a backward that was interrupted. A resumed run repeats the step, and "
    f"BatchNorm's running statistics may count some of its batches twice. {_STOP}"
)
_REPEATED_BODY = (
    "This save comes before the step's update, so a resumed run repeats step {step}. The engine "
    f"counts it once, but your other objects count twice what they have of it. {SAVE_AT_THE_END}"
)
