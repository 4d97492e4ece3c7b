"""Probes for a script that is written for Accelerate, and runs with `exact=True`."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline.compat.accelerator import Accelerator
from paceline.compat.backends.reduction import reduction_of
from paceline.compat.data import loops
from paceline.compat.data.loaders import DataLoaderShard
from paceline.compat.trainers import building_trainer
from paceline.data.checks import fingerprint_batch
from paceline.group import Communicator
from paceline.optim.optimizers import parameters_of
from paceline.parallel.axes import Axes
from paceline.parallel.backend import Backend, Setup
from paceline.verification import records, variables
from paceline.verification.snapshots import Snapshots
from paceline.verification.wrapping import line, wrap

_TRAINERS_WRITES = (
    *("_save_checkpoint", "save_model", "save_state", "save_metrics"),
    *("push_to_hub", "create_model_card"),
)


class AccelerateProbes:
    """`steps` has each `Accelerator`'s batches in a step, where an earlier run has shown them."""

    def __init__(
        self,
        writer: records.Writer,
        folder: Path,
        updates: int,
        steps: tuple[int, ...],
        end: Callable[[Communicator], None],
    ) -> None:
        self._write = writer.write
        self._folder = folder
        self._most_updates = updates
        self._steps = steps
        self._end = end
        self._accelerators: WeakKeyDictionary[Accelerator, None] = WeakKeyDictionary()
        self._numbers, self._loader_numbers = itertools.count(), itertools.count()
        self._loaders: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._loaded: WeakKeyDictionary[loops.Turn, int] = WeakKeyDictionary()
        self._turns: dict[loops.Turn, loops.Loop] = {}  # Those of the step under way.
        self._updates: dict[int, int] = {}  # By the model's number.
        self._finish: tuple[Optimizer, Callable[[], None]] | None = None
        self._line = ""

    def install(self) -> None:
        wrap(Accelerator, "__init__", self._init)
        wrap(Accelerator, "prepare_data_loader", self._loader)
        wrap(Accelerator, "backward", self._backward)
        wrap(Accelerator, "save_state", self._save_state)
        wrap(Accelerator, "save_model", lambda *_, **__: None)
        wrap(Accelerator, "save", lambda *_, **__: None)
        wrap(loops.Loop, "track", self._track)
        register_optimizer_step_pre_hook(self._before_optimizer)
        register_optimizer_step_post_hook(self._after_optimizer)

    def _init(self, init: Any, accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> None:
        init(accelerator, *args, **kwargs)
        accelerator.log_with = []
        self._accelerators[accelerator] = None
        holder: Any = accelerator
        if (trainer := building_trainer(sys._getframe())) is not None:
            holder = trainer.args
            holder.report_to, holder.push_to_hub = [], False
            holder.load_best_model_at_end = False
            vars(trainer).update(dict.fromkeys(_TRAINERS_WRITES, lambda *_, **__: None))
        number, count = next(self._numbers), accelerator.state.data_size
        own = holder.gradient_accumulation_steps * count
        wanted = self._steps[number] if number < len(self._steps) else own
        holder.gradient_accumulation_steps = wanted // count
        tensor = accelerator.state.num_processes // count  # With the context axis.
        self._write(records.Accelerating(number, wanted, tensor, wanted != own))

    def _loader(
        self, prepare: Any, accelerator: Any, /, given: Any, *args: Any, **more: Any
    ) -> Any:
        prepared: DataLoaderShard = prepare(accelerator, given, *args, **more)
        if prepared._source not in self._loaders:
            self._loaders[prepared._source] = number = next(self._loader_numbers)
            self._write(records.Loader(number, None, variables.own_generators(given), line()))
        return prepared

    def _track(self, track: Any, loop: loops.Loop, batch: Any) -> Any:
        self._loaded[loop.turn] = fingerprint_batch(batch)
        return track(loop, batch)

    def _backward(
        self, backward: Any, accelerator: Accelerator, /, *args: Any, **more: Any
    ) -> None:
        backward(accelerator, *args, **more)
        self._line = line()
        if (loop := loops.current_loop()) is not None and loop.turn in self._loaded:
            self._turns[loop.turn] = loop

    def _save_state(
        self, save: Any, accelerator: Any, /, output_dir: Any = None, *args: Any, **more: Any
    ) -> Any:
        project = accelerator.project_configuration
        own = copy.copy(project)
        own.automatic_checkpoint_naming, accelerator.project_configuration = False, own
        try:
            return save(accelerator, self._folder / "state", *args, **more)
        finally:
            accelerator.project_configuration = project

    def _before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        stepped = set(map(id, parameters_of(optimizer)))
        models = [(one, model) for one in self._accelerators for model in one._models]
        for number, (accelerator, model) in enumerate(models):
            backend = _backend_of(accelerator, model, optimizer)
            if self._finish is None and not stepped.isdisjoint(map(id, backend.parameters)):
                self._finish = optimizer, self._begin_update(number, accelerator, backend)

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self._finish is not None and self._finish[0] is optimizer:
            (_optimizer, finish), self._finish = self._finish, None
            finish()

    def _begin_update(self, model: int, accelerator: Any, backend: Backend) -> Callable[[], None]:
        done = self._updates.get(model, 0)
        key, loaded = (model, done + 1), self._batches(backend.axes.data, (model, done + 1), done)
        is_native = accelerator.state.megatron_lm_plugin is None
        snapshots = Snapshots(backend, is_native=is_native, narrows=accelerator.native_amp)
        (weights, buffers), gradients = snapshots.model(), snapshots.gradients()
        settings, threads = snapshots.settings(), torch.get_num_threads()
        call = functools.partial(records.Call, key, model, done + 1, done, done, self._line)
        self._write(
            call(
                False,
                loaded.total,
                loaded.batches,
                False,
                threads,
                snapshots.tolerance,
                weights,
                {},
            )
        )
        self._write(records.Reduced(key, 0.0, gradients, buffers))

        def finish() -> None:
            self._updates[model] = done + 1
            after = snapshots.model()[0]
            self._write(records.Updated(key, model, done + 1, key, False, {}, settings, 0.0, after))
            if min(self._updates.values()) >= self._most_updates:
                self._end(backend.axes.world)

        return finish

    def _batches(self, data: Communicator, key: Any, step: int) -> records.Loaded:
        """Those since the last update. Positions count from the step's first."""
        turns, self._turns = self._turns, {}
        total, batches, loader = 0, {}, 0
        for turn, loop in turns.items():
            if data.rank not in turn.layout.repeats:
                batches[total + data.rank] = self._loaded[turn]
            total += data.size - len(turn.layout.repeats)
            loader = self._loaders.get(loop.loader._source, 0)
        loaded = records.Loaded(key, loader, step, total, batches, reads_own=False)
        self._write(loaded)
        return loaded


def _backend_of(accelerator: Any, model: Any, optimizer: Optimizer) -> Backend:
    if (reduction := reduction_of(model)) is not None:
        backend = copy.copy(reduction.backend)
    else:
        axes = Axes.of(accelerator.state.grid or loops.world())
        backend = Backend(Setup(axes=axes, model=model, optimizers=[]))
        backend.parameters = list(model.parameters())
    backend.optimizers = [optimizer]
    return backend
