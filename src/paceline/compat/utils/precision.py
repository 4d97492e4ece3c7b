"""The parts of mixed precision, for scripts that put them together themselves."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline.compat.backends.models import autocast
from paceline.compat.constants import DistributedType
from paceline.compat.settings import AutocastKwargs
from paceline.compat.state import AcceleratorState, PartialState
from paceline.compat.utils.structures import convert_to_fp32
from paceline.extras import require

_FLOAT8_MULTIPLE = 16  # Of both of a weight's sizes, for the hardware's kernels.


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but that it returns float32 in place of half precision."""

    @functools.wraps(model_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return convert_to_fp32(model_forward(*args, **kwargs))

    return forward


def get_mixed_precision_context_manager(
    native_amp: bool = False, autocast_kwargs: AutocastKwargs | None = None
) -> contextlib.AbstractContextManager[Any]:
    """With `native_amp`, autocast in the precision of the newest `Accelerator`."""
    if not native_amp or (state := AcceleratorState()).mixed_precision == "no":
        return contextlib.nullcontext()
    return autocast(state.mixed_precision, state.device, autocast_kwargs or AutocastKwargs())


def get_grad_scaler(distributed_type: DistributedType | None = None, **kwargs: Any) -> Any:
    """torch's own scaler for this process's device. It serves sharded gradients too."""
    kwargs.setdefault("device", PartialState().device.type)
    return torch.amp.GradScaler(**kwargs)


def has_ao_layers(model: nn.Module) -> bool:
    kind = getattr(sys.modules.get("torchao.float8.float8_linear"), "Float8Linear", ())
    return any(isinstance(module, kind) for module in model.modules())


def convert_model_to_fp8_ao(
    model: nn.Module,
    config: Any = None,
    module_filter_func: Callable[[nn.Module, str], bool] | None = None,
) -> None:
    """Swap linear layers for torchao's. By default the first and the last stay as they are."""
    float8 = require("torchao.float8", extra="fp8")
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    inner = {
        layer
        for layer in linear[1:-1]
        if not any(size % _FLOAT8_MULTIPLE for size in layer.weight.shape)
    }
    is_chosen = module_filter_func or (lambda module, _: module in inner)
    float8.convert_to_float8_training(model, module_filter_fn=is_chosen, config=config)
