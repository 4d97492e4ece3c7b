"""In a planned process: wrappers around Paceline's calls, which note memory and skip all files."""

import contextlib
import dataclasses
import io
import itertools
import os
import pickle
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch

from paceline._torch.tensors import local, operands_of
from paceline.checkpoint import Checkpoints
from paceline.engine import Engine
from paceline.engine.step import Microbatch, TrainStep
from paceline.group import Group
from paceline.group.bootstrap import startup
from paceline.group.exiting import before_exit, has_crashed
from paceline.model import buffers, replicas
from paceline.model.loading import Unmatched
from paceline.parallel import DDP, FSDP
from paceline.parallel.backend import Backend
from paceline.parallel.fsdp import collectives
from paceline.planning.fake_tensors import FakeTensors
from paceline.planning.figures import Figures, Kind
from paceline.planning.memory import Ledger
from paceline.planning.peers import PlannedContext
from paceline.planning.traffic import Traffic
from paceline.tracking import Tracker
from paceline.verification.wrapping import without_sinks, wrap

# The optimizer's state exists only after the first, so the second has the peak.
_UPDATES = 2
_ON_A_MACHINE = 8


def install(folder: Path, size: int) -> None:
    """The launcher has started one process for each stage. Each ends by writing to `folder`."""
    os.dup2(2, 1)  # The command's own output is the plan.
    _Planning(folder, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), size).install()
    wrap(Tracker, "__init__", without_sinks)
    for name in ("save", "load", "wait", "mark"):
        wrap(Checkpoints, name, _nothing)
    wrap(torch, "save", _only_to_memory)  # The weights have no values.
    wrap(safetensors.torch, "save_file", _nothing)
    for name in ("load_weights", "init_weights"):
        wrap(Engine, name, _as_if_filled)
    wrap(Engine, "predict", lambda predict, *a, **k: itertools.islice(predict(*a, **k), 1))
    for module in replicas, buffers:  # It would read every weight.
        wrap(module, "hashes_of", lambda _, tensors: [0] * len(tensors))
    wrap(collectives, "use_direct_collectives", _nothing)  # As on an accelerator.
    warnings.filterwarnings("ignore", "backward got the same")  # From imagined peers.


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _only_to_memory(save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, io.BytesIO):
        save(obj, f, *args, **kwargs)


def _as_if_filled(_: Any, engine: Engine, *args: Any, **kwargs: Any) -> Unmatched:
    engine._backend.state.meta_init.filled()
    return Unmatched([], [])


class _Planning:
    def __init__(self, folder: Path, stage: int, stages: int, size: int) -> None:
        self._folder, self._stage, self._stages = folder, stage, stages
        self._ledger, self._traffic = Ledger(), Traffic()
        self._mode = FakeTensors(self._ledger, self._traffic)
        self._context = PlannedContext(folder, stage, stages, size, self._ledger, self._traffic)
        self._strategies: dict[Backend, Any] = {}
        self._updates: Counter[Backend] = Counter()
        self._sent: dict[str, int] = {}
        self._batches = self._unsharded = 0

    def install(self) -> None:
        wrap(startup, "_start", lambda *_: self._context.start())
        wrap(startup, "_refuse_conflicts", _nothing)
        wrap(Group, "grid", self._grid)
        wrap(Engine, "__init__", self._engine)
        wrap(TrainStep, "backward", self._backward)
        wrap(Microbatch, "forward", self._forward)
        wrap(Microbatch, "backward", self._microbatch_backward)
        wrap(Engine, "step", self._step)
        wrap(torch.UntypedStorage, "resize_", self._resize)
        wrap(torch.UntypedStorage, "size", self._size)
        before_exit(self._at_exit)
        self._mode.__enter__()  # type: ignore[no-untyped-call]

    def _grid(self, grid: Any, world: Group, /, **sizes: Any) -> Any:
        stages = sizes.get("pipeline", 1)
        if type(stages) is int and self._stages == 1 < stages and not world.size % stages:
            self._end(stages)
        return grid(world, **sizes)

    def _engine(self, init: Any, engine: Engine, /, world: Any, *args: Any, **more: Any) -> None:
        strategy = more.get("strategy", DDP())
        if not isinstance(strategy, DDP | FSDP) or getattr(strategy, "cpu_offload", False):
            raise ValueError("paceline plan covers DDP, and FSDP without cpu_offload.")
        if isinstance(strategy, FSDP) and strategy.shard_over == "node":
            tensor = world.tensor.size if hasattr(world, "tensor") else 1
            width = min(_ON_A_MACHINE, self._context.size // self._stages)
            more["strategy"] = dataclasses.replace(strategy, shard_over=max(1, width // tensor))
        init(engine, world, *args, **more | {"compile": False})
        self._strategies[engine._backend] = strategy
        for module in engine._backend.model.modules():  # It also removes older files.
            if hasattr(type(module), "save_pretrained"):
                vars(module)["save_pretrained"] = _nothing
        engine._input_check._read = True  # A large batch has no values to compare.

    def _backward(self, backward: Any, step: TrainStep, /, *args: Any) -> Any:
        with self._making("temporary"):
            result = backward(step, *args)
        self._label(step.backend)
        return result

    def _forward(self, forward: Any, microbatch: Microbatch) -> None:
        self._batches = max(self._batches, sum(microbatch._local.counts))
        with self._making("activations"):
            forward(microbatch)

    def _microbatch_backward(self, backward: Any, microbatch: Microbatch, *, sync: bool) -> None:
        backward(microbatch, sync=sync)
        self._label(backend := microbatch._step.backend)
        held = backend.unreduced_gradients()
        self._ledger.label(held, "gradients")
        self._unsharded = max(self._unsharded, sum(local(one).nbytes for one in held))

    def _step(self, step: Any, engine: Engine) -> Any:
        backend = engine._backend
        with self._making("temporary"):
            update = step(engine)
        self._label(backend)
        self._updates[backend] += 1
        if backend is next(iter(self._updates)):  # With several engines, once round all of them.
            self._sent = self._traffic.by_axis(backend.axes)
            self._traffic.clear()
            if self._updates[backend] == _UPDATES:
                self._end(self._figures())
        return update

    def _resize(self, resize: Any, storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type == "cpu":
            self._ledger.note_resize(storage, size)
        return resize(storage, size) if storage.resizable() else storage

    def _size(self, size: Any, storage: torch.UntypedStorage) -> Any:
        """A very large one is a mapping, which only the ledger resizes."""
        return size(storage) if storage.resizable() else self._ledger.block_of(storage).size

    @contextlib.contextmanager
    def _making(self, kind: Kind) -> Iterator[None]:
        if not self._batches:
            self._traffic.clear()  # Of building the engines.
        earlier, self._ledger.making = self._ledger.making, kind
        try:
            yield
        finally:
            self._ledger.making = earlier

    def _label(self, backend: Backend) -> None:
        for known in self._strategies:
            self._ledger.label([*known.parameters, *known.model.buffers()], "weights")
        self._ledger.label((parameter.grad for parameter in backend.parameters), "gradients")
        states = [list(optimizer.state.values()) for optimizer in backend.optimizers]
        self._ledger.label(operands_of(states), "optimizer state")

    def _figures(self) -> Figures:
        backend = next(iter(self._updates))
        axes, strategy = backend.axes, self._strategies[backend]
        names = ("data", "tensor", "context", "pipeline", "expert")
        checkpoints = (getattr(one, "gradient_checkpointing", 0) for one in backend.model.modules())
        peak, largest = self._ledger.peak()
        return Figures(
            grid={name: getattr(axes, name).size for name in names},
            strategy=type(strategy).__name__,
            settings={key: one for key, one in vars(strategy).items() if isinstance(one, bool)},
            updates=self._updates[backend],
            batches=self._batches,
            peak=peak,
            largest_activation=largest,
            sent=self._sent,
            unsharded=self._unsharded,
            recomputes=strategy.activation_checkpointing or any(checkpoints),
            guessed=sorted(self._mode.guessed),
        )

    def _at_exit(self) -> list[BaseException]:
        if self._updates and not has_crashed():
            self._end(self._figures())
        return []

    def _end(self, found: Figures | int) -> NoReturn:
        """With the figures, or with the number of stages for which to start again."""
        (self._folder / f"{self._stage}.pickle").write_bytes(pickle.dumps(found))
        if isinstance(found, Figures) and (world := startup.started_world()) is not None:
            world.barrier()  # Or a later stage would lose its peer.
        sys.stderr.flush()
        sys.stdout.flush()
        os._exit(0)
