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
from paceline.parallel.backend import Backend
from paceline.tensors.device import Number
from paceline.tensors.memory import bundles


class DTensorBackend(Backend):
    def grad_norm(self) -> Number:
        squares = [
            gradients.squared_norm(stored, device) / copies
            for (device, copies), stored in self._stored().items()
        ]
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for square in squares:
            total += square
        if self.everyone.size > 1:
            self.everyone.tensors.all_reduce(total)
        return total.sqrt().item() if total.is_cpu else total.sqrt()

    def scale_gradients(self, factor: Number) -> None:
        for stored in self._stored().values():
            gradients.scale(stored, factor)

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        # Or an optimizer's foreach and fused kernels refuse a list with both kinds of tensor.
        with implicit_replication():
            super().update(clip_factor, skip)

    @torch.no_grad()
    def sum_over_data(self, parameters: Sequence[nn.Parameter], bundle_bytes: float) -> None:
        """For the parameters of which every member of the group holds the same part."""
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
                flat = torch.cat([gradient.reshape(-1) for gradient in bundle])
                self.comm.tensors.all_reduce(flat)
                parts = flat.split([gradient.numel() for gradient in bundle])
                sums = [part.view_as(like) for part, like in zip(parts, bundle, strict=True)]
                torch._foreach_copy_(bundle, sums)

    def _stored(self) -> dict[tuple[torch.device, int], list[Tensor]]:
        """The gradients here, by their device and by how many processes hold the same numbers."""
        stored: dict[tuple[torch.device, int], list[Tensor]] = {}
        for parameter in self.parameters:
            if parameter.grad is not None:
                share = local(parameter.grad)
                copies = self.everyone.size // _parts(parameter)
                stored.setdefault((share.device, copies), []).append(share)
        return stored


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
