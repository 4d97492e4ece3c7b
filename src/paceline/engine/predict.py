"""`Engine.predict`: a function of each batch, in eval mode and without gradients."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import nn

from paceline.data.one_pass import one_batch_per_rank
from paceline.data.sharder import BatchSharder
from paceline.data.source import Epoch
from paceline.engine.step import NO_BATCH, take_turn
from paceline.parallel.backend import Backend
from paceline.tensors.device import to_device
from paceline.tensors.rng import Generators, derive_seed


def predictions(
    backend: Backend, function: Callable[[Any], Any], sharder: BatchSharder, seed: int, loop: int
) -> Generator[Any, None, None]:
    """Modes, generators and autocast are set for each batch alone, never across a `yield`."""
    comm, registry = backend.comm, backend.registry
    generators, evaluating = Generators(backend.device), _EvalMode(backend.model)
    sharded, number, trace = registry.has_sharded, comm.rank, 0
    for global_batch in one_batch_per_rank(
        sharder, backend.group, Epoch(seed, None), in_step=sharded
    ):
        rounds = max(global_batch.counts) if sharded else len(global_batch.batches)
        for round in range(rounds):
            real = round < len(global_batch.batches)
            batch = to_device(global_batch.batches[round], backend.device) if real else NO_BATCH
            tracking = comm.tracked("predict") if sharded else contextlib.nullcontext()
            outer, registry.trace = registry.trace, trace
            with tracking, torch.no_grad(), evaluating, generators:
                generators.seed(derive_seed(seed, number))
                with take_turn(backend, function, batch, round >= min(global_batch.counts)) as turn:
                    pass
            trace, registry.trace = registry.trace, outer
            if real and turn is not None:
                number += comm.size
                with comm.inside_loop(loop):
                    yield turn.returned
    if trace:
        comm.barrier(f"predict through the sharded units {trace:x}")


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
