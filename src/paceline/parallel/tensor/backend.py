"""The back end for split layers, alone or with replicas that get other batches."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from paceline.group.subgroups import mesh_of
from paceline.model.meta_init import allocate, allocate_shards
from paceline.model.parameters import rebinding
from paceline.model.placement import MESSAGE_BYTES, broadcast_weights
from paceline.optim.optimizers import sparse_parameters
from paceline.parallel.backend import Setup, apply_float8_and_compile
from paceline.parallel.dtensor import DTensorBackend, place_gradients
from paceline.parallel.tensor.styles import split_layers


class TensorParallelBackend(DTensorBackend):
    def __init__(
        self, setup: Setup, layers: dict[nn.Module, Any], bucket_bytes: float = MESSAGE_BYTES
    ) -> None:
        super().__init__(setup)
        model = setup.model
        if sparse_parameters(model):
            raise ValueError("A model with split layers cannot have sparse gradients.")
        self._bucket_bytes = bucket_bytes
        apply_float8_and_compile(setup)
        broadcast_weights(self.axes.world, model)
        with rebinding(model, setup.optimizers):
            split_layers(model, layers, mesh_of(data=self.comm, tensor=self.axes.tensor)["tensor"])
            allocate(model, (), self.device)
            allocate_shards(model, self.device)
            model.to(self.device)
        self.take_parameters()
        self._unwatched = self.parameters
        self._used: list[bool] = []

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        with self.axes.tensor.tracked("a split model's forward pass"):
            return super().forward(function, batch)

    def begin(self) -> None:
        super().begin()
        for parameter in self._unwatched:
            if parameter.requires_grad:
                place_gradients(parameter)
        self._unwatched = [p for p in self._unwatched if not p.requires_grad]

    def reducing(self, sync: bool) -> contextlib.AbstractContextManager[object]:
        return self.axes.tensor.tracked("a split model's backward pass")

    def wait(self) -> None:
        self._used = super().used()
        self.all_reduce_gradients(self.parameters, self._bucket_bytes)

    def used(self) -> list[bool]:
        return self._used
