"""What FSDP and tensor parallelism share: parameters that are DTensors, beside plain ones."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from paceline._torch.tensors import local
from paceline.optim import gradients
from paceline.optim.grad_norm import LocalGradients
from paceline.parallel.backend import Backend
from paceline.tensors.device import Number
from paceline.tensors.memory import bundles


class DTensorBackend(Backend):
    shards_gradients = True

    def local_gradients(self) -> list[LocalGradients]:
        stored: dict[tuple[torch.device, int], list[Tensor]] = {}
        for parameter in self.parameters:
            if parameter.grad is not None:
                shard, copies = local(parameter.grad), self.axes.world.size // _parts(parameter)
                stored.setdefault((shard.device, copies), []).append(shard)
        return [LocalGradients(tensors, copies) for (_, copies), tensors in stored.items()]

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        # Or an optimizer's foreach and fused kernels refuse a list with both kinds of tensor.
        with implicit_replication():
            super().update(clip_factor, skip)

    @torch.no_grad()
    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter], bundle_bytes: float) -> None:
        """For the parameters of which every rank of `comm` holds the same part."""
        if self.comm.size == 1:
            return
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                by_dtype.setdefault(parameter.dtype, []).append(local(parameter.grad))
        for alike in by_dtype.values():
            for bundle in bundles(alike, bundle_bytes):
                gradients.all_reduce(self.comm, bundle)


def place_gradients(leaf: Tensor) -> None:
    """A split parameter's gradient may come whole, or as a part of a sum."""
    if isinstance(leaf, DTensor):
        leaf.register_hook(functools.partial(_placed, leaf.placements))


def _placed(placements: Any, gradient: DTensor | None) -> DTensor | None:
    if gradient is None or gradient.placements == placements:
        return None
    return gradient.redistribute(placements=placements)


def _parts(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in axes if not placement.is_replicate())
