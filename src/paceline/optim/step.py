"""Calling an optimizer's `step`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from paceline.optim.optimizers import ADAMS


def skips_on_device(optimizer: Optimizer) -> bool:
    """On CUDA alone: a kernel that took `found_inf` and ignored it would spoil the weights."""
    return type(optimizer) in ADAMS and all(
        group["fused"] and group["params"][0].is_cuda
        for group in optimizer.param_groups
        if group["params"]
    )


def step(optimizer: Optimizer, skip: Tensor | None) -> None:
    match_layouts(optimizer)
    if skip is None:
        _call_step(optimizer)
        return
    # The way that GradScaler tells a fused kernel to do nothing.
    vars(optimizer).update(grad_scale=None, found_inf=skip)
    try:
        _call_step(optimizer)
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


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


def _call_step(optimizer: Optimizer) -> None:
    """torch's wrappers serve hooks and the profiler, and cost as much as a small model's update."""
    bare = _unwrapped(type(optimizer).step) if type(optimizer) in ADAMS else None
    if bare is None or _is_observed(optimizer):
        optimizer.step()
    else:
        with torch.no_grad():
            bare(optimizer)


def _is_observed(optimizer: Optimizer) -> bool:
    replaced: Any = vars(optimizer).get("step")
    # A scheduler's wrapper only notes the call.
    is_schedulers = _is_torchs(replaced) and replaced.__wrapped__ is type(optimizer).step
    return bool(
        (replaced is not None and not is_schedulers)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer.defaults["differentiable"]
        or torch._C._autograd._profiler_enabled()
    )


@functools.cache
def _unwrapped(function: Any) -> Callable[[Optimizer], object] | None:
    """None where anyone but torch has wrapped it."""
    while _is_torchs(function):
        if not hasattr(function, "__wrapped__"):
            bare: Callable[[Optimizer], object] = function
            return bare
        function = function.__wrapped__
    return None


def _is_torchs(function: Any) -> bool:
    # `functools.wraps` copies a function's module name, but not its globals.
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith("torch.optim.")
