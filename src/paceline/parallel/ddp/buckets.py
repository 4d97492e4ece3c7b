"""Gradients laid side by side in flat buffers, which are summed while backward goes on."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from paceline.group.transport.base import AllReduceBuffer
from paceline.tensors.memory import is_dense

Allocate = Callable[[int, torch.dtype], AllReduceBuffer]

_ALIGNMENT = 16  # Elements. Fused optimizers are slower on a gradient that is not aligned.


class Bucket:
    """Once collected, each parameter's `.grad` is a view of `buffer`, so nothing is copied back."""

    def __init__(self, allocate: Allocate, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        starts = [0]
        for parameter in parameters:
            starts.append(starts[-1] + -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT)
        self.buffer = allocate(max(1, starts[-1]), parameters[0].dtype)
        flat = self.buffer.tensor
        self.views = [_view(flat, *pair) for pair in zip(parameters, starts, strict=False)]
        self._starts = starts
        self._addresses = list(map(Tensor.data_ptr, self.views))
        self.awaited = 0  # How many parameters the running backward pass has yet to reach.

    def renew_views(self) -> None:
        """`parameter.grad.data = ...` points our own view at other memory."""
        if self._has_moved():
            pairs = zip(self.parameters, self._starts, strict=False)
            self.views = [_view(self.buffer.tensor, *pair) for pair in pairs]

    def collect(self) -> None:
        """Move in the gradients that autograd has made."""
        views, fresh = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if gradient is not None and gradient is not view:
                views.append(view)
                fresh.append(gradient.to_dense() if gradient.is_sparse else gradient)
                parameter.grad = view
        if views:
            torch._foreach_copy_(views, fresh)

    def fill_unused(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                parameter.grad = view.zero_()

    def holds_all(self) -> bool:
        """False once the user has replaced or cleared a gradient."""
        pairs = zip(self.parameters, self.views, strict=True)
        return all(p.grad is view for p, view in pairs) and not self._has_moved()

    def _has_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self.views)) != self._addresses


def fill_buckets(parameters: Sequence[nn.Parameter], limit: float) -> Iterator[list[nn.Parameter]]:
    """Last parameters first, as backward reaches them. It depends on the model alone, not on a
    run's history, so that a resumed run sums in the same order."""
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter in reversed(parameters):
        dtype = parameter.dtype
        filling.setdefault(dtype, []).append(parameter)
        sizes[dtype] = sizes.get(dtype, 0) + parameter.nbytes
        if sizes[dtype] >= limit:
            del sizes[dtype]
            yield filling.pop(dtype)
    yield from filling.values()


def _view(flat: Tensor, parameter: nn.Parameter, start: int) -> Tensor:
    piece = flat[start : start + parameter.numel()]
    if is_dense(parameter):  # With its strides, as autograd and fused optimizers expect.
        return piece.as_strided(parameter.shape, parameter.stride())
    return piece.view(parameter.shape)
