"""`Engine`: a model, its optimizers, and the way that they are spread over processes."""

import contextlib
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._torch.compile import plain_key
from paceline.data import Step, Steps
from paceline.data.progress import Saved, has_others
from paceline.data.sharder import BatchSharder
from paceline.data.source import Epoch, Reading, checked_count
from paceline.engine.input_check import InputCheck
from paceline.engine.loss import Loss, Result
from paceline.engine.predict import predictions
from paceline.engine.rng_tracker import RNGTracker
from paceline.engine.settings import Settings
from paceline.engine.state import EngineState
from paceline.engine.step import TrainStep
from paceline.engine.step_work import StepWork
from paceline.engine.thawing import Thawing
from paceline.group import Communicator, Grid, Group
from paceline.group.group import group_of
from paceline.model.buffers import PredictWrites
from paceline.model.loading import Unmatched
from paceline.model.precision import Precision
from paceline.optim.update import LossScale, Update, Updater, check_clip_norm, check_schedulers
from paceline.parallel import DDP, Strategy, start_backend
from paceline.parallel.axes import Axes
from paceline.parallel.backend import Setup
from paceline.tensors.determinism import one_thread
from paceline.tensors.device import Number
from paceline.tensors.rng import checked_seed, derive_seed

B = TypeVar("B")
T = TypeVar("T")

_UNSETTLED = "what predict may have written to the model had not been combined over the processes"


class Engine:
    """Turns batches into updates of the user's own model, which it moves to the device.

    Every process of the group builds it, and makes each of its calls.

    Args:
        world: a Group, or a Grid whose axes split the model.
        optimizer: one, several, or None for a model that is only run.
        scheduler: one or several, stepped once with each update.
        strategy: how the model is spread over the processes.
        precision: what to compute in, over float32 weights. None leaves the model as it is.
        clip_norm: the largest norm of the whole model's gradient.
        compile: use `torch.compile`, block by block where the model repeats.
        bitwise: give the same bits on any number of processes. For the whole process, it turns on
            torch's deterministic kernels and sets the CPU's threads to one.
        seed: gives this engine draws of its own, where another has a model of the same shapes.
    """

    def __init__(
        self,
        world: Group | Grid,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        *,
        strategy: Strategy = DDP(),  # noqa: B008 (it is frozen)
        precision: Precision | None = None,
        clip_norm: float | None = None,
        compile: bool = False,
        bitwise: bool = False,
        seed: int | None = None,
    ) -> None:
        optimizers, schedulers = _as_list(optimizer), _as_list(scheduler)
        check_schedulers(schedulers, optimizers)
        check_clip_norm(clip_norm)
        seed = None if seed is None else checked_seed(seed)
        if clip_norm is not None and not optimizers:
            raise ValueError(f"clip_norm={clip_norm}, but there is no optimizer. Leave it out.")
        setup = Setup(
            axes=Axes.of(world),
            has_grid=isinstance(world, Grid),
            model=model,
            optimizers=optimizers,
            precision=precision,
            compile=compile,
            bitwise=bitwise,
            clip_norm=clip_norm,
        )
        setup.axes.world.context.late_checks.make_all()  # Or a sweep would pile them up.
        self._backend = backend = start_backend(strategy, setup)
        chosen = (torch.initial_seed(), False) if seed is None else (seed, True)
        agreed, is_own = setup.axes.world.broadcast("Engine", chosen)
        self._rng = rng = RNGTracker(agreed, is_own, model, backend.state.shapes())
        scale = LossScale(backend.device) if precision == "fp16" else None
        self._input_check = InputCheck(setup.axes.replica, setup.axes.data)
        self._train_step = TrainStep(backend, rng, scale)
        self._updater = Updater(backend, schedulers, clip_norm, scale)
        self._thawing = Thawing(backend, schedulers)
        self._step_work = StepWork(backend, rng)
        self._state = EngineState(
            backend,
            schedulers,
            self._train_step,
            scale,
            rng,
            self._thawing,
            self._step_work,
            Settings(optimizers, schedulers),
        )
        self._has_gradients = False
        self._last_weight: Number = 1.0

    def backward(
        self,
        loss_fn: Callable[[B], Any],
        step: Step[B] | Sequence[B],
        *,
        step_loss: Callable[[list[Any]], Tensor | Loss] | None = None,
    ) -> Result:
        """Add the gradient of the weighted mean loss over the whole step to this model's.

        `loss_fn` gets each of this process's batches, on the device and under autocast. Afterwards
        each `.grad` is reduced and unscaled. `step` may be a plain list of this process's batches.

        With `step_loss`, `loss_fn` returns tensors instead, and runs twice on each batch.
        `step_loss` gets those of all the step's batches, in order, and returns the step's loss.
        """
        if not callable(loss_fn):
            raise TypeError(
                f"backward takes a function of a batch, not a {type(loss_fn).__name__}. "
                "Write engine.backward(lambda batch: loss_of(batch), step)."
            )
        if step_loss is not None and not callable(step_loss):
            raise TypeError(
                f"step_loss is a {type(step_loss).__name__}. Pass a function of the list of all "
                "the step's outputs."
            )
        if step_loss is not None and self._backend.axes.pipeline.size > 1:
            raise ValueError(
                "step_loss needs all of a step's outputs before any backward pass, which a "
                "pipeline does not have. Use FSDP, or another axis."
            )
        self._backend.state.meta_init.check()
        self._input_check.check(step)
        self._thawing.before_backward()
        is_same_step = self._has_gradients and bool(self._backend.optimizers)
        late_checks = self._backend.comm.context.late_checks
        with self._step_work.backward(step) as notice, late_checks.same_step(is_same_step):
            result = self._train_step.backward(loss_fn, step, step_loss)
        self._has_gradients, self._last_weight = True, result._weight
        self._warn(notice)
        return result

    def step(self) -> Update:
        """Clip, update, step the schedulers and clear the gradients.

        A gradient that is not finite on any process skips the update on all.
        """
        if not self._backend.optimizers:
            raise RuntimeError("step() needs an optimizer. Pass one when you build the Engine.")
        if not self._has_gradients:
            raise RuntimeError(
                "step() came before backward(), so there is no gradient to apply. "
                "Call engine.backward(loss_fn, step) first, on every process."
            )
        self._has_gradients = False
        threads = one_thread() if self._backend.bitwise else contextlib.nullcontext()
        with self._step_work.update() as notice, threads:
            update = self._updater.run(self._last_weight)
        self._warn(notice)
        return update

    def predict(
        self,
        fn: Callable[[B], T],
        loader: Iterable[B],
        *,
        reading: Reading = "all",
        seed: int | None = None,
        start: int = 0,
    ) -> Generator[T, None, None]:
        """`fn(batch)` for each of this process's batches, in eval mode and without gradients.

        Processes get different numbers of them, so gather once, after the loop.

        Args:
            seed: with one, the draws depend only on it and on the batch's place in the loader.
            start: how many of the loader's batches to pass over, as when resuming.
        """
        backend, start = self._backend, checked_count("start", start, least=0)
        seed = None if seed is None else derive_seed(checked_seed(seed), "predict")
        self._check_readable()
        sharder = BatchSharder("predict", group_of(backend.axes.data), loader, reading)
        self._step_work.notes()
        seed = self._rng.next_predict() if seed is None else seed
        loop = backend.axes.data.begin_loop()
        self._train_step.replicas.hold()
        writes = PredictWrites(self._train_step.buffers)
        sharder.expect_pass(Epoch(seed, None), start)
        return predictions(backend, fn, sharder, seed, start, loop, writes)

    def init_weights(self, fn: Callable[[nn.Module], object] | None = None) -> None:
        """Give first values to whatever is still unfilled in a model from the meta device.

        They come from transformers' own rule or `reset_parameters()`, and then from `fn(module)`,
        which writes in place as for `Module.apply`. Every process calls it.
        """
        if fn is not None and not callable(fn):
            raise TypeError(
                f"init_weights takes a function of a module, not a {type(fn).__name__}. "
                "For a file, use load_weights."
            )
        self._backend.init_weights(fn, self._rng.for_weights())

    def weights(self) -> dict[str, Any]:
        """A CPU copy of the whole state dict on the main process, and `{}` on the others."""
        self._check_readable()
        self._settle(self._backend.axes.world)
        return self._backend.state.weights()

    def load_weights(
        self, path: str | os.PathLike[str], *, strict: bool = True, name: str | None = None
    ) -> Unmatched:
        """Fill the model from a safetensors file, a folder of them, or a checkpoint; or their URL.

        Every process calls it, and reads only what it holds. With `strict=False`, keys on only one
        side are passed over, and returned as `missing_keys` and `unexpected_keys`. `name`
        chooses the engine or module, where a checkpoint holds several.
        """
        return self._backend.state.load_weights(path, strict, name)

    def state_dict(self) -> dict[str, Any]:
        """For `Checkpoints`: the live tensors, not copies. It does not communicate."""
        self._check_readable()
        return self._state.get()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load(state)
        self._has_gradients |= "gradients" in state
        self._backend.state.meta_init.filled()

    _skippable = ("settings", "optimizer")

    def _plan_load(
        self, saved: dict[str, Any], skip: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        return self._state.plan(saved, skip)

    def _replaced_settings(self, planned: dict[str, Any]) -> list[str]:
        return self._state.replaced_settings(planned)

    def _model(self) -> nn.Module:
        return self._backend.model

    def _weights(self) -> tuple[dict[str, Any], set[str], set[str]]:
        state = self._backend.state
        return state.model_state(), self._thawing.always_frozen(), state.unfilled()

    def _settle(self, callers: Communicator) -> None:
        """Before a save by `callers`: if all ranks are among them, make their models one."""
        backend, train_step = self._backend, self._train_step
        if set(backend.axes.data.ranks) <= set(callers.ranks) and not backend.state.meta_init.keys:
            if train_step.buffers is not None:
                train_step.buffers.check()
            train_step.replicas.check()

    def _expect_load(self) -> None:
        self._state.note_start()

    def _plan_save(self, objects: Mapping[str, Any]) -> Saved:
        return self._saved(self.state_dict(), objects)

    def _saved(self, state: dict[str, Any], objects: Mapping[str, Any]) -> Saved:
        loops = [one for one in objects.values() if isinstance(one, Steps)]
        repeated = [one._progress for one in loops if one._gives_again(objects)]
        again = min(repeated, key=lambda progress: progress.given_at, default=None)
        notice = self._step_work.add_to(state, again, has_others(objects))
        return Saved(state, (state["draws"]["backward_calls"], "gradients" in state), notice)

    def _mark(self, objects: Mapping[str, Any]) -> Saved:
        """`_plan_save` for a save that may come later. It neither communicates nor waits.

        With a notice, it is of no run that could go on.
        """
        self._backend.state.meta_init.check()
        saved = self._saved(self._state.get(), objects)
        buffers, replicas = self._train_step.buffers, self._train_step.replicas
        if replicas.awaits_merge or (buffers is not None and buffers.may_differ()):
            return saved._replace(notice=_UNSETTLED)
        return saved

    def _bulk(self, state: dict[str, Any]) -> list[Any]:
        """The parts of a state that are as large as the model, and must not be copied."""
        model = self._backend.model
        names = [plain_key(name) for name, _ in model.named_parameters(remove_duplicate=False)]
        moments = [one["state"] for one in state["optimizers"]]
        return [*map(state["model"].get, names), *moments, state.get("gradients")]

    def _gradients(self) -> dict[int, Any]:
        """As a state holds them. A `backward` that fails leaves them in other memory."""
        return self._step_work.gradients()

    def _warn(self, notice: str | None) -> None:
        if notice is not None and self._backend.axes.world.rank == 0:
            warnings.warn(notice, stacklevel=3)

    def _check_readable(self) -> None:
        """On a GPU each step is checked during the next, and there may be no next."""
        self._backend.state.meta_init.check()
        self._backend.comm.context.late_checks.make_all()


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, Sequence) else [given]
