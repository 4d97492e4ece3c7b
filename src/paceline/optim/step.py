"""Calling an optimizer's `step`."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.optim import fused_step, has_pre_hooks
from paceline.optim.optimizers import ADAMS, parameters_of
from paceline.tensors.device import Number, has_own_memory


def skips_on_device(optimizer: Optimizer) -> bool:
    """Apple's kernel may take `found_inf` and ignore it, which would spoil the weights."""
    return type(optimizer) in ADAMS and all(
        group["fused"] and has_own_memory(group["params"][0].device)
        for group in optimizer.param_groups
        if group["params"]
    )


def scales_by_itself(optimizer: Optimizer) -> bool:
    """Whether `step` takes a `factor`, which saves a pass over the gradients.

    The kernel has it in float32, and a hook before the step would see them unscaled.
    """
    return (
        type(optimizer) in ADAMS
        and not has_pre_hooks(optimizer)
        and all(group["fused"] for group in optimizer.param_groups)
        and all(
            parameter.dtype != torch.float64
            and (parameter.is_cpu or has_own_memory(parameter.device))
            for parameter in parameters_of(optimizer)
        )
    )


def step(optimizer: Optimizer, skip: Tensor | None, factor: Number | None = None) -> None:
    match_layouts(optimizer)
    if skip is None and factor is None:
        optimizer.step()
    else:
        divisor = None if factor is None else torch.as_tensor(1 / factor, dtype=torch.float32)
        fused_step(optimizer, divisor, skip)


def match_layouts(optimizer: Optimizer) -> None:
    """A fused kernel pairs elements by their place in memory, and on a CPU it checks nothing.

    The script may have assigned a transposed gradient, or moved the model to `channels_last`.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if (gradient := parameter.grad) is None:
                continue
            strides = parameter.stride()
            if gradient.stride() != strides:
                parameter.grad = _laid_out_like(parameter, gradient)
            state = optimizer.state.get(parameter, {}) if len(strides) > 1 else {}
            for key, value in state.items():
                differs = key != "step" and isinstance(value, Tensor) and value.stride() != strides
                if differs and value.shape == parameter.shape:
                    state[key] = _laid_out_like(parameter, value)


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    if value.is_sparse:
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value.detach())
