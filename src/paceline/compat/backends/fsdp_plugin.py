"""Accelerate's FSDP settings, of either version, as Paceline's `FSDP` strategy."""

import functools
import glob
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline.compat import constants
from paceline.compat.parallelism import ParallelismConfig
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils import environment
from paceline.model.parameters import holders
from paceline.model.precision import COMPUTE_DTYPES
from paceline.parallel import FSDP

# Over how many processes each shards, and whether it frees a unit after its forward pass.
_SHARDINGS: dict[str, tuple[Any, bool]] = {
    "FULL_SHARD": (None, True),
    "SHARD_GRAD_OP": (None, False),
    "NO_SHARD": (1, False),
    "HYBRID_SHARD": ("node", True),
    "HYBRID_SHARD_ZERO2": ("node", False),
}
# The fields that the launcher sets, with their variables.
_TEXTS = {
    "sharding_strategy": "SHARDING_STRATEGY",
    "reshard_after_forward": "RESHARD_AFTER_FORWARD",
    "auto_wrap_policy": "AUTO_WRAP_POLICY",
    "transformer_cls_names_to_wrap": "TRANSFORMER_CLS_TO_WRAP",
    "state_dict_type": "STATE_DICT_TYPE",
    "ignored_modules": "IGNORED_MODULES",
}
_SWITCHES = {
    "cpu_offload": "OFFLOAD_PARAMS",
    "activation_checkpointing": "ACTIVATION_CHECKPOINTING",
    "cpu_ram_efficient_loading": "CPU_RAM_EFFICIENT_LOADING",
}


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

    def __post_init__(self) -> None:
        self.fsdp_version = int(self.fsdp_version or environment.text("FSDP_VERSION") or 1)
        if self.fsdp_version not in (1, 2):
            raise ValueError(f"fsdp_version={self.fsdp_version}: use 1 or 2.")
        for name, variable in _TEXTS.items():
            if getattr(self, name) is None:
                setattr(self, name, environment.text(f"FSDP_{variable}"))
        for name, variable in _SWITCHES.items():
            if getattr(self, name) is None:
                setattr(self, name, environment.flag(f"FSDP_{variable}"))
        if self.min_num_params is None:
            self.min_num_params = environment.whole_number("FSDP_MIN_NUM_PARAMS")
        if isinstance(names := self.transformer_cls_names_to_wrap, str):
            self.transformer_cls_names_to_wrap = [name.strip() for name in names.split(",")]
        if isinstance(self.auto_wrap_policy, str):
            _choice(self.auto_wrap_policy, constants.FSDP_AUTO_WRAP_POLICY, "auto_wrap_policy")
        for name in ("ignored_modules", "param_init_fn", "activation_checkpointing_offload"):
            if getattr(self, name):
                raise refusal(f"FSDP's {name}", "Leave it out.")
        self._sharding()
        self.set_state_dict_type(self.state_dict_type)

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        """It tells Trainer whether to save whole weights. `save_state` always writes shards."""
        from torch.distributed.fsdp import StateDictType

        usual = "SHARDED_STATE_DICT" if self.fsdp_version == 2 else "FULL_STATE_DICT"
        given = state_dict_type or self.state_dict_type or usual
        name = _choice(given, constants.FSDP2_STATE_DICT_TYPE, "state_dict_type")
        self.state_dict_type = StateDictType[name]

    def set_auto_wrap_policy(self, model: nn.Module) -> None:
        """Nothing is left to do: `prepare` applies the policy."""

    def set_mixed_precision(
        self, mixed_precision: Any, buffer_autocast: bool = False, override: bool = False
    ) -> None:
        if override or self.mixed_precision_policy is None:
            dtype = COMPUTE_DTYPES.get(mixed_precision, mixed_precision)
            self.mixed_precision_policy = {"param_dtype": dtype}

    def strategy(self, model: nn.Module, precision: str, layout: ParallelismConfig | None) -> FSDP:
        """The settings about prefetching, flat parameters and syncing have nothing to change."""
        policy = self.mixed_precision_policy
        fields = policy if isinstance(policy, dict) else getattr(policy, "__dict__", {})
        dtype = COMPUTE_DTYPES.get(policy) if isinstance(policy, str) else fields.get("param_dtype")
        if dtype not in (None, "no", COMPUTE_DTYPES.get(precision, torch.float32)):
            raise refusal(
                f"A mixed_precision_policy of {dtype} beside mixed_precision={precision!r}",
                "Set the precision on the Accelerator.",
            )
        shard_over, reshards = self._sharding()
        if layout is not None:  # As in Accelerate, the weights are sharded over `cp` as well.
            shard_over = (layout.dp_shard_size or 1) * layout._context_size
        offloads = self.cpu_offload is True or getattr(self.cpu_offload, "offload_params", False)
        strategy = FSDP(
            shard_over=shard_over,
            reshard_after_forward=reshards,
            activation_checkpointing=bool(self.activation_checkpointing),
            cpu_offload=offloads or type(self.cpu_offload).__name__ == "CPUOffloadPolicy",
        )
        # Set afterwards, as the strategy takes an empty list for a slip, and here it is NO_WRAP.
        object.__setattr__(strategy, "units", self._units(model))
        return strategy

    def _sharding(self) -> tuple[Any, bool]:
        """Either field may name one of FSDP1's strategies."""
        reshards, kind = self.reshard_after_forward, self.sharding_strategy
        if str(reshards).lower() in ("true", "false"):
            reshards = environment.truth(reshards, "reshard_after_forward")
        elif type(reshards) is int:
            raise refusal(f"reshard_after_forward={reshards}", "Pass True or False.")
        elif reshards is not None:
            kind, reshards = reshards, None
        shard_over, usually = _SHARDINGS[_choice(kind or "FULL_SHARD", _SHARDINGS, "sharding")]
        return shard_over, usually and reshards is not False

    def _units(self, model: nn.Module) -> tuple[str, ...] | None:
        policy = self.auto_wrap_policy
        name = policy.upper() if isinstance(policy, str) else getattr(policy, "__name__", "")
        if policy is None or name in ("TRANSFORMER_BASED_WRAP", "transformer_auto_wrap_policy"):
            return tuple(self.transformer_cls_names_to_wrap or ()) or None
        if name in ("SIZE_BASED_WRAP", "size_based_auto_wrap_policy"):
            from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

            least = int(self.min_num_params or 1e8)
            policy = functools.partial(size_based_auto_wrap_policy, min_num_params=least)
        if name == "NO_WRAP":
            return ()
        if not callable(policy):
            raise refusal(f"An auto_wrap_policy of type {type(policy).__name__}", "Use a function.")
        return _wrapped_by(policy, model)


def _choice(given: Any, choices: Iterable[str], setting: str) -> str:
    """torch's enumerations, their numbers and their names are all in use."""
    names = list(choices)
    word = str(getattr(given, "name", given)).upper().lstrip("_")
    if setting == "sharding" and word.isdigit() and 0 < int(word) <= len(names):
        return names[int(word) - 1]
    if word not in names:
        raise ValueError(f"FSDP's {setting} is {given!r}: use one of {', '.join(names)}.")
    return word


def _wrapped_by(policy: Callable[..., bool], model: nn.Module) -> tuple[str, ...]:
    """The names of the modules that one of torch's policies picks, apart from tied ones."""
    places, found = holders(model), []

    def visit(name: str, module: nn.Module) -> int:
        """Gives the number of parameters that are in a unit."""
        size, inside = sum(p.numel() for p in module.parameters()), set(module.modules())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(visit(f"{name}.{key}".lstrip("."), one) for key, one in module.named_children())
        alone = all(owner in inside for p in module.parameters() for owner, _ in places[p])
        if name and alone and policy(module=module, recurse=False, nonwrapped_numel=size - taken):
            found.append(glob.escape(name))
            return size
        return taken

    visit("", model)
    return tuple(found)
