"""Accelerate's FSDP settings, of either version, as Paceline's `FSDP` strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from paceline.compat import constants, environment
from paceline.compat.settings import ParallelismConfig
from paceline.compat.unsupported import refusal
from paceline.engine.strategies import FSDP


@dataclass
class FullyShardedDataParallelPlugin:
    fsdp_version: int | None = None
    sharding_strategy: Any = None
    reshard_after_forward: Any = None
    backward_prefetch: Any = None
    mixed_precision_policy: Any = None
    auto_wrap_policy: Any = None
    cpu_offload: Any = None
    ignored_modules: Any = None
    state_dict_type: Any = None
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool = True
    use_orig_params: bool | None = None
    param_init_fn: Callable[[nn.Module], None] | None = None
    sync_module_states: bool | None = None
    forward_prefetch: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_offload: bool | None = None
    cpu_ram_efficient_loading: bool | None = None
    transformer_cls_names_to_wrap: list[str] | str | None = None
    min_num_params: int | None = None

    def strategy(self, model, precision, layout):
        return FSDP()
