"""What optimizers, schedulers and GradScaler tell each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, optimizer as optimizers


def has_fused_adam(device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adamw_", key)


def has_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizers._global_optimizer_pre_hooks)


def fused_step(optimizer: Optimizer, divisor: Tensor | None, skip: Tensor | None) -> None:
    """The kernel first divides the gradients, and does nothing where `skip` holds a 1.

    GradScaler tells it so in this way.
    """
    vars(optimizer).update(grad_scale=divisor, found_inf=skip)
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


def mark_stepped(optimizer: Optimizer) -> None:
    """Or a scheduler warns that it was stepped first."""
    vars(optimizer)["_opt_called"] = True


def prepend_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def update_scale(scale: Tensor, calm: Tensor, overflowed: Tensor, interval: int) -> None:
    """In one kernel: halve after an overflow, and double after `interval` calm updates."""
    torch._amp_update_scale_(scale, calm, overflowed, 2.0, 0.5, interval)


def is_scaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether a GradScaler has yet to unscale this optimizer's gradients."""
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY")


def overflow_flags(scaler: Any, optimizer: Optimizer) -> list[Tensor]:
    """One for each device, between the GradScaler's `step` and its `update`."""
    return [flag.clone() for flag in scaler._found_inf_per_device(optimizer).values()]
