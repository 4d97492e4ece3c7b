"""Settings that differ from those of the run in the folder. Each takes effect, or is refused."""

import enum
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from paceline import Checkpoints, Group, tracking

from .history import History

AXES = ("tensor", "context", "pipeline", "expert")
_LIMITS = ("epochs", "max_steps")
_TAKE_EFFECT = (*_LIMITS, "precision", "clip_norm", "bitwise")  # From the saved step on.
_FREE = (  # These have no part in what the run computes.
    *("folder", "strategy", "compile", "log_every", "evaluate_every", "save_every", "unit", "keep"),
    *("best", "best_is", "patience", "trainable_only", "skip"),
    *("checkpoints_url", "save_on_failure"),
    *(f"{axis}_parallel" for axis in AXES),
)


def checkpoints_root(settings: Any) -> str:
    return str(settings.checkpoints_url or settings.folder).rstrip("/")


class Changes:
    """Every process builds it.

    Args:
        setups: optimizers and schedulers as the script has built them, as text, by their `skip`.
        counted: whether the script has built anything from the run's length.

    Attributes:
        earlier: what the changed settings were.
    """

    def __init__(self, world: Group, settings: Any, setups: dict[str, str], counted: bool) -> None:
        self._settings, self._setups, self._counted = settings, setups, counted
        self._saved = History()
        with warnings.catch_warnings(action="ignore"):  # The whole load repeats them.
            peek = Checkpoints(
                world, f"{checkpoints_root(settings)}/checkpoints", {"_history": self._saved}
            )
            is_new = peek.load() is None
        names = [one.name for one in fields(settings) if one.compare and one.name not in _FREE]
        self._now = now = {name: plain(getattr(settings, name)) for name in names}
        then = {} if is_new else self._saved.settings or _logged(world, settings)
        self.earlier = {name: then[name] for name in now if then.get(name, now[name]) != now[name]}

    def check(self) -> None:
        settings = self._settings
        self._refuse(["seed"], "A run keeps its seed. Go back to it, or use a new folder.")
        if self._counted and limits(vars(settings))[0] < math.inf:
            self._refuse(
                ["batches_per_step"],
                "count_steps() would miscount the steps that it has made. Give its length as "
                "max_steps alone, or use a new folder.",
            )
        unnamed = [name for name in self.earlier if name not in (*_TAKE_EFFECT, *settings.skip)]
        self._refuse(
            unnamed,
            f"To go on from its weights with the change, set skip={[*settings.skip, *unnamed]}. "
            "To start afresh, use a new folder.",
        )

    def to_skip(self) -> list[str]:
        """For `Checkpoints.load`."""
        asked, saved = self._settings.skip, self._saved
        # Each applies once, or a restart after a crash would drop the optimizer's state again.
        skip = [one for one in asked if not (hasattr(self._settings, one) or one in saved.skipped)]
        if "batches_per_step" in asked or "_steps.settings" in asked:
            skip.append("_steps.settings")
        is_longer = any(name in _LIMITS for name in self.earlier)
        is_other = any(name not in _TAKE_EFFECT for name in self.earlier)
        for name, setup in self._setups.items():
            # Where nothing has changed, the saved rates stay, with what the run has done to them.
            if name in saved.setups and saved.setups[name] != setup:
                is_changed = bool(self.earlier) or name in asked
            elif "'lr_lambdas'" in setup:  # A function cannot be compared.
                is_changed = is_other or is_longer
            else:  # The first release recorded nothing.
                is_changed = name not in saved.setups and (
                    is_other or (is_longer and self._counted)
                )
            skip += [name] * is_changed
        return skip

    def check_steps_are_left(self, position: dict[str, Any], history: History) -> None:
        """Or `fit` would return the old settings' score."""
        now, index, epoch = vars(self._settings), position["index"], position["epoch"]
        (epochs, max_steps), (old_epochs, old_max_steps) = limits(now), limits(now | self.earlier)
        is_over = index >= max_steps or epoch >= epochs
        is_past = index > max_steps or epoch + position["inside_epoch"] > epochs
        ends_elsewhere = is_past or (is_over and index < old_max_steps and epoch < old_epochs)
        if is_over or history.since_best >= (self._settings.patience or math.inf):
            self._refuse(
                [name for name in self.earlier if name not in _LIMITS or ends_elsewhere],
                f"It has made {index} steps, which leaves none for the change. Let it train for "
                "longer, or use a new folder.",
            )

    def record(self, history: History) -> None:
        """Note the settings that are now in force."""
        skipped = {one.partition(".")[0] for one in self.to_skip()}
        for name, setup in self._setups.items():
            if name not in self._saved.setups or name.partition(".")[0] in skipped:
                history.setups[name] = setup
        history.settings, history.skipped = self._now, list(self._settings.skip)

    def _refuse(self, names: list[str], why: str) -> None:
        changed = [name for name in names if name in self.earlier]
        if shown := [f"{name}={self.earlier[name]!r}, now {self._now[name]!r}" for name in changed]:
            raise ValueError(f"The run in {self._settings.folder} has {'; '.join(shown)}. {why}")


def _logged(world: Group, settings: Any) -> dict[str, Any]:
    """The first release's checkpoints have no settings, so these are the changes from its log."""
    now: dict[str, Any] = {}

    class Noting(tracking.Sink):
        def log(self, values: Any, step: int) -> None:
            """There are none."""

        def log_hyperparameters(self, values: Any) -> None:
            now.update(values)

    with tracking.Tracker(world, Noting()) as tracker:
        tracker.log_hyperparameters(settings)
    path = settings.folder / "log.hyperparameters.json"
    then = json.loads(path.read_text()) if world.is_main and path.exists() else {}
    changed = [name for name in then if name in now and str(then[name]) != str(now[name])]
    return world.broadcast({name.partition(".")[0]: then[name] for name in changed})


def limits(settings: dict[str, Any]) -> tuple[float, float]:
    epochs, max_steps = settings["epochs"], settings["max_steps"]
    epochs = 1 if epochs is max_steps is None else epochs
    return math.inf if epochs is None else epochs, math.inf if max_steps is None else max_steps


def plain(value: Any) -> Any:
    """A setting in a form that can be saved, and that is equal from one start to the next."""
    if is_dataclass(value) and not isinstance(value, type):
        own = {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
        value = {"kind": type(value).__name__, **own}
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(plain, value))
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if value is None or (type(value) in (bool, int, float, str) and value == value):
        return value
    text = value.name if isinstance(value, enum.Enum) else str(value)
    return re.sub(r" at 0x[0-9a-f]+", "", text)
