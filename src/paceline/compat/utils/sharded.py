"""Helpers for scripts whose model may be sharded, by FSDP, DeepSpeed or tensor parallelism."""

import contextlib
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.compat.data import loops
from paceline.compat.utils.errors import DistributedOperationException
from paceline.compat.utils.operations import broadcast
from paceline.tensors.sharded import is_dtensor


def model_has_dtensor(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def get_model_tp_size(model: nn.Module) -> int | None:
    """Over how many processes transformers has split this model's layers, if it has."""
    # transformers 4 notes it on the model, and 5 in the config, where it may have become a dict.
    layout = getattr(getattr(model, "config", None), "distributed_config", None)
    noted = (
        layout.get("tp_size") if isinstance(layout, Mapping) else getattr(layout, "tp_size", None)
    )
    size: int | None = getattr(model, "tp_size", None) or noted
    return size


def get_parameters_from_modules(
    modules: Iterable[nn.Module] | str | None, model: nn.Module, device: Any
) -> set[nn.Parameter]:
    """Their parameters, moved to `device` unless it is None.

    A string is a regular expression for the whole names of modules in `model`.
    """
    if isinstance(pattern := modules, str):
        modules = [part for name, part in model.named_modules() if re.fullmatch(pattern, name)]
    chosen: list[Any] = list(modules or ())
    for module in chosen if device is not None else ():
        module.to(device)
    return {parameter for module in chosen for parameter in module.parameters()}


def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> contextlib.AbstractContextManager[Any]:
    """A block in which parameters that ZeRO-3 has sharded are whole. Every process enters it."""
    if (deepspeed := sys.modules.get("deepspeed")) is None:
        return contextlib.nullcontext()
    # It leaves other parameters alone.
    gathered: contextlib.AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(
        params, modifier_rank=modifier_rank, fwd_module=fwd_module, enabled=enabled
    )
    return gathered


def copy_tensor_to_devices(tensor: Tensor | None = None) -> Tensor:
    """The tensor that one process passes, on every process's device. The others pass None."""
    comm = loops.together()
    own: Any = None if tensor is None else (tensor.shape, tensor.dtype)
    offers = comm.all_gather("copy_tensor_to_devices", own)
    sources = [rank for rank, offer in enumerate(offers) if offer is not None]
    if len(sources) != 1:
        raise DistributedOperationException(
            f"copy_tensor_to_devices got a tensor on the ranks {sources}. Pass it on exactly one "
            "process, and None on the others."
        )
    if tensor is None:
        shape, dtype = offers[sources[0]]
        tensor = torch.empty(shape, dtype=dtype, device=comm.device)
    copied: Tensor = broadcast(tensor.to(comm.device), sources[0])
    return copied
