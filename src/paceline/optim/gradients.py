"""Arithmetic on a model's gradients. Nothing here communicates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline._torch.tensors import local
from paceline.tensors.device import Number

_HALF = (torch.float16, torch.bfloat16)
_LONGEST_SUM = 1 << 18


def add(loss: Tensor, factor: Number, leaves: Sequence[Tensor]) -> None:
    """Add `factor` times the gradient of `loss` to `leaves`, and to no other tensor."""
    if isinstance(factor, Tensor):
        loss, seed = loss.float() * factor, None
    elif factor == 1:
        seed = None
    else:
        loss = loss.float() if loss.dtype in _HALF else loss
        seed = torch.full_like(loss, factor)
    try:
        torch.autograd.backward(loss, seed, inputs=leaves)
    except RuntimeError as error:
        if "use_reentrant" in str(error):
            error.add_note("Engine needs use_reentrant=False wherever activations are recomputed.")
        raise


def of(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """What this process stores of each gradient."""
    found = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if all(type(gradient) is Tensor and not gradient.is_sparse for gradient in found):
        return found
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return [_stored(parameter.grad) for parameter in parameters if parameter.grad is not None]


def scale(gradients: list[Tensor], factor: Number) -> None:
    if not gradients:
        return
    if isinstance(factor, Tensor):
        # With another dtype or device, `foreach` falls back to a kernel for each tensor.
        wanted = torch.promote_types(gradients[0].real.dtype, torch.float32)
        factor = factor.to(gradients[0].device, wanted)
    torch._foreach_mul_(gradients, factor)


def squared_norm(gradients: list[Tensor], device: torch.device) -> Number:
    """A float on the CPU, and otherwise a tensor on `device`."""
    if device.type == "cpu":
        return sum(map(_squared_on_cpu, gradients), 0.0)
    widest = torch.float32 if device.type == "mps" else torch.float64
    if not gradients:
        return torch.zeros((), dtype=widest, device=device)
    half = all(gradient.dtype in _HALF for gradient in gradients)
    norms = torch._foreach_norm(gradients, 2, dtype=torch.float32 if half else None)
    return torch.stack(norms).to(device, widest).square().sum()


def norm(gradients: list[Tensor], device: torch.device) -> Number:
    root: Number = squared_norm(gradients, device) ** 0.5
    return root


def set_aside(parameters: Sequence[nn.Parameter]) -> list[Tensor | None] | None:
    earlier = [parameter.grad for parameter in parameters]
    if all(gradient is None for gradient in earlier):
        return None
    for parameter in parameters:
        parameter.grad = None
    return earlier


def add_back(parameters: Sequence[nn.Parameter], earlier: list[Tensor | None] | None) -> None:
    for parameter, gradient in zip(parameters, earlier or (), strict=False):
        if gradient is None:
            continue
        if parameter.grad is None:
            parameter.grad = gradient
        elif parameter.grad.is_sparse:
            parameter.grad = gradient + parameter.grad
        else:
            parameter.grad.add_(gradient)


def _stored(gradient: Tensor) -> Tensor:
    return gradient.values() if gradient.is_sparse else local(gradient)


def _squared_on_cpu(gradient: Tensor) -> float:
    if gradient.dtype in _HALF or gradient.is_complex():
        wider = torch.promote_types(gradient.dtype, torch.float32)
        length = torch.linalg.vector_norm(gradient, dtype=wider).item()
        return float(length * length)
    flat = gradient.reshape(-1)
    # Several times as fast as torch's norm. A long sum in float32 would lose digits.
    parts = flat.split(_LONGEST_SUM) if flat.numel() > _LONGEST_SUM else (flat,)
    return sum(part.dot(part).item() for part in parts)
