"""`Runner`: a small trainer, made of public names only. Copy it when you outgrow it."""

import contextlib
import enum
import json
import math
import random
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import xxhash
from torch import Generator, Tensor, nn, set_num_threads
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline import DDP, Checkpoints, Engine, Group, Loss, Step, Steps, Strategy, metrics, tracking

T = TypeVar("T")

_GENERATORS = (Generator, np.random.Generator, np.random.RandomState, random.Random)
_LIMITS = ("epochs", "max_steps")
_TAKE_EFFECT = (*_LIMITS, "precision", "clip_norm", "bitwise")  # From the saved step on.
_FREE = (  # These have no part in what the run computes.
    *("folder", "strategy", "compile", "log_every", "evaluate_every", "save_every", "unit", "keep"),
    *("best", "best_is", "patience", "trainable_only", "skip"),
)


class Runner:
    """Subclass it, assign attributes, define `loss` and call `fit`, on every process.

    Assign `train_loader`, and `eval_loader` to evaluate. Any other attribute with a `state_dict`
    is registered, whatever its name: `fit` gives models their engines, and saves all of them.
    To change anything else, override a method.
    """

    @dataclass(kw_only=True)
    class Settings:
        """Train, or resume the run in the folder."""

        folder: Path  # For the log and the checkpoints. A run that is there is resumed.
        batches_per_step: int  # Counted over all processes.
        epochs: int | None = None  # One, where max_steps is not given either.
        max_steps: int | None = None
        seed: int = 0
        strategy: Strategy = field(default_factory=DDP)
        precision: Literal["bf16", "fp16", "fp8", "fp8-emulated"] | None = None
        clip_norm: float | None = None
        compile: bool = False
        bitwise: bool = False  # The same bits on any number of processes.
        log_every: int = 10  # In steps.
        evaluate_every: int = 1
        save_every: int = 1
        unit: Literal["epochs", "steps"] = "epochs"  # Of evaluate_every and save_every.
        keep: int | None = 2  # How many of the latest checkpoints stay; null for all.
        best: str | None = None  # The evaluated value by which to keep the best checkpoint.
        best_is: Literal["min", "max"] = "min"
        patience: int | None = None  # Stop after this many evaluations without a new best.
        trainable_only: bool = False  # Leave frozen weights out of the checkpoints.
        # What a resumed run takes from the script: changed settings, or what Checkpoints can skip.
        skip: tuple[str, ...] = ()

        def __post_init__(self) -> None:
            self.folder = Path(self.folder).expanduser()
            for name in ("log_every", "evaluate_every", "save_every", "patience"):
                value = getattr(self, name)
                if (name, value) != ("patience", None) and (type(value) is not int or value < 1):
                    raise ValueError(f"{name}={value!r}: give a whole number, 1 or more.")
            for name, allowed in {"unit": ("epochs", "steps"), "best_is": ("min", "max")}.items():
                if (value := getattr(self, name)) not in allowed:
                    raise ValueError(f"{name}={value!r}: give one of {allowed}.")
            if self.patience is not None and self.best is None:
                raise ValueError(f"patience={self.patience} needs a value to watch. Set best.")
            if not isinstance(self.skip, list | tuple):
                raise TypeError(f"skip={self.skip!r}: give a list of names, as in skip=['lr'].")

    train_loader: Iterable[Any] | None = None
    eval_loader: Iterable[Any] | None = None
    engines: dict[str, Engine]  # These exist once `fit` has begun; engines by the model's name.
    tracker: tracking.Tracker
    stop: paceline.Stop
    _steps: Steps[Any] | None = None
    _chosen: dict[str, Any]  # The settings that they were built with.
    _history: "_History | None" = None
    _counted = False  # Whether the script has used `count_steps` to set itself up.

    def __init__(self, settings: Settings, world: Group | paceline.Grid | None = None) -> None:
        if not isinstance(settings, Runner.Settings):
            raise TypeError(f"settings={settings!r}: expected a paceline.Runner.Settings.")
        self.settings = settings
        self._layout = world = world or paceline.init()
        # On a grid, processes that split one model get the same batches, which must count once.
        self.world, self._data = (
            (world,) * 2 if isinstance(world, Group) else (world.world, world.data)
        )
        paceline.seed(self.world, settings.seed)
        if settings.bitwise:  # Before the subclass builds its model and data.
            set_num_threads(1)

    def __setattr__(self, name: str, value: Any) -> None:
        is_saved = name == "train_loader" or _has_state(value)
        if self._history and is_saved and vars(self).get(name) is not value:
            raise RuntimeError(f"{name} has state, but comes too late. Assign it before fit().")
        if name == "train_loader" and not self._history:
            self._steps = None
        super().__setattr__(name, value)

    def loss(self, batch: Any) -> Tensor | Loss:
        """The batch's mean loss, or a `Loss` with its weight. It must record nothing itself."""
        raise NotImplementedError(f"Define loss(self, batch) in {type(self).__name__}.")

    def train_step(self, step: Step[Any]) -> Mapping[str, Any]:
        """Make one update, and return values to log. Override it to train several models."""
        engine, optimizers = self._trained[0]
        if len(self._trained) > 1:
            raise NotImplementedError(
                "Several models have optimizers. Define train_step(self, step), and in it call "
                "backward and step on each of self.engines."
            )
        rate = optimizers[0].param_groups[0]["lr"] + 0  # A copy, where it is a tensor.
        result = engine.backward(self.loss, step)
        return {"loss": result.loss, "grad_norm": engine.step().grad_norm, "lr": rate}

    def measure(self, batch: Any) -> Mapping[str, Tensor | Loss]:
        """Values for `evaluate` to average: each as `loss` returns it, or one for each sample."""
        return {"loss": self.loss(batch)}

    def evaluate(self) -> Mapping[str, Any]:
        """Values to log and to pick the best by. Every process must return the same."""
        means: dict[str, metrics.Mean] = {}
        for found in self.predict(lambda batch: _weighted(self.measure(batch), batch)):
            for name, (value, weight) in found.items():
                means.setdefault(name, metrics.Mean()).update(value, weight)
        names = sorted(set(self._data.gather(list(means))))  # A process may have had no batch.
        if not names:
            raise ValueError("eval_loader gave nothing to measure. A generator serves only once.")
        return metrics.compute(
            self._data, {name: means.get(name, metrics.Mean()) for name in names}
        )

    def predict(self, fn: Callable[[Any], T], loader: Iterable[Any] | None = None) -> Iterator[T]:
        """`Engine.predict` with all models in eval mode, by default over `eval_loader`."""
        if (loader := self.eval_loader if loader is None else loader) is None:
            raise ValueError("There is nothing to evaluate on. Assign self.eval_loader.")
        self._prepare()
        with contextlib.ExitStack() as stack:
            for model in (each for each in vars(self).values() if isinstance(each, nn.Module)):
                for module in model.modules():
                    stack.callback(setattr, module, "training", module.training)
                model.eval()
            yield from self._trained[0][0].predict(fn, loader)

    def sinks(self) -> list[tracking.Sink]:
        """Where the values go. Override it to add a tracker."""
        try:
            total = self.count_steps()
        except TypeError:  # A stream of unknown length.
            total = None
        return [tracking.JSONL(self.settings.folder / "log.jsonl"), tracking.Progress(total)]

    def make_engine(
        self, model: nn.Module, optimizers: list[Optimizer], schedulers: list[LRScheduler]
    ) -> Engine:
        """Override it to give a model settings of its own."""
        settings = self.settings
        return Engine(
            self._layout,
            model,
            optimizers,
            schedulers,
            strategy=settings.strategy,
            precision=settings.precision,
            clip_norm=settings.clip_norm if optimizers else None,
            compile=settings.compile,
            bitwise=settings.bitwise,
        )

    def count_steps(self) -> int:
        """The run's number of updates, say for a scheduler. Every process calls it."""
        self._counted = self._counted or self._history is None
        return len(self._train_steps())

    def fit(self) -> Mapping[str, Any]:
        """Train to the end, or until asked to stop. Returns the latest evaluation's values."""
        settings, history = self.settings, self._prepare()
        evaluates = self.eval_loader is not None or type(self).evaluate is not Runner.evaluate
        if settings.best is not None and not evaluates:
            raise ValueError(f"best={settings.best!r} needs evaluation. Assign self.eval_loader.")
        self._resume(history)
        self.tracker = tracking.Tracker(self.world, *self.sinks())
        with self.tracker, paceline.Stop(self.world) as self.stop:
            self.tracker.log_hyperparameters(settings)
            if not self._must_stop(history):
                self._loop(history, evaluates)
            self._checkpoints.wait()
        return history.latest

    def load_best(self) -> int:
        """Restore the best checkpoint, and return its step. Every process calls it."""
        self._prepare()
        if (step := self._best.load()) is None:
            raise ValueError(f"{self.settings.folder} has no best checkpoint. Set best, and fit().")
        return step

    def _resume(self, history: "_History") -> None:
        """Load the run that is in the folder. A changed setting takes effect, or is refused."""
        settings, saved = self.settings, _History()
        with warnings.catch_warnings(action="ignore"):  # The whole load repeats them.
            peek = Checkpoints(self.world, settings.folder / "checkpoints", {"_history": saved})
            is_new = peek.load() is None
        counted = [one.name for one in fields(settings) if one.compare and one.name not in _FREE]
        now = {name: _plain(getattr(settings, name)) for name in counted}
        then = {} if is_new else saved.settings or self._logged_settings()
        changed = {name: then[name] for name in now if then.get(name, now[name]) != now[name]}
        self._check_changes(changed)
        skip = self._to_skip(changed, saved)
        self._values.keeps_changed = bool(changed)
        self._checkpoints.load(skip=skip)
        history.watch(settings.best, settings.best_is)
        self._check_steps_are_left(changed, history)
        for name, setup in self._setups.items():
            if name not in saved.setups or any(one.partition(".")[0] == name for one in skip):
                history.setups[name] = setup
        history.settings, history.skipped = now, list(settings.skip)

    def _logged_settings(self) -> dict[str, Any]:
        """The first release's checkpoints have no settings, but its log has the simple ones."""
        path = self.settings.folder / "log.hyperparameters.json"
        logged = json.loads(path.read_text()) if self.world.is_main and path.exists() else {}
        own = {name: getattr(self.settings, name, ...) for name in logged}
        simple = {
            name: logged[name] for name in own if isinstance(own[name], int | float | str | None)
        }
        return self.world.broadcast(simple)

    def _check_changes(self, changed: dict[str, Any]) -> None:
        self._refuse(changed, ["seed"], "A run keeps its seed. Go back to it, or use a new folder.")
        if self._counted and _limits(vars(self.settings))[0] < math.inf:
            self._refuse(
                changed,
                ["batches_per_step"],
                "count_steps() would miscount the steps that it has made. Give its length as "
                "max_steps alone, or use a new folder.",
            )
        unnamed = [name for name in changed if name not in (*_TAKE_EFFECT, *self.settings.skip)]
        self._refuse(
            changed,
            unnamed,
            f"To go on from its weights with the change, set skip={[*self.settings.skip, *unnamed]}"
            ". To start afresh, use a new folder.",
        )

    def _to_skip(self, changed: dict[str, Any], saved: "_History") -> list[str]:
        asked = self.settings.skip
        # Each applies once, or a restart after a crash would drop the optimizer's state again.
        skip = [
            one
            for one in asked
            if not hasattr(self.settings, str(one)) and one not in saved.skipped
        ]
        if "batches_per_step" in asked or "_steps.settings" in asked:
            skip.append("_steps.settings")
        may_matter = any(n not in _TAKE_EFFECT or (n in _LIMITS and self._counted) for n in changed)
        for name, setup in self._setups.items():
            # Where nothing has changed, the saved rates stay, with what the run has done to them.
            if name in saved.setups and saved.setups[name] != setup:
                is_changed = bool(changed) or f"{name}.settings" in asked
            else:  # A function cannot be compared, and the first release recorded nothing.
                is_changed = may_matter and (name not in saved.setups or "'lr_lambdas'" in setup)
            skip += [f"{name}.settings"] * is_changed
        return skip

    def _check_steps_are_left(self, changed: dict[str, Any], history: "_History") -> None:
        """Or `fit` would return the old settings' score."""
        position, now = self._train_steps().state_dict(), vars(self.settings)
        index, epoch = position["index"], position["epoch"]
        (epochs, max_steps), (old_epochs, old_max_steps) = _limits(now), _limits(now | changed)
        is_over = index >= max_steps or epoch >= epochs
        is_past = index > max_steps or epoch + position["inside_epoch"] > epochs
        ends_elsewhere = is_past or (is_over and index < old_max_steps and epoch < old_epochs)
        if is_over or history.since_best >= (self.settings.patience or math.inf):
            self._refuse(
                changed,
                [name for name in changed if name not in _LIMITS or ends_elsewhere],
                f"It has made {index} steps, which leaves none for the change. Let it train for "
                "longer, or use a new folder.",
            )

    def _refuse(self, changed: dict[str, Any], names: list[str], why: str) -> None:
        now = {name: _plain(getattr(self.settings, name)) for name in names if name in changed}
        if shown := "; ".join(f"{name}={changed[name]!r}, now {now[name]!r}" for name in now):
            raise ValueError(f"The run in {self.settings.folder} has {shown}. {why}")

    def _loop(self, history: "_History", evaluates: bool) -> None:
        settings = self.settings
        for step in self._train_steps():
            values, improved = dict(self.train_step(step) or {}), False
            if evaluating := evaluates and self._is_due(step, settings.evaluate_every):
                values["eval"] = latest = dict(self.evaluate())
                improved = history.record(latest, settings, self.world)
            if evaluating or (step.index + 1) % settings.log_every == 0 or self._is_last(step):
                self.tracker.log(values, step.index)
            stopping = self._must_stop(history)
            if improved:
                self._best.save(step.index)
                self._best.wait()  # No checkpoint may tell of a best one that a crash has lost.
            if improved or stopping or self._is_due(step, settings.save_every):
                self._checkpoints.save(step.index)
            if stopping:
                break

    def _must_stop(self, history: "_History") -> bool:
        if self.settings.patience is not None and history.since_best >= self.settings.patience:
            self.stop.request("patience")
        return self.stop.agreed()

    def _is_due(self, step: Step[Any], every: int) -> bool:
        if self.settings.unit == "steps":
            return (step.index + 1) % every == 0 or self._is_last(step)
        return (step.ends_epoch and (step.epoch + 1) % every == 0) or self._is_last(step)

    def _is_last(self, step: Step[Any]) -> bool:
        epochs, max_steps = _limits(vars(self.settings))
        return step.index + 1 == max_steps or (step.ends_epoch and step.epoch + 1 == epochs)

    def _train_steps(self) -> Steps[Any]:
        if self.train_loader is None:
            raise ValueError("There is nothing to train on. Assign self.train_loader first.")
        names = ("batches_per_step", "epochs", "max_steps", "seed")
        chosen = {name: getattr(self.settings, name) for name in names}
        if self._steps is None or chosen != self._chosen:
            if self._history:
                raise RuntimeError(f"One of {names} changed after fit(). Build a new Runner.")
            self._steps, self._chosen = Steps(self._data, self.train_loader, **chosen), chosen
        return self._steps

    def _prepare(self) -> "_History":
        if self._history is None:
            steps, history = self._train_steps(), _History()
            state = self._with_engines(_registered(vars(self)))
            state |= {"_steps": steps, "_history": history}
            self._values = history.values = _Values(vars(self), self.world)
            folder, only = self.settings.folder, self.settings.trainable_only
            self._checkpoints, self._best = (
                Checkpoints(self.world, folder / name, state, keep=keep, trainable_only=only)
                for name, keep in (("checkpoints", self.settings.keep), ("best", 1))
            )
            self._history = history
        return self._history

    def _with_engines(self, registered: dict[str, Any]) -> dict[str, Any]:
        """What to save: an engine stands for its model, optimizers and schedulers."""
        state: dict[str, Any] = {}
        models, schedulers = {}, []
        for name, each in registered.items():
            if isinstance(each, nn.Module) and list(each.parameters()) and not _measures(each):
                models[name] = each
            elif isinstance(each, LRScheduler) and not isinstance(each, ReduceLROnPlateau):
                schedulers.append(each)
            elif isinstance(each, nn.Parameter):
                raise TypeError(f"{name} is a bare parameter. Make it part of a model.")
            elif not isinstance(each, Optimizer):
                state[name] = each.to(self.world.device) if isinstance(each, nn.Module) else each
        optimizers = _optimizers_by_model(registered, models, schedulers)
        self.engines, self._trained, self._setups = {}, [], {}
        for name, own in optimizers.items():
            stepped = [each for each in schedulers if each.optimizer in own]
            groups = [group | {"params": None} for each in own for group in each.param_groups]
            self._setups[name] = repr(_plain([groups, [each.state_dict() for each in stepped]]))
            self.engines[name] = self.make_engine(models[name], own, stepped)
            self.engines[name].init_weights()
            self._trained += [(self.engines[name], own)] if own else []
        return state | self.engines


@dataclass
class _History:
    latest: dict[str, Any] = field(default_factory=dict)
    best: float | None = None
    since_best: int = 0
    watched: tuple[str | None, str] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    setups: dict[str, str] = field(default_factory=dict)  # Each engine's optimizers, as built.
    skipped: list[str] = field(default_factory=list)
    values: "_Values | None" = None

    def watch(self, name: str | None, best_is: str) -> None:
        """A run that is resumed with another measure has no best value yet."""
        if self.watched != (name, best_is):
            self.watched, self.best, self.since_best = (name, best_is), None, 0

    def record(self, values: dict[str, Any], settings: Runner.Settings, world: Group) -> bool:
        """Take in an evaluation, and tell whether it is the best so far. A NaN never is."""
        self.latest = {k: v for k, v in values.items() if isinstance(v, Real | Tensor)}
        if settings.best is None:
            return False
        if settings.best not in values:
            raise ValueError(f"best={settings.best!r}, but evaluation gives {list(values)}.")
        value = world.broadcast(float(values[settings.best]))  # So that all decide alike.
        sign = 1 if settings.best_is == "min" else -1
        improved = not math.isnan(value) and (self.best is None or sign * value < sign * self.best)
        self.best, self.since_best = (value, 0) if improved else (self.best, self.since_best + 1)
        return improved

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"values": paceline.PerProcess(self.values and self.values.changed())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.values is not None and "values" in state:
            self.values.restore(state["values"].saved)
        vars(self).update(state, values=self.values)


class _Values:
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
            if _is_value(value) and name != "_counted"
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


def _plain(value: Any) -> Any:
    """A setting in a form that can be saved, and that is equal from one start to the next."""
    if is_dataclass(value) and not isinstance(value, type):
        own = {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
        value = {"kind": type(value).__name__, **own}
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_plain, value))
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if value is None or (type(value) in (bool, int, float, str) and value == value):
        return value
    text = value.name if isinstance(value, enum.Enum) else str(value)
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _limits(settings: dict[str, Any]) -> tuple[float, float]:
    epochs, max_steps = settings["epochs"], settings["max_steps"]
    epochs = 1 if epochs is max_steps is None else epochs
    return math.inf if epochs is None else epochs, math.inf if max_steps is None else max_steps


def _has_state(value: Any) -> bool:
    if isinstance(value, type | DataLoader | Dataset):  # `Steps` saves the position in the data.
        return False
    return isinstance(value, (nn.Parameter, *_GENERATORS)) or hasattr(value, "load_state_dict")


def _measures(module: nn.Module) -> bool:
    """Whether it is from torchmetrics, or a container of such. Some have parameters, as FID."""
    if hasattr(module, "metric_state"):
        return True
    is_container = isinstance(module, nn.ModuleDict | nn.ModuleList)
    return is_container and all(map(_measures, module.children()))


def _registered(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes with state, but for those that another one holds."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in sorted(attributes.items()):
        items = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list | tuple) and any(map(_has_state, items)):
            raise TypeError(f"{name} hides objects with state. Give each an attribute of its own.")
        if _has_state(value) and name not in ("_steps", "train_loader", "eval_loader"):
            found.setdefault(id(value), (name, value))
    for _, value in list(found.values()):
        is_module = isinstance(value, nn.Module)
        parts = [*value.modules(), *value.parameters()][1:] if is_module else []
        for part in [*parts, *getattr(value, "_schedulers", ())]:
            found.pop(id(part), None)
    return dict(found.values())


def _optimizers_by_model(
    registered: dict[str, Any], models: dict[str, nn.Module], schedulers: list[LRScheduler]
) -> dict[str, list[Optimizer]]:
    found: dict[str, list[Optimizer]] = {name: [] for name in models}
    optimizers = {name: each for name, each in registered.items() if isinstance(each, Optimizer)}
    for name, optimizer in optimizers.items():
        trained = {p for group in optimizer.param_groups for p in group["params"]}
        owners = [each for each in models if trained <= set(models[each].parameters())]
        if len(owners) != 1:
            raise ValueError(
                f"{name} must train exactly one of the models {list(models)}. Put modules and "
                "parameters that are trained together in one module, such as an nn.ModuleDict."
            )
        found[owners[0]].append(optimizer)
    if not optimizers or any(each.optimizer not in optimizers.values() for each in schedulers):
        raise ValueError("An optimizer is missing. Assign each to an attribute, as self.optimizer.")
    return found


def _weighted(values: Mapping[str, Tensor | Loss], batch: Any) -> dict[str, tuple[Any, Any]]:
    found = {}
    for name, given in values.items():
        value, weight = (given.value, given.weight) if isinstance(given, Loss) else (given, None)
        if weight is None:
            weight = 1 if getattr(value, "ndim", 0) else paceline.count_samples(batch)
        found[name] = value, weight
    return found
