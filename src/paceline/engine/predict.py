"""`Engine.predict`: a function of each batch, in eval mode and without gradients."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import nn

from paceline.data.sharder import BatchSharder
from paceline.data.source import Epoch
from paceline.model.buffers import PredictWrites
from paceline.parallel.backend import Backend
from paceline.parallel.registry import NO_BATCH, ForwardContext, extend_trace, queue_of
from paceline.tensors.device import to_device
from paceline.tensors.rng import Generators, derive_seed


def predictions(
    backend: Backend,
    function: Callable[[Any], Any],
    sharder: BatchSharder,
    seed: int,
    start: int,
    loop: int,
    writes: PredictWrites,
) -> Generator[Any, None, None]:
    """Modes, generators and autocast are set for each batch alone, never across a `yield`."""
    comm, forward = backend.axes.data, functools.partial(backend.forward, function)
    lockstep = backend.registry.needs_lockstep(comm)
    generators, evaluating = Generators(), _EvalMode(backend.model)
    queue = queue_of(backend.axes.gradient)
    position, trace = start + comm.rank, 0
    for found in sharder.one_per_rank(Epoch(seed, None), lockstep=lockstep, start=start):
        for index in range(max(found.counts) if lockstep else len(found.batches)):
            is_real = index < len(found.batches)
            batch = to_device(found.batches[index], comm.device) if is_real else NO_BATCH
            uneven = lockstep and index >= min(found.counts)
            context = ForwardContext(comm, batch, uneven, queue)
            waits = comm.tracked("predict") if lockstep else contextlib.nullcontext()
            with waits, torch.no_grad(), evaluating, generators, contextlib.closing(context):
                generators.seed(derive_seed(seed, position))
                with writes.batch(found.counts, is_real):
                    returned = context.unshared(context.run(forward))
                context.store_writes()
            trace = extend_trace(trace, context.trace) if context.trace else trace
            if is_real:
                position += comm.size
                with comm.inside_loop(loop):
                    yield returned
    if trace:
        comm.barrier(f"predict through the sharded units {trace:x}")
    writes.finish(counts_are_true=lockstep or sharder.reading != "own")


class _EvalMode:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = list(model.modules())
        # Some modules do work when their mode changes. For the rest, the flag is all there is.
        self._special = [one for one in self._modules if type(one).train is not nn.Module.train]
        self._was: list[bool] = []

    def __enter__(self) -> None:
        self._was = [module.training for module in self._modules]
        if self._special:
            self._model.eval()
        else:
            self._set([False] * len(self._modules))

    def __exit__(self, *_: object) -> None:
        if self._special:
            was = dict(zip(self._modules, self._was, strict=True))
            for module in self._special:  # Outer ones come first, so inner ones have the last word.
                module.train(was[module])
        self._set(self._was)

    def _set(self, modes: list[bool]) -> None:
        for module, mode in zip(self._modules, modes, strict=True):
            if isinstance(module, torch.jit.ScriptModule):
                module.training = mode
            else:
                module.__dict__["training"] = mode
