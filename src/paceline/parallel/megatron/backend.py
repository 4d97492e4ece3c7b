"""Megatron's back end. Its layers talk along the tensor axis, and it leaves the rest to DDP's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.model.placement import broadcast_from_main, persistent_buffers
from paceline.optim import gradients
from paceline.optim.grad_norm import LocalGradients
from paceline.parallel.backend import Backend, LocalBackend, Setup
from paceline.parallel.ddp import DDP
from paceline.parallel.ddp.backend import DDPBackend
from paceline.parallel.megatron.library import configs_of, reseed
from paceline.parallel.state import LocalShardState
from paceline.tensors.device import Number
from paceline.tensors.sharded import ShardedValue


class Slice(NamedTuple):
    """Along `dim` the whole is `stride` blocks, as a gate's and its input's, each split evenly."""

    local: Tensor
    dim: int
    stride: int
    rank: int
    size: int

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.local.shape)
        sizes[self.dim] *= self.size
        return torch.Size(sizes)

    def sharded(self, local: Tensor) -> ShardedValue:
        shards = []
        for block, part in enumerate(local.detach().chunk(self.stride, self.dim)):
            offsets = [0] * local.ndim
            offsets[self.dim] = (block * self.size + self.rank) * part.shape[self.dim]
            shards.append((offsets, part))
        return ShardedValue(self.shape, local.dtype, shards)

    def cut(self, whole: Tensor) -> Tensor:
        parts = whole.chunk(self.stride * self.size, self.dim)
        return torch.cat(parts[self.rank :: self.size], self.dim)


class MegatronBackend(Backend):
    shards_gradients = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._replicas = LocalBackend(setup) if self.comm.size == 1 else DDPBackend(setup, DDP())
        self.parameters = self._replicas.parameters
        model, configs, comm = setup.model, configs_of(setup.model), setup.axes.tensor
        self._parts: dict[Tensor, Slice] = {
            p: Slice(p, marks["partition_dim"], marks["partition_stride"], comm.rank, comm.size)
            for p in self.parameters
            if (marks := vars(p)).get("tensor_model_parallel") and comm.size > 1
        }
        self.state = _MegatronState(self.state, self._parts, comm)
        whole = [parameter for parameter in self.parameters if parameter not in self._parts]
        with comm.tracked("the sending of the main process's weights"):
            broadcast_from_main(comm, [*whole, *(one for _, one in persistent_buffers(model))])
        self._shared = dict(self._shares_of_gradients(configs)) if comm.size > 1 else {}

    def begin(self) -> None:
        self._replicas.begin()

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        reseed()
        with self.axes.tensor.tracked("a split model's forward pass"):
            return super().forward(function, batch)

    @contextlib.contextmanager
    def reducing_pass(self, loss: Tensor | None, sync: bool) -> Iterator[None]:
        tracked = self.axes.tensor.tracked("a split model's backward pass")
        with tracked, self._replicas.reducing_pass(loss, sync):
            yield

    def wait(self) -> None:
        self._replicas.wait()
        if shared := [
            p.grad.mul_(share) for p, share in self._shared.items() if p.grad is not None
        ]:
            with self.axes.tensor.tracked("the sum of gradients along the tensor axis"):
                gradients.all_reduce(self.axes.tensor, shared)

    def used(self) -> list[bool]:
        return self._replicas.used()

    def flags(self) -> list[bool]:
        return self._replicas.flags()

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        self._replicas.finish(factor, used)

    def abandon(self) -> None:
        self._replicas.abandon()

    def local_gradients(self) -> list[LocalGradients]:
        split = [parameter for parameter in self.parameters if parameter in self._parts]
        whole = [parameter for parameter in self.parameters if parameter not in self._parts]
        return [
            LocalGradients(gradients.of(split), self.comm.size),
            LocalGradients(gradients.of(whole), self.axes.world.size),
        ]

    def _shares_of_gradients(self, configs: list[Any]) -> Iterator[tuple[Tensor, float]]:
        """Whole parameters that see a part of the sequence or of the heads, and their factor."""
        by_sequence = any(config.sequence_parallel for config in configs)
        by_head = any(getattr(config, "qk_layernorm", False) for config in configs)
        for name, parameter in self.model.named_parameters():
            marks = vars(parameter)
            if marks.get("average_gradients_across_tp_domain"):
                yield parameter, 1 / self.axes.tensor.size
            elif (by_sequence and marks.get("sequence_parallel")) or (
                by_head and ("q_layernorm" in name or "k_layernorm" in name)
            ):
                yield parameter, 1.0


class _MegatronState(LocalShardState):
    def weights(self) -> dict[str, Any]:
        # Its layers have an empty extra state, which they load without.
        return {key: value for key, value in super().weights().items() if value is not None}
