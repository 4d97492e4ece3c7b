"""What FSDP and tensor parallelism share: parameters that are DTensors, beside plain ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from paceline._torch.autograd import hooks_of
from paceline._torch.dtensor import keep_generators, wrap
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.optim import gradients
from paceline.optim.grad_norm import LocalGradients
from paceline.parallel.backend import Backend, Setup
from paceline.parallel.dtensor.global_tensor import global_class
from paceline.parallel.dtensor.ordered import OrderedReplicas
from paceline.parallel.expert.dispatch import Mixtures
from paceline.tensors.device import Number
from paceline.tensors.memory import bundles
from paceline.tensors.sharded import call_on_whole, count_parts, is_dtensor, is_expert


class DTensorBackend(Backend):
    """The script sees its DTensors as `GlobalTensor`s.

    Attributes:
        sharded: those of `parameters` that are DTensors.
        kind: their class.
        ordered: under `bitwise`, what sums the replicas' gradients.
        mixtures: on a grid with an expert axis, what sends the tokens to their experts.
    """

    shards_gradients = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._replicas: Sequence[nn.Parameter] = ()
        self._experts: Sequence[nn.Parameter] = ()
        self._expert_copies = self.comm.alone
        self._bundle_bytes = 0.0
        self.mixtures: Mixtures | None = None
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
        """Name the parameters of which every rank of `comm` holds the same part, or any expert."""
        self._replicas = [parameter for parameter in parameters if not is_expert(parameter)]
        self._experts, self._bundle_bytes = list(filter(is_expert, parameters)), bundle_bytes
        if self.bitwise:
            self.ordered = OrderedReplicas(self.comm, parameters, bundle_bytes)

    def dispatch_to(self, experts: dict[nn.Module, str], copies: Communicator) -> None:
        """Call once they are split. `copies` sum the gradients of those that are replicas."""
        self.mixtures, self._expert_copies = Mixtures(self.axes, experts), copies

    def replicated(self) -> list[Tensor]:
        return list(self._replicas)

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        if self.mixtures is not None:  # At once, since a pipeline's stage may have no experts.
            self.mixtures.join()
        return super().forward(function, batch)

    @contextlib.contextmanager
    def masking(self, is_masked: Tensor) -> Iterator[None]:
        others = [leaf for leaf in self.trainable() if not is_expert(leaf)]
        with gradients.masking(others, is_masked), self.masking_tokens(is_masked):
            yield

    def masking_tokens(self, is_masked: Tensor | None = None) -> AbstractContextManager[None]:
        """Experts get other ranks' gradients too, so this rank's are masked on their way there."""
        if self.mixtures is None:
            return contextlib.nullcontext()
        always = torch.ones((), dtype=torch.bool, device=self.device)
        return self.mixtures.masking(always if is_masked is None else is_masked)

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
            self._all_reduce(self.comm, self._replicas)
            self._all_reduce(self._expert_copies, self._experts)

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
                shard, copies = (
                    local(parameter.grad),
                    self.axes.world.size // count_parts(parameter),
                )
                stored.setdefault((shard.device, copies), []).append(shard)
        return [LocalGradients(tensors, copies) for (_, copies), tensors in stored.items()]

    @torch.no_grad()
    def _all_reduce(self, comm: Communicator, parameters: Sequence[nn.Parameter]) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                by_dtype.setdefault(parameter.dtype, []).append(local(parameter.grad))
        for alike in by_dtype.values() if comm.size > 1 else ():
            for bundle in bundles(alike, self._bundle_bytes):
                gradients.all_reduce(comm, bundle)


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
