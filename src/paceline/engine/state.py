"""An engine's state as one tree, the same under every strategy."""

from dataclasses import dataclass
from typing import Any

from paceline.engine.rng_tracker import RNGTracker
from paceline.engine.settings import Settings, saved_updates
from paceline.engine.step import TrainStep
from paceline.engine.step_work import StepWork
from paceline.engine.thawing import Thawing
from paceline.optim.state import hyperparameters, progress_of, regrouped
from paceline.optim.update import LossScale
from paceline.parallel.backend import Backend
from paceline.parallel.bitwise import platform_state, warn_of_other_platform
from paceline.parallel.state import without_compile_marks

_MOST_LINES = 8


@dataclass(frozen=True)
class EngineState:
    """An Engine without an optimizer takes the weights alone from a trained one's state."""

    backend: Backend
    schedulers: list[Any]
    train_step: TrainStep
    loss_scale: LossScale | None
    rng: RNGTracker
    thawing: Thawing
    step_work: StepWork
    settings: Settings

    def note_start(self) -> None:
        self.thawing.note_start()
        self.settings.note_start(self.step_work.updates)

    def get(self) -> dict[str, Any]:
        scale = {} if self.loss_scale is None else self.loss_scale.state_dict()
        platform = {"bitwise": platform_state(self.backend.device)} if self.backend.bitwise else {}
        return {
            "model": self.backend.state.model_state(),
            "optimizers": self.backend.state.optimizer_states(),
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
            # The checkpoint format fixes these keys.
            "loss_scale": {"unit": self.train_step.expected_weight, **scale},
            "draws": self.rng.state_dict(),
            "thawing": self.thawing.state_dict(),
            "settings": self.settings.state_dict(self.step_work.updates),
            **platform,
        }

    def plan(self, saved: dict[str, Any], skip: frozenset[str]) -> dict[str, Any]:
        """Under "skipped", the tree tells `load` which parts stay the script's."""
        saved = without_compile_marks(saved)
        current = self._fitting_model(saved, skip)
        model = {key: _or_saved(current[key], value) for key, value in saved["model"].items()}
        if not self._loads_optimizers(skip):
            return {"model": model, "draws": saved["draws"], "skipped": skip}
        if "settings" in skip:
            kept = self.settings.plan(saved, self.step_work.updates)
            counted = {"settings": {"updates": saved_updates(saved), "kept": kept}}
            saved = saved | counted | {"schedulers": [], "skipped": skip}
        with regrouped(self.thawing.members(saved)):
            optimizers = self.backend.state.plan_optimizer_states(saved["optimizers"])
        return saved | {"model": model, "optimizers": optimizers} | self.step_work.plan(saved)

    def replaced_settings(self, planned: dict[str, Any]) -> list[str]:
        return [] if "skipped" in planned else self.settings.replaced(planned)

    def load(self, state: dict[str, Any]) -> None:
        state, skip = without_compile_marks(state), state.get("skipped", frozenset())
        self._fitting_model(state, skip)
        if self._loads_optimizers(skip):
            if self.backend.bitwise and "bitwise" in state and self.backend.axes.world.rank == 0:
                warn_of_other_platform(state["bitwise"], self.backend.device)
            self.thawing.load_groups(state)
            if "settings" in skip:
                self._load_under_own_settings(state)
            else:
                self.backend.state.load_optimizer_states(state["optimizers"])
                self.thawing.load_schedulers(state)
                self.settings.loaded(state)
            self.step_work.load(state, saved_updates(state))
            self.train_step.expected_weight = state["loss_scale"]["unit"]
            if self.loss_scale is not None and "scale" in state["loss_scale"]:
                self.loss_scale.load_state_dict(state["loss_scale"])
        self.backend.state.load_model_state(state["model"])
        self.rng.load_state_dict(state["draws"])

    def _loads_optimizers(self, skip: frozenset[str]) -> bool:
        return bool(self.backend.optimizers) and "optimizer" not in skip

    def _load_under_own_settings(self, state: dict[str, Any]) -> None:
        self.settings.keep(state["settings"]["kept"], saved_updates(state))
        states = []
        for optimizer, saved in zip(self.backend.optimizers, state["optimizers"], strict=True):
            groups = []
            for stored, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
                settings = hyperparameters(stored).keys() - progress_of(optimizer, own, stored)
                kept = {key: value for key, value in stored.items() if key not in settings}
                groups.append(hyperparameters(own) | kept)
            states.append(saved | {"param_groups": groups})
        self.backend.state.load_optimizer_states(states)

    def _fitting_model(self, saved: dict[str, Any], skip: frozenset[str]) -> dict[str, Any]:
        """The model's live state. Raises where `saved` does not fit this engine."""
        if not {"model", "draws"} <= saved.keys():
            raise ValueError(
                f"A state with the keys {list(saved)[:_MOST_LINES]} was not saved from an Engine. "
                "For plain weights, use load_weights."
            )
        current = self.backend.state.model_state()
        then, now = _shapes(saved["model"]), _shapes(current)
        if self._loads_optimizers(skip):
            then["number of optimizers"] = len(saved["optimizers"])
            now["number of optimizers"] = len(self.backend.optimizers)
        if self._loads_optimizers(skip) and "settings" not in skip:
            then["number of schedulers"] = len(saved["schedulers"])
            now["number of schedulers"] = len(self.schedulers)
            pairs = zip(saved["schedulers"], self.schedulers, strict=False)
            for number, (stored, scheduler) in enumerate(pairs):
                # Keys on one side alone come with a new version of torch; on both, another class.
                theirs, ours = _keys(stored), _keys(scheduler.state_dict())
                if theirs - ours and ours - theirs:
                    then[f"scheduler {number}"] = f"one with {sorted(theirs - ours)}"
                    now[f"scheduler {number}"] = f"one with {sorted(ours - theirs)}"
        if differing := [key for key in then | now if then.get(key) != now.get(key)]:
            lines = [
                f"  {key}: saved {then.get(key, 'missing')}, now {now.get(key, 'missing')}"
                for key in differing[:_MOST_LINES]
            ]
            if len(differing) > _MOST_LINES:
                lines.append(f"  and {len(differing) - _MOST_LINES} more")
            fix = (
                "Build the Engine as the run did. One without an optimizer loads the weights alone."
            )
            raise ValueError("\n".join(["The saved state does not fit this Engine.", *lines, fix]))
        return current


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value.shape) if hasattr(value, "shape") else "a value"
        for key, value in state.items()
    }


def _keys(state: Any) -> set[str]:
    return set(map(str, state)) if isinstance(state, dict) else set()


def _or_saved(live: Any, saved: Any) -> Any:
    """Tensors are filled where they are; a module's extra state is handed to it."""
    return live if hasattr(live, "shape") else saved
