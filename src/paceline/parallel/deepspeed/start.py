"""Refusing what DeepSpeed cannot do, before the model is changed, and choosing the back end."""

from typing import Any

import torch
from torch.optim import Optimizer

from paceline._torch.modules import NormWithStatistics
from paceline.model.precision import FLOAT8
from paceline.optim.optimizers import sparse_parameters, works_by_element
from paceline.parallel.backend import Backend, Setup, apply_float8_and_compile
from paceline.parallel.ddp import DDP
from paceline.parallel.deepspeed.config import settled, stage_of, weights_dtype
from paceline.parallel.deepspeed.library import connect, device_named, is_partitioned
from paceline.parallel.deepspeed.zero3 import Zero3Backend
from paceline.parallel.deepspeed.zero12 import Zero12Backend


def start(setup: Setup, given: dict[str, Any]) -> Backend:
    stage = stage_of(given)
    _check_processes(setup)
    _check_model(setup, stage)
    config = settled(given, setup)
    _check_statistics(setup, config)
    if not config.get("zero_allow_untested_optimizer"):
        for optimizer in setup.optimizers:
            _check_optimizer(optimizer)
    if len(set(setup.axes.gradient.all_gather("Engine", repr(config)))) > 1:
        raise ValueError("The DeepSpeed config differs between processes. Give them the same.")
    if stage < 3 and not setup.optimizers:  # These stages shard only what an optimizer needs.
        return DDP()._backend(setup)
    _check_with_deepspeed(setup, config)
    apply_float8_and_compile(setup)
    return (Zero3Backend if stage == 3 else Zero12Backend)(setup, config)


def _check_processes(setup: Setup) -> None:
    if setup.axes.tensor.size > 1:
        raise ValueError(
            f"DeepSpeed does not split layers, but the grid has tensor={setup.axes.tensor.size}. "
            "Pass the world, or use DDP, FSDP or Megatron."
        )
    size, whole = setup.axes.gradient.size, setup.axes.gradient.context.size
    if size != whole:
        raise ValueError(
            f"DeepSpeed works over all {whole} processes of the job, but this group has {size}. "
            "Pass the world, or use DDP or FSDP."
        )


def _check_model(setup: Setup, stage: int) -> None:
    model = setup.model
    if stage == 3 and (setup.compile or setup.precision in FLOAT8):
        setting = "compile=True" if setup.compile else f"precision={setup.precision!r}"
        raise ValueError(f"{setting} does not work with ZeRO stage 3. Use stage 1 or 2, or FSDP.")
    if any("pre_bwd_fn" in vars(module) for module in model.modules()):
        raise ValueError("The model is sharded already, by another Engine. Pass a plain model.")
    if sparse_parameters(model):
        raise ValueError("DeepSpeed cannot shard sparse gradients. Pass sparse=False, or use DDP.")
    if setup.optimizers and not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("Every parameter is frozen, so there is nothing for DeepSpeed to train.")
    for name, parameter in model.named_parameters():
        if is_partitioned(parameter) and stage != 3:
            raise ValueError(f"{name} is partitioned already, so it needs stage 3, not {stage}.")


def _check_statistics(setup: Setup, config: dict[str, Any]) -> None:
    """DeepSpeed rounds a BatchNorm's weight and not its statistics, and torch refuses the mix."""
    dtype = weights_dtype(config)
    for name, module in setup.model.named_modules():
        norm: Any = module
        tracks = (
            isinstance(module, NormWithStatistics) and module.affine and module.track_running_stats
        )
        if tracks and dtype != torch.float32 and norm.running_mean.dtype != dtype:
            raise ValueError(
                f"{name} has {norm.running_mean.dtype} statistics, so DeepSpeed cannot keep its "
                f'weight in {dtype}. Leave "bf16" and "fp16" out of the config: the Engine\'s '
                "precision then works over float32 weights."
            )


def _check_optimizer(optimizer: Optimizer) -> None:
    if not works_by_element(optimizer):
        raise ValueError(
            "DeepSpeed cuts parameters into flat pieces, which may change what "
            f"{type(optimizer).__name__} computes. Use DDP, or, if it updates each element by "
            'itself, set "zero_allow_untested_optimizer": true.'
        )


def _check_with_deepspeed(setup: Setup, config: dict[str, Any]) -> None:
    deepspeed, dtype = connect(setup.axes.gradient), weights_dtype(config)
    try:
        with device_named(setup.axes.world.device):
            deepspeed.DeepSpeedConfig(config)
    except (ValueError, AssertionError, TypeError) as error:
        raise ValueError(f"DeepSpeed refuses its config: {error}") from None
    if dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
        raise ValueError(
            f"DeepSpeed cannot keep float16 weights on this {setup.axes.world.device.type}. "
            'Use bf16, or float32 weights and a config without "fp16".'
        )
    stored = {p.dtype for p in setup.model.parameters() if is_partitioned(p)}
    if stored and dtype not in stored:
        raise ValueError(
            f"The model was partitioned as {stored.pop()}, but the config asks for {dtype}. "
            "Give zero.Init that dtype."
        )
