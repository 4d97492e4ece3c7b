"""Megatron's back ends. Its layers talk along the tensor axis, and DDP's along the data axis."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from paceline.group.group import comm_of
from paceline.model.placement import broadcast_from_main, saved_buffers
from paceline.optim import gradients
from paceline.parallel.backend import Setup
from paceline.parallel.ddp import DDP
from paceline.parallel.ddp.backend import DDPBackend
from paceline.parallel.local import LocalBackend
from paceline.parallel.megatron.checks import configs_of
from paceline.parallel.megatron.library import reseed
from paceline.parallel.state import Parted
from paceline.tensors.device import Number
from paceline.tensors.sharded import ShardedValue

T = TypeVar("T")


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


class SplitLayers(Parted):
    """It goes before the back end that sums over the data axis."""

    def __init__(self, setup: Setup, *others: Any) -> None:
        super().__init__(setup, *others)
        model, configs = setup.model, configs_of(setup.model)
        self.holders = comm = comm_of(setup.grid.tensor if setup.grid else setup.group.alone)
        self.parts = {
            p: Slice(p, marks["partition_dim"], marks["partition_stride"], comm.rank, comm.size)
            for p in self.parameters
            if (marks := vars(p)).get("tensor_model_parallel") and comm.size > 1
        }
        whole = [parameter for parameter in self.parameters if parameter not in self.parts]
        with comm.tracked("the sending of the main process's weights"):
            broadcast_from_main(comm, [*whole, *(buffer for _, buffer in saved_buffers(model))])
        self._shared = dict(self._shares_of_gradients(configs)) if comm.size > 1 else {}
        self._reentrant = any(getattr(c, "recompute_granularity", None) for c in configs)

    def run(self, call: Callable[[], T]) -> T:
        reseed()
        with self.holders.tracked("a split model's forward pass"):
            return call()

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        with self.reducing(sync):
            if loss is not None:
                self._add(loss, factor)

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        if loss.requires_grad:
            kept = gradients.set_aside(self.parameters)
            self._add(loss, 1.0)
            self.clear_gradients()
            gradients.add_back(self.parameters, kept)
        self.backward(None, 0.0, sync=sync)

    def wait(self) -> None:
        super().wait()
        parts = [(p.grad, share) for p, share in self._shared.items() if p.grad is not None]
        if parts:
            flat = torch.cat([gradient.reshape(-1) * share for gradient, share in parts])
            with self.holders.tracked("the sum of gradients along the tensor axis"):
                self.holders.tensors.all_reduce(flat)
            sums = flat.split([gradient.numel() for gradient, _ in parts])
            for (gradient, _), total in zip(parts, sums, strict=True):
                gradient.copy_(total.view_as(gradient))

    def grad_norm(self) -> Number:
        split, whole = (
            gradients.of([p for p in self.parameters if (p in self.parts) is wanted])
            for wanted in (True, False)
        )
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        total += gradients.squared_norm(split, self.device) / self.comm.size
        total += gradients.squared_norm(whole, self.device) / self.everyone.size
        if self.everyone.size > 1:
            self.everyone.tensors.all_reduce(total)
        return total.sqrt().item() if total.is_cpu else total.sqrt()

    def weights(self) -> dict[str, Any]:
        # Its layers have an empty extra state, which they load without.
        return {key: value for key, value in super().weights().items() if value is not None}

    def _add(self, loss: Tensor, factor: Number) -> None:
        with self.holders.tracked("a split model's backward pass"):
            if not self._reentrant:
                gradients.add(loss, factor, self.trainable())
                return
            # Its recomputation refuses a backward pass that names its inputs.
            with self._others_frozen():
                (loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor).backward()

    @contextlib.contextmanager
    def _others_frozen(self) -> Iterator[None]:
        everywhere = {p for model in self.registry.models for p in model.parameters()}
        others = [p for p in everywhere - set(self.parameters) if p.requires_grad]
        for parameter in others:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in others:
                parameter.requires_grad_(True)

    def _shares_of_gradients(self, configs: list[Any]) -> Iterator[tuple[Tensor, float]]:
        """Whole parameters that see a part of the sequence or of the heads, and their factor."""
        by_sequence = any(config.sequence_parallel for config in configs)
        by_head = any(getattr(config, "qk_layernorm", False) for config in configs)
        for name, parameter in self.model.named_parameters():
            marks = vars(parameter)
            if marks.get("average_gradients_across_tp_domain"):
                yield parameter, 1 / self.holders.size
            elif (by_sequence and marks.get("sequence_parallel")) or (
                by_head and ("q_layernorm" in name or "k_layernorm" in name)
            ):
                yield parameter, 1.0


class MegatronAlone(SplitLayers, LocalBackend):
    """With one process on the data axis."""


class MegatronReplicas(SplitLayers, DDPBackend):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, DDP())
