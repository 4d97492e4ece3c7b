"""In each of the script's processes: wrappers around Paceline's calls, which record what they see.

They live here, and not as hooks in each part, so that a run that is not verified pays nothing.
"""

import contextlib
import itertools
import os
import random
import sys
import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline import compat
from paceline.checkpoint import Checkpoints
from paceline.checkpoint.storage import Storage, storage_at
from paceline.compat.state import is_initialized
from paceline.data import Step, Steps
from paceline.data.checks import fingerprint_batch
from paceline.data.source import length_of
from paceline.engine import Engine
from paceline.engine.step import Microbatch, TrainStep
from paceline.group import Communicator, Grid, Group, group as groups
from paceline.optim.optimizers import parameters_of
from paceline.parallel import DDP, FSDP
from paceline.tensors.rng import derive_seed, global_rng_state
from paceline.tracking import Tracker
from paceline.urls import Location
from paceline.verification import accelerate_probes, records, variables, wrapping
from paceline.verification.accelerate_probes import AccelerateProbes
from paceline.verification.snapshots import Snapshots
from paceline.verification.wrapping import line, without_sinks, wrap

_COLLECTIVES = {
    Group: ("broadcast", "gather", "reduce"),
    dist: (
        *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all"),
        *("all_to_all_single", "broadcast", "broadcast_object_list", "gather", "reduce", "scatter"),
        *("reduce_scatter", "reduce_scatter_tensor"),
    ),
}
_STRATEGIES_CODE = ("paceline.", "deepspeed.", "megatron.", "torch.distributed.")
_MOST_AHEAD = 10  # One engine may make this many times the updates while another catches up.


@dataclass
class _Watched:
    """An engine. Its `name` is the same in a run where other processes build more of them."""

    name: Hashable
    snapshots: Snapshots
    spans_job: bool
    calls: int = 0
    updates: int = 0


def install(
    folder: Path,
    updates: int,
    force_bitwise: bool,
    may_resume: bool,
    steps: tuple[int, ...] | None = None,
) -> None:
    """`folder` is this run's own. The process ends once the script has made that many updates.

    With `steps`, as `AccelerateProbes` takes them, Paceline stands in for Accelerate.
    """
    rank = int(os.environ["RANK"])
    _seed(rank)
    writer = records.Writer(folder, rank)
    (training := _Training(writer, updates, force_bitwise)).install()
    if steps is not None:
        compat.install(exact=True)
        AccelerateProbes(writer, folder, updates, steps, training.end).install()
    _Saving(writer, folder, may_resume).install()
    wrap(Tracker, "__init__", without_sinks)
    wrap(warnings, "formatwarning", _at_scripts_line)


def _seed(rank: int) -> None:
    """A script without a seed must start both runs alike. Its processes still differ."""
    value = derive_seed("verify", rank) % 2**32
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
    vars(groups)["secrets"] = types.SimpleNamespace(randbits=lambda bits: value)


def _at_scripts_line(plain: Any, message: Any, kind: Any, file: str, *more: Any) -> Any:
    """A warning that is meant for the caller's line finds a wrapper's."""
    if file not in (__file__, wrapping.__file__, accelerate_probes.__file__):
        return plain(message, kind, file, *more)
    file, _, number = line().rpartition(":")
    return plain(message, kind, file, int(number))


class _Saving:
    """Saves go to the run's own folder. Until the first, a load reads the script's."""

    def __init__(self, writer: records.Writer, folder: Path, may_resume: bool) -> None:
        self._writer = writer
        self._folder = folder
        self._may_resume = may_resume
        self._originals: dict[Location, Storage] = {}
        self._loads = itertools.count()

    def install(self) -> None:
        wrap(Checkpoints, "__init__", self._init)
        wrap(Checkpoints, "load", self._load)

    def _init(self, init: Any, checkpoints: Checkpoints, /, *args: Any, **kwargs: Any) -> None:
        init(checkpoints, *args, **kwargs)
        own = self._folder / f"checkpoints-{derive_seed(checkpoints._folder):x}"
        self._originals[own], checkpoints._storage = checkpoints._storage, storage_at(own)

    def _load(self, load: Any, checkpoints: Checkpoints, /, *args: Any, **kwargs: Any) -> Any:
        own = checkpoints._storage
        if own.folder.exists() or not self._may_resume:
            return load(checkpoints, *args, **kwargs)
        checkpoints._storage = self._originals[own.folder]
        try:
            step = load(checkpoints, *args, **kwargs)
        finally:
            checkpoints._storage = own
        self._writer.write(records.Resumed(next(self._loads), step))
        return step


class _Training:
    def __init__(self, writer: records.Writer, updates: int, force_bitwise: bool) -> None:
        self._write = writer.write
        self._updates = updates
        self._force_bitwise = force_bitwise
        self._engines: WeakKeyDictionary[TrainStep, _Watched] = WeakKeyDictionary()
        self._updating: list[_Watched] = []
        self._alike: Counter[int] = Counter()
        self._loaders: WeakKeyDictionary[Steps[Any], int] = WeakKeyDictionary()
        self._numbers = itertools.count()
        self._given: Counter[int] = Counter()  # The steps of each loader so far.
        self._call: Hashable = None  # The key of the one under way.
        self._is_updating = False
        self._stepping: tuple[Optimizer, Callable[[float], None]] | None = None
        self._plain_updates = itertools.count()
        self._draws = 0  # Of the global generators, when the script last got control.

    def install(self) -> None:
        wrap(Steps, "__init__", self._steps)
        wrap(Steps, "_next", self._next)
        wrap(Engine, "__init__", self._engine)
        wrap(TrainStep, "backward", self._backward)
        wrap(Microbatch, "forward", self._forward)
        wrap(Engine, "step", self._step)
        register_optimizer_step_pre_hook(self._before_optimizer)
        register_optimizer_step_post_hook(self._after_optimizer)
        for owner, names in _COLLECTIVES.items():
            for name in names:
                wrap(owner, name, self._collective)

    def _steps(self, init: Any, steps: Steps[Any], /, world: Any, loader: Any, **more: Any) -> None:
        self._loaders[steps] = number = next(self._numbers)
        generators = variables.own_generators(loader)
        self._write(records.Loader(number, length_of(loader), generators, line()))
        init(steps, world, loader, **more)

    def _next(self, read: Any, steps: Steps[Any], epoch: Any) -> Step[Any]:
        step: Step[Any] = read(steps, epoch)
        loader, assigned = self._loaders[steps], step._assignment
        self._given[loader] += 1
        self._write(
            records.Loaded(
                key=(loader, self._given[loader]),
                loader=loader,
                step=step.index,
                total=sum(assigned.counts),
                batches=_by_position(step.batches, steps._comm),
                reads_own=assigned.reads_own,
            )
        )
        self._has_drawn(steps._comm)
        return step

    def _engine(self, init: Any, engine: Engine, /, world: Any, *args: Any, **more: Any) -> None:
        tensor = 1  # The processes that one step cannot do without.
        if isinstance(world, Grid):
            tensor = world.world.size // world.data.size * world.expert.size
        self._write(records.Building(None, more.get("bitwise") is True, tensor))
        if self._force_bitwise and more.get("bitwise", False) is False:
            more["bitwise"] = True
        init(engine, world, *args, **more)
        backend, strategy = engine._backend, more.get("strategy", DDP())
        narrows = bool(backend.precision or getattr(strategy, "compression", None))
        snapshots = Snapshots(backend, is_native=isinstance(strategy, DDP | FSDP), narrows=narrows)
        kind, comm = derive_seed(backend.state.shapes()), backend.axes.world
        self._alike[kind] += 1
        watched = _Watched((kind, self._alike[kind]), snapshots, comm.size == comm.context.size)
        self._engines[engine._train_step] = watched
        self._has_drawn(comm)

    def _backward(
        self, backward: Any, train: TrainStep, loss_fn: Any, step: Any, whole: Any
    ) -> Any:
        if not isinstance(step, Step | list | tuple):
            return backward(train, loss_fn, step, whole)  # It raises.
        watched, data = self._engines[train], train.data
        watched.calls += 1
        key, batches = (
            (watched.name, watched.calls),
            step.batches if isinstance(step, Step) else step,
        )
        drew = self._has_drawn(data)
        if train.buffers is not None:  # As the call itself would, with what `predict` wrote.
            train.buffers.settle()
        train.replicas.merge()
        weights, buffers = watched.snapshots.model()
        self._write(
            records.Call(
                key=key,
                engine=watched.name,
                number=watched.calls,
                updates=watched.updates,
                step=step.index if isinstance(step, Step) else watched.updates,
                line=line(),
                is_list=not isinstance(step, Step),
                total=sum(data.all_gather("backward", len(batches))),
                batches=_by_position(batches, data),
                drew=drew,
                threads=torch.get_num_threads(),
                tolerance=watched.snapshots.tolerance,
                weights=weights,
                buffers=buffers,
            )
        )
        outer, self._call = self._call, key
        try:
            result = backward(train, loss_fn, step, whole)
        finally:
            self._call = outer
        gradients, (_, buffers) = watched.snapshots.gradients(), watched.snapshots.model()
        self._write(records.Reduced(key, float(result.loss), gradients, buffers))
        return result

    def _forward(self, forward: Any, microbatch: Microbatch) -> None:
        if microbatch.context.is_idle or not microbatch._step.backend.computes_loss:
            forward(microbatch)
            return
        function, data = microbatch._local.loss_fn, microbatch._step.data
        before = variables.digests_from(function)
        forward(microbatch)
        after = variables.digests_from(function)
        position = microbatch._index * data.size + data.rank
        self._write(
            records.Forward(
                key=(self._call, position),
                call=self._call,
                position=position,
                loss=float(microbatch._loss.detach()),
                weight=float(microbatch.weight),
                draws=_draws(data),
                variables=before,
                changed=[name for name in before if before[name] != after.get(name)],
            )
        )

    def _step(self, step: Any, engine: Engine) -> Any:
        self._is_updating = True
        try:
            finish = self._begin_update(engine._train_step)
            update = step(engine)
        finally:
            self._is_updating = False
        finish(float(update.grad_norm))
        return update

    def _before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """The script may step an optimizer by itself."""
        if self._is_updating or self._stepping is not None:
            return
        stepped = set(map(id, parameters_of(optimizer)))
        for train, watched in self._engines.items():
            if watched.calls and not stepped.isdisjoint(map(id, train.backend.parameters)):
                self._stepping = optimizer, self._begin_update(train)
        # Without an Engine nothing would end it, and its checkpoints are not Paceline's.
        if not (self._alike or is_initialized()) and next(self._plain_updates) == self._updates:
            self.end(None)

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping is not None and self._stepping[0] is optimizer:
            (_optimizer, finish), self._stepping = self._stepping, None
            finish(0.0)

    def _begin_update(self, train: TrainStep) -> Callable[[float], None]:
        """What it returns takes the gradient's norm, after the update."""
        watched, comm = self._engines[train], train.backend.axes.world
        snapshots, drew = watched.snapshots, self._has_drawn(comm)
        gradients, settings = snapshots.gradients(), snapshots.settings()

        def finish(norm: float) -> None:
            watched.updates += 1
            self._write(
                records.Updated(
                    key=(watched.name, watched.updates),
                    engine=watched.name,
                    number=watched.updates,
                    call=(watched.name, watched.calls),
                    drew=drew | self._has_drawn(comm),
                    gradients=gradients,
                    settings=settings,
                    norm=norm,
                    weights=snapshots.model()[0],
                )
            )
            if watched.spans_job:
                self._updating += [watched] * (watched.updates == 1)
                least = min(one.updates for one in self._updating)
                if least >= self._updates or watched.updates >= _MOST_AHEAD * self._updates:
                    self.end(comm)

        return finish

    def _collective(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        is_scripts = caller.startswith("torch.distributed.nn") or not caller.startswith(
            _STRATEGIES_CODE
        )
        if self._call is not None and is_scripts:
            self._write(records.Collective(self._call, original.__name__, line()))
        return original(*args, **kwargs)

    def _has_drawn(self, comm: Communicator) -> bool:
        """Since it was last asked."""
        before, self._draws = self._draws, _draws(comm)
        return before != self._draws

    def end(self, world: Communicator | None) -> None:
        """Not by an exception: the script's `finally` might save these weights over real ones."""
        if world is not None:
            world.context.late_checks.make_all()
        self._write(records.Stopped(None))
        try:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):  # The script may have closed it.
                    stream.flush()
            if world is not None:
                world.barrier("the end of paceline verify")
        finally:
            os._exit(0)


def _by_position(batches: Sequence[Any], comm: Communicator) -> dict[int, int]:
    return dict(zip(itertools.count(comm.rank, comm.size), map(fingerprint_batch, batches)))


def _draws(comm: Communicator) -> int:
    return fingerprint_batch(global_rng_state(comm.device))
