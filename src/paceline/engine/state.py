"""An engine's state as one tree, the same under every strategy."""

from dataclasses import dataclass
from typing import Any

from paceline.engine.rng_tracker import RNGTracker
from paceline.engine.step import TrainStep
from paceline.engine.step_work import StepWork
from paceline.engine.thawing import Thawing
from paceline.optim.state import regrouped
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
            **platform,
        }

    def plan(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved = without_compile_marks(saved)
        current = self._fitting_model(saved)
        model = {key: _or_saved(current[key], value) for key, value in saved["model"].items()}
        if not self.backend.optimizers:
            return {"model": model, "draws": saved["draws"]}
        with regrouped(self.thawing.members(saved)):
            optimizers = self.backend.state.plan_optimizer_states(saved["optimizers"])
        return saved | {"model": model, "optimizers": optimizers} | self.step_work.plan(saved)

    def load(self, state: dict[str, Any]) -> None:
        state = without_compile_marks(state)
        self._fitting_model(state)
        if self.backend.optimizers:
            if self.backend.bitwise and "bitwise" in state and self.backend.axes.world.rank == 0:
                warn_of_other_platform(state["bitwise"], self.backend.device)
            self.thawing.load_groups(state)
            self.backend.state.load_optimizer_states(state["optimizers"])
            self.thawing.load_schedulers(state)
            self.step_work.load(state)
            self.train_step.expected_weight = state["loss_scale"]["unit"]
            if self.loss_scale is not None and "scale" in state["loss_scale"]:
                self.loss_scale.load_state_dict(state["loss_scale"])
        self.backend.state.load_model_state(state["model"])
        self.rng.load_state_dict(state["draws"])

    def _fitting_model(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The model's live state. Raises where `saved` does not fit this engine."""
        if not {"model", "draws"} <= saved.keys():
            raise ValueError(
                f"A state with the keys {list(saved)[:_MOST_LINES]} was not saved from an Engine. "
                "For plain weights, use load_weights."
            )
        current = self.backend.state.model_state()
        then, now = _shapes(saved["model"]), _shapes(current)
        if self.backend.optimizers:
            for name, here in (
                ("optimizers", self.backend.optimizers),
                ("schedulers", self.schedulers),
            ):
                then[f"number of {name}"], now[f"number of {name}"] = len(saved[name]), len(here)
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
