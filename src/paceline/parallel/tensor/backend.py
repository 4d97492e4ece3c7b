"""The back end for split layers, alone or with replicas that get other batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from paceline.group.subgroups import mesh_of
from paceline.model.meta_init import allocate, allocate_shards
from paceline.model.parameters import keeping_parameters, rebinding
from paceline.model.placement import MESSAGE_BYTES, broadcast_weights
from paceline.optim.optimizers import sparse_parameters
from paceline.parallel.backend import Setup, apply_float8_and_compile
from paceline.parallel.dtensor.backend import DTensorBackend, give_hooks_wholes, place_gradients
from paceline.parallel.dtensor.global_tensor import as_class
from paceline.parallel.tensor.styles import split_layers


class TensorParallelBackend(DTensorBackend):
    def __init__(
        self, setup: Setup, layers: dict[nn.Module, Any], bucket_bytes: float = MESSAGE_BYTES
    ) -> None:
        super().__init__(setup)
        model = setup.model
        if sparse_parameters(model):
            raise ValueError("A model with split layers cannot have sparse gradients.")
        split = list(layers)
        apply_float8_and_compile(setup)
        broadcast_weights(self.axes.world, model)
        with rebinding(model, setup.optimizers):
            split_layers(model, layers, mesh_of(data=self.comm, tensor=self.axes.tensor)["tensor"])
            allocate(model, self.device)
            allocate_shards(model, self.device)
            with keeping_parameters(model):
                model.to(self.device)
        self.take_parameters()
        self.sum_as_replicas(self.parameters, bucket_bytes)
        self._unwatched = self.parameters
        self._used: list[bool] = []
        self._compiled = self.sharded if setup.compile else []
        for layer in split:
            _SplitLayer(layer, self.kind)

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        tracked = self.axes.tensor.tracked("a split model's forward pass")
        with tracked, as_class(self._compiled, DTensor):
            return super().forward(function, batch)

    def begin(self) -> None:
        super().begin()
        for parameter in self._unwatched:
            if parameter.requires_grad:
                place_gradients(parameter)
        self._unwatched = [p for p in self._unwatched if not p.requires_grad]
        for parameter in self.sharded:
            give_hooks_wholes(parameter)

    @contextlib.contextmanager
    def reducing(self, sync: bool) -> Iterator[None]:
        # A weight that the loss also reads outside its layer gets a plain gradient as well.
        with self.axes.tensor.tracked("a split model's backward pass"), implicit_replication():
            yield
        self.after_pass(sync=sync)

    def wait(self) -> None:
        if self.ordered is None:
            self._used = super().used()
        else:
            self._used = [id(parameter) in self.ordered.reached for parameter in self.parameters]
        super().wait()

    def used(self) -> list[bool]:
        return self._used


class _SplitLayer:
    """While it runs, its weights are plain DTensors, whose rules are what splits it."""

    def __init__(self, layer: nn.Module, kind: type[DTensor]) -> None:
        self._weights = [weight for weight in layer.parameters() if isinstance(weight, kind)]
        self._calls: list[contextlib.ExitStack] = []
        layer.register_forward_pre_hook(self._before)
        layer.register_forward_hook(self._after, always_call=True)

    def _before(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._calls.append(contextlib.ExitStack())
            self._calls[-1].enter_context(as_class(self._weights, DTensor))

    def _after(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._calls:
            self._calls.pop().close()
