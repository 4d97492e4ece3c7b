"""`Runner`: a small trainer, made of public names only. Copy its folder when you outgrow it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import Tensor, nn, set_num_threads
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import paceline
from paceline import DDP, Checkpoints, Engine, Group, Loss, Step, Steps, Strategy, metrics, tracking

from .attributes import find_registered, has_state, measures, optimizers_by_model
from .changes import AXES, Changes, checkpoints_root, limits, plain
from .history import History, Place, Values

T = TypeVar("T")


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
        checkpoints_url: str | None = None  # Keep the checkpoints there: s3://bucket/run, say.
        save_on_failure: bool = False  # If a process is lost, the others save the last step.
        tensor_parallel: int = 1  # These four are the sizes of a grid's axes.
        context_parallel: int = 1
        pipeline_parallel: int = 1
        expert_parallel: int = 1

        def __post_init__(self) -> None:
            if re.match(r"\w\w+:/", str(self.folder)):
                raise ValueError(f"folder='{self.folder}' is a URL. Give that as checkpoints_url.")
            if self.checkpoints_url == "":
                raise ValueError("checkpoints_url='': give a URL like s3://bucket/run, or None.")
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
            is_list = isinstance(self.skip, list | tuple)
            if not is_list or not all(isinstance(name, str) for name in self.skip):
                raise TypeError(f"skip={self.skip!r}: give a list of names, as in skip=['lr'].")

    train_loader: Iterable[Any] | None = None
    eval_loader: Iterable[Any] | None = None
    engines: dict[str, Engine]  # These exist once `fit` has begun; engines by the model's name.
    tracker: tracking.Tracker
    stop: paceline.Stop
    _steps: Steps[Any] | None = None
    _chosen: dict[str, Any]  # The settings that they were built with.
    _history: History | None = None
    _has_weights = False
    _counted = False  # Whether the script has used `count_steps` to set itself up.

    def __init__(self, settings: Settings, world: Group | paceline.Grid | None = None) -> None:
        if not isinstance(settings, Runner.Settings):
            raise TypeError(f"settings={settings!r}: expected a paceline.Runner.Settings.")
        self.settings = settings
        self._layout = world = _layout_of(settings, world or paceline.init())
        # On a grid, processes that split one model get the same batches, which must count once.
        self.world, self._data = (
            (world,) * 2 if isinstance(world, Group) else (world.world, world.data)
        )
        self.grid = world.grid() if isinstance(world, Group) else world
        paceline.seed(self.world, settings.seed)
        if settings.bitwise:  # Before the subclass builds its model and data.
            set_num_threads(1)

    def __setattr__(self, name: str, value: Any) -> None:
        is_saved = name == "train_loader" or has_state(value)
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
        norm = engine.step().grad_norm
        return {**result.metrics, "loss": result.loss, "grad_norm": norm, "lr": rate}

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
        self._init_weights()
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
        try:
            step = self._best.load()
        except ValueError:  # It may be older than a change of the step's size or the schedule.
            optimizers = [f"{name}.optimizer" for name in self.engines]
            step = self._best.load(skip=["_steps.settings", *optimizers])
        if step is None:
            root = checkpoints_root(self.settings)
            raise ValueError(f"{root} has no best checkpoint. Set best, and fit().")
        return step

    def _resume(self, history: History) -> None:
        """Load the run that is in the folder. A changed setting takes effect, or is refused."""
        changes = Changes(self.world, self.settings, self._setups, self._counted)
        changes.check()
        self._values.keeps_changed = bool(changes.earlier)
        self._checkpoints.load(skip=changes.to_skip())
        self._init_weights()
        history.watch(self.settings.best, self.settings.best_is)
        changes.check_steps_are_left(self._train_steps().state_dict(), history)
        changes.record(history)

    def _init_weights(self) -> None:
        """Of models from the meta device. As late as can be, since a checkpoint may have them."""
        for engine in () if self._has_weights else self.engines.values():
            engine.init_weights()
        self._has_weights = True

    def _loop(self, history: History, evaluates: bool) -> None:
        if (left := history.unfinished) and self._finish_step(Place(*left), {}, history, evaluates):
            return
        for step in self._train_steps():
            place = Place(step.index, step.epoch, step.ends_epoch)
            if self._finish_step(place, dict(self.train_step(step) or {}), history, evaluates):
                break

    def _finish_step(
        self, step: Place, values: dict[str, Any], history: History, evaluates: bool
    ) -> bool:
        """Evaluate, log and save, where each is due. Gives whether to stop."""
        settings, improved = self.settings, False
        evaluating = evaluates and self._is_due(step, settings.evaluate_every)
        logging = evaluating or (step.number + 1) % settings.log_every == 0 or self._is_last(step)
        if logging and settings.save_on_failure:  # Both may wait for the other processes.
            history.unfinished = step.number, step.epoch, step.ends_epoch
            self._checkpoints.mark(step.number)
        history.unfinished = None
        if evaluating:
            values["eval"] = latest = dict(self.evaluate())
            improved = history.record(latest, self.world)
        if logging:
            self.tracker.log(values, step.number)
        stopping = self._must_stop(history)
        if improved:
            self._best.save(step.number)
            self._best.wait()  # No checkpoint may tell of a best one that a crash has lost.
        if improved or stopping or self._is_due(step, settings.save_every):
            self._checkpoints.save(step.number)
        return stopping

    def _must_stop(self, history: History) -> bool:
        if self.settings.patience is not None and history.since_best >= self.settings.patience:
            self.stop.request("patience")
        return self.stop.agreed()

    def _is_due(self, step: Place, every: int) -> bool:
        if self.settings.unit == "steps":
            return (step.number + 1) % every == 0 or self._is_last(step)
        return (step.ends_epoch and (step.epoch + 1) % every == 0) or self._is_last(step)

    def _is_last(self, step: Place) -> bool:
        epochs, max_steps = limits(vars(self.settings))
        return step.number + 1 == max_steps or (step.ends_epoch and step.epoch + 1 == epochs)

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

    def _prepare(self) -> History:
        if self._history is None:
            steps, history = self._train_steps(), History()
            # The first Steps is the one whose steps a save on failure counts.
            state = {"_steps": steps} | self._with_engines(find_registered(vars(self)))
            state |= {"_history": history}
            self._values = history.values = Values(vars(self), self.world)
            root, only = checkpoints_root(self.settings), self.settings.trainable_only
            if only:  # A load needs the frozen ones in place.
                self._init_weights()
            self._checkpoints = Checkpoints(
                self.world,
                f"{root}/checkpoints",
                state,
                keep=self.settings.keep,
                trainable_only=only,
                save_on_failure=self.settings.save_on_failure,
            )
            self._best = Checkpoints(self.world, f"{root}/best", state, keep=1, trainable_only=only)
            self._history = history
        return self._history

    def _with_engines(self, registered: dict[str, Any]) -> dict[str, Any]:
        """What to save: an engine stands for its model, optimizers and schedulers."""
        state: dict[str, Any] = {}
        models, schedulers = {}, []
        for name, each in registered.items():
            if isinstance(each, nn.Module) and list(each.parameters()) and not measures(each):
                models[name] = each
            elif isinstance(each, LRScheduler) and not isinstance(each, ReduceLROnPlateau):
                schedulers.append(each)
            elif isinstance(each, nn.Parameter):
                raise TypeError(f"{name} is a bare parameter. Make it part of a model.")
            elif not isinstance(each, Optimizer):
                state[name] = each.to(self.world.device) if isinstance(each, nn.Module) else each
        optimizers = optimizers_by_model(registered, models, schedulers)
        self.engines, self._trained, self._setups = {}, [], {}
        for name, each in state.items():
            if isinstance(each, ReduceLROnPlateau):
                self._setups[name] = repr(plain(each.state_dict()))
        for name, own in optimizers.items():
            stepped = [each for each in schedulers if each.optimizer in own]
            groups = [group | {"params": None} for each in own for group in each.param_groups]
            setup = [groups, [each.state_dict() for each in stepped]]
            self._setups[f"{name}.settings"] = repr(plain(setup))
            self.engines[name] = self.make_engine(models[name], own, stepped)
            self._trained += [(self.engines[name], own)] if own else []
        return state | self.engines


def _layout_of(settings: Runner.Settings, given: Group | paceline.Grid) -> Group | paceline.Grid:
    sizes = {axis: getattr(settings, f"{axis}_parallel") for axis in AXES}
    asked = {axis: size for axis, size in sizes.items() if size != 1}
    if isinstance(given, Group):
        return given.grid(**asked) if asked else given
    for axis, size in asked.items():
        if getattr(given, axis).size != size:
            raise ValueError(f"{axis}_parallel={size!r}, but the Runner got a {given}. Give one.")
    return given


def _weighted(values: Mapping[str, Tensor | Loss], batch: Any) -> dict[str, tuple[Any, Any]]:
    found = {}
    for name, given in values.items():
        value, weight = (given.value, given.weight) if isinstance(given, Loss) else (given, None)
        if weight is None:
            weight = 1 if getattr(value, "ndim", 0) else paceline.count_samples(batch)
        found[name] = value, weight
    return found
