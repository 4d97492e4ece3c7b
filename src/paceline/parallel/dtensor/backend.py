"""What FSDP and tensor parallelism share: parameters that are DTensors, beside plain ones."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from paceline._torch.autograd import hooks_of
from paceline._torch.dtensor import keep_generators, wrap
from paceline._torch.tensors import local
from paceline.optim import gradients
from paceline.optim.grad_norm import LocalGradients
from paceline.parallel.backend import Backend, Setup
from paceline.parallel.dtensor.global_tensor import global_class
from paceline.parallel.dtensor.ordered import OrderedReplicas
from paceline.tensors.device import Number
from paceline.tensors.memory import bundles
from paceline.tensors.sharded import call_on_whole, is_dtensor


class DTensorBackend(Backend):
    """The script sees its DTensors as `GlobalTensor`s.

    Attributes:
        sharded: those of `parameters` that are DTensors.
        kind: their class.
        ordered: under `bitwise`, what sums the replicas' gradients.
    """

    shards_gradients = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._replicas: Sequence[nn.Parameter] = ()
        self._bundle_bytes = 0.0
        self.ordered: OrderedReplicas | None = None
        self.kind = DTensor if setup.bare_dtensors else global_class(self.axes.world)

    def take_parameters(self) -> None:
        self.sharded: list[Any] = list(filter(is_dtensor, self.model.parameters()))
        for parameter in self.sharded:
            parameter.__class__ = self.kind
        if self.sharded and self.kind is not DTensor:
            keep_generators(self.sharded[0].device_mesh)
        for optimizer in self.optimizers:
            states = list(optimizer.state.items())
            optimizer.state.clear()  # With their class, the parameters' hashes may have changed.
            optimizer.state.update(states)
            for _, state in states:
                for value in state.values() if isinstance(state, dict) else ():
                    if type(value) is DTensor:
                        value.__class__ = self.kind
        super().take_parameters()

    def sum_as_replicas(self, parameters: Sequence[nn.Parameter], bundle_bytes: float) -> None:
        """Name the parameters of which every rank of `comm` holds the same part."""
        self._replicas, self._bundle_bytes = parameters, bundle_bytes
        if self.bitwise:
            self.ordered = OrderedReplicas(self.comm, parameters, bundle_bytes)

    def begin(self) -> None:
        super().begin()
        if self.ordered is not None:
            self.ordered.begin()

    def after_pass(self, *, sync: bool) -> None:
        if self.ordered is not None:
            self.ordered.add(is_last=sync)

    def wait(self) -> None:
        if self.ordered is not None:
            self.ordered.finish()
        elif self.comm.size > 1:
            self._all_reduce_replicas()

    def whole_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        self._shard_gradients()
        return ((one, local(one.grad)) for one in self._replicas if one.grad is not None)

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        self._shard_gradients()
        super().finish(factor, used)

    def _shard_gradients(self) -> None:
        """Each as its parameter is, whatever the script has assigned."""
        for parameter in self.parameters:
            if (gradient := parameter.grad) is None:
                continue
            if getattr(gradient, "placements", None) != getattr(parameter, "placements", None):
                parameter.grad = torch.empty_like(parameter).copy_(gradient.detach())
            elif type(gradient) is DTensor:
                gradient.__class__ = self.kind

    def local_gradients(self) -> list[LocalGradients]:
        self._shard_gradients()
        stored: dict[tuple[torch.device, int], list[Tensor]] = {}
        for parameter in self.parameters:
            if parameter.grad is not None:
                shard, copies = local(parameter.grad), self.axes.world.size // _parts(parameter)
                stored.setdefault((shard.device, copies), []).append(shard)
        return [LocalGradients(tensors, copies) for (_, copies), tensors in stored.items()]

    @torch.no_grad()
    def _all_reduce_replicas(self) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in self._replicas:
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                by_dtype.setdefault(parameter.dtype, []).append(local(parameter.grad))
        for alike in by_dtype.values():
            for bundle in bundles(alike, self._bundle_bytes):
                gradients.all_reduce(self.comm, bundle)


def place_gradients(leaf: Tensor) -> None:
    """A split parameter's gradient may come whole, or as a part of a sum."""
    if isinstance(leaf, DTensor):
        leaf.register_hook(_Placing(leaf.device_mesh, leaf.placements))


def give_hooks_wholes(leaf: DTensor) -> None:
    """The script's own hooks, which it may have added since the last call."""
    hooks = hooks_of(leaf).on_gradient or {}
    for key, hook in hooks.items():
        if not isinstance(hook, _Placing) and getattr(hook, "func", None) is not call_on_whole:
            hooks[key] = functools.partial(call_on_whole, hook, leaf.placements)


class _Placing(NamedTuple):
    mesh: Any
    placements: Any

    def __call__(self, gradient: Any) -> Any:
        if gradient is not None and not isinstance(gradient, DTensor):
            gradient = wrap(DTensor, gradient, self.mesh, (Replicate(),) * self.mesh.ndim)
        if gradient is None or gradient.placements == self.placements:
            return gradient
        return gradient.redistribute(placements=self.placements)


def _parts(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in axes if not placement.is_replicate())
