"""The back end for split layers or experts, alone or with replicas that get other batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from paceline._torch.tensors import local
from paceline.group.subgroups import mesh_of
from paceline.model.meta_init import allocate, allocate_shards
from paceline.model.parameters import keeping_parameters, rebinding
from paceline.model.placement import MESSAGE_BYTES, broadcast_weights
from paceline.optim.optimizers import sparse_parameters
from paceline.parallel.backend import Setup, apply_float8_and_compile
from paceline.parallel.dtensor.backend import DTensorBackend, give_hooks_wholes, place_gradients
from paceline.parallel.dtensor.global_tensor import as_class
from paceline.parallel.expert.weights import expert_axes, split_experts
from paceline.parallel.tensor.styles import split_layers
from paceline.tensors.sharded import is_expert


class SplitBackend(DTensorBackend):
    def __init__(
        self,
        setup: Setup,
        layers: dict[nn.Module, Any],
        experts: dict[nn.Module, str],
        bucket_bytes: float = MESSAGE_BYTES,
    ) -> None:
        super().__init__(setup)
        model = setup.model
        if sparse_parameters(model):
            raise ValueError("A model with split layers or experts cannot have sparse gradients.")
        split = list(layers)
        apply_float8_and_compile(setup)
        broadcast_weights(self.axes.world, model)
        with rebinding(model, setup.optimizers):
            split_layers(model, layers, mesh_of(data=self.comm, tensor=self.axes.tensor)["tensor"])
            for module in experts:
                split_experts(module, mesh_of(expert=self.axes.expert), self.axes.expert)
            allocate(model, self.device)
            allocate_shards(model, self.device)
            with keeping_parameters(model):
                model.to(self.device)
        self.take_parameters()
        self.sum_as_replicas(self.parameters, bucket_bytes)
        if self.axes.expert.size > 1:
            self.dispatch_to(experts, expert_axes(self.axes, self.comm.size)["shard"])
        self._served: dict[
            Tensor, Tensor
        ] = {}  # The experts' gradients from dummy batches' passes.
        self._unwatched = self.parameters
        self._used: list[bool] = []
        self._compiled = [p for p in self.sharded if not is_expert(p)] if setup.compile else []
        for layer in split:
            _SplitLayer(layer, self.kind)

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        tracked = self.axes.tensor.tracked("a split model's forward pass")
        with tracked, as_class(self._compiled, DTensor):
            return super().forward(function, batch)

    def begin(self) -> None:
        super().begin()
        self._served.clear()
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

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        if self.mixtures is None or not loss.requires_grad:
            super().dummy_backward(loss, sync=sync)
            return
        leaves = [*self.trainable(), *self.anchors]
        with self.reducing(sync), self.masking_tokens():
            found = torch.autograd.grad(loss, leaves, allow_unused=True)
        for leaf, gradient in zip(leaves, found, strict=True):
            if gradient is not None and is_expert(leaf):
                self._served[leaf] = local(gradient) + self._served.get(leaf, 0)

    def wait(self) -> None:
        if self.ordered is None:
            self._used = super().used()
        else:
            self._used = [id(parameter) in self.ordered.reached for parameter in self.parameters]
        while self._served:  # Only now: they do not show that any batch counted.
            parameter, gradient = self._served.popitem()
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).add_(gradient)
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
