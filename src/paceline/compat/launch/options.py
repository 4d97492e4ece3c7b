"""Accelerate's launch options: one table for its flags, its config files and its variables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.compat import constants
from paceline.compat.utils.environment import truth

Reader = Callable[[Any], Any]


def switch(value: Any) -> bool:
    try:
        return truth(value, "")
    except ValueError:
        raise ValueError("write true or false") from None


def boolean(value: Any) -> bool:
    """Unlike a `switch`, as a flag it takes a value."""
    return switch(value)


def words(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("give a single value")
    return ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()


def number(value: Any) -> float:
    try:
        return float(words(value))
    except ValueError:
        raise ValueError("give a number") from None


def whole(value: Any) -> int:
    found = number(value)
    if not found.is_integer():
        raise ValueError("give a whole number")
    return int(found)


def or_auto(read: Reader) -> Reader:
    return lambda value: "auto" if words(value).lower() in ("auto", "none") else read(value)


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        word = words(value).lower()
        # An unquoted `no` that went through a YAML 1.1 tool comes back as false.
        for spelling in (word, "no" if word == "false" else word):
            for choice in choices:
                if choice.lower() == spelling:
                    return choice
        raise ValueError(f"use one of {', '.join(choices)}")

    return read


def sharding(value: Any) -> str:
    """Older files give the strategy's number."""
    names = constants.FSDP_SHARDING_STRATEGY
    by_number = {str(place): name for place, name in enumerate(names, 1)}
    spellings = by_number | {"yes": "true", "on": "true", "no": "false", "off": "false"}
    return str(one_of(*names, "true", "false")(spellings.get(words(value).lower(), value)))


def gpu_ids(value: Any) -> str:
    return words(value).strip("[]").replace(" ", "")


@dataclass(frozen=True)
class Option:
    read: Reader
    section: str = ""  # Of the config file.
    variable: str | None = None
    only: tuple[Any, ...] | None = None  # If set, any other value is not supported.


def _fsdp(read: Reader, variable: str) -> Option:
    return Option(read, "fsdp_config", f"FSDP_{variable}")


def _deepspeed(read: Reader, variable: str) -> Option:
    return Option(read, "deepspeed_config", f"ACCELERATE_DEEPSPEED_{variable}")


def _dynamo(read: Reader, variable: str) -> Option:
    return Option(read, "dynamo_config", f"ACCELERATE_DYNAMO_{variable}")


_OFFLOAD = one_of("none", "cpu", "nvme")
_KINDS = [kind.value for kind in constants.DistributedType]
_ELSEWHERE = """
    tpu_name tpu_zone command_file commands tpu_vm tpu_env vm env log_dir rdzv_conf mpirun_hostfile
    aws_access_key_id aws_secret_access_key
"""
_TRANSFORMER_ENGINE = """
    use_autocast_during_eval margin interval format amax_history_len amax_history_length
    amax_compute_algo override_linear_precision opt_level
"""

OPTIONS: dict[str, Option] = {
    "distributed_type": Option(one_of(*_KINDS), only=tuple(set(_KINDS) - {"XLA", "MEGATRON_LM"})),
    "compute_environment": Option(words, only=("LOCAL_MACHINE",)),
    "cpu": Option(switch, variable="ACCELERATE_USE_CPU"),
    "multi_gpu": Option(switch),
    "use_fsdp": Option(switch, variable="ACCELERATE_USE_FSDP"),
    "use_deepspeed": Option(switch, variable="ACCELERATE_USE_DEEPSPEED"),
    "use_parallelism_config": Option(switch, variable="ACCELERATE_USE_PARALLELISM_CONFIG"),
    "mixed_precision": Option(
        one_of("no", "fp16", "bf16", "fp8"), variable="ACCELERATE_MIXED_PRECISION"
    ),
    "num_processes": Option(whole),
    "num_machines": Option(whole),
    "machine_rank": Option(whole),
    "main_process_ip": Option(words),
    "main_process_port": Option(whole),
    "gpu_ids": Option(gpu_ids),
    "max_restarts": Option(whole),
    "num_cpu_threads_per_process": Option(whole, variable="OMP_NUM_THREADS"),
    "debug": Option(switch, variable="ACCELERATE_DEBUG_MODE"),
    "quiet": Option(switch),
    "enable_cpu_affinity": Option(switch),
    # These tune torchrun's meeting of the machines, which the launcher does its own way.
    "rdzv_backend": Option(one_of("static", "c10d")),
    "same_network": Option(switch),
    "monitor_interval": Option(number),
    "role": Option(words),
    "main_training_function": Option(words),
    "tee": Option(words, only=("0",)),
    **{
        name: Option(switch, only=(False,))
        for name in ("tpu", "tpu_cluster", "tpu_use_sudo", "downcast_bf16", "use_megatron_lm")
    },
    "no_python": Option(switch, only=(False,)),
    **{name: Option(words, only=("",)) for name in _ELSEWHERE.split()},
    "dynamo_backend": _dynamo(one_of(*constants.DynamoBackend.__members__), "BACKEND"),
    "dynamo_mode": _dynamo(one_of("default", "reduce-overhead", "max-autotune"), "MODE"),
    "dynamo_use_fullgraph": _dynamo(switch, "USE_FULLGRAPH"),
    "dynamo_use_dynamic": _dynamo(switch, "USE_DYNAMIC"),
    "dynamo_use_regional_compilation": _dynamo(switch, "USE_REGIONAL_COMPILATION"),
    "fsdp_version": _fsdp(one_of("1", "2"), "VERSION"),
    "fsdp_offload_params": _fsdp(boolean, "OFFLOAD_PARAMS"),
    "fsdp_min_num_params": _fsdp(whole, "MIN_NUM_PARAMS"),
    "fsdp_sharding_strategy": _fsdp(sharding, "SHARDING_STRATEGY"),
    "fsdp_reshard_after_forward": _fsdp(sharding, "RESHARD_AFTER_FORWARD"),
    "fsdp_auto_wrap_policy": _fsdp(one_of(*constants.FSDP_AUTO_WRAP_POLICY), "AUTO_WRAP_POLICY"),
    "fsdp_transformer_layer_cls_to_wrap": _fsdp(words, "TRANSFORMER_CLS_TO_WRAP"),
    "fsdp_backward_prefetch": _fsdp(one_of(*constants.FSDP_BACKWARD_PREFETCH), "BACKWARD_PREFETCH"),
    "fsdp_state_dict_type": _fsdp(one_of(*constants.FSDP2_STATE_DICT_TYPE), "STATE_DICT_TYPE"),
    "fsdp_forward_prefetch": _fsdp(boolean, "FORWARD_PREFETCH"),
    "fsdp_use_orig_params": _fsdp(boolean, "USE_ORIG_PARAMS"),
    "fsdp_cpu_ram_efficient_loading": _fsdp(boolean, "CPU_RAM_EFFICIENT_LOADING"),
    "fsdp_sync_module_states": _fsdp(boolean, "SYNC_MODULE_STATES"),
    "fsdp_activation_checkpointing": _fsdp(boolean, "ACTIVATION_CHECKPOINTING"),
    "fsdp_activation_checkpointing_offload": Option(boolean, "fsdp_config", only=(False,)),
    "fsdp_ignored_modules": _fsdp(words, "IGNORED_MODULES"),
    "deepspeed_config_file": _deepspeed(words, "CONFIG_FILE"),
    "zero_stage": _deepspeed(one_of("0", "1", "2", "3"), "ZERO_STAGE"),
    "offload_optimizer_device": _deepspeed(_OFFLOAD, "OFFLOAD_OPTIMIZER_DEVICE"),
    "offload_param_device": _deepspeed(_OFFLOAD, "OFFLOAD_PARAM_DEVICE"),
    "offload_optimizer_nvme_path": _deepspeed(words, "OFFLOAD_OPTIMIZER_NVME_PATH"),
    "offload_param_nvme_path": _deepspeed(words, "OFFLOAD_PARAM_NVME_PATH"),
    "zero3_init_flag": _deepspeed(boolean, "ZERO3_INIT"),
    "zero3_save_16bit_model": _deepspeed(boolean, "ZERO3_SAVE_16BIT_MODEL"),
    "deepspeed_moe_layer_cls_names": _deepspeed(words, "MOE_LAYER_CLS_NAMES"),
    "gradient_accumulation_steps": Option(
        or_auto(whole), "deepspeed_config", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
    ),
    "gradient_clipping": Option(
        or_auto(number), "deepspeed_config", "ACCELERATE_GRADIENT_CLIPPING"
    ),
    "deepspeed_multinode_launcher": Option(words, "deepspeed_config", only=("standard", "nossh")),
    **{
        f"deepspeed_{name}": Option(words, "deepspeed_config", only=("",))
        for name in ("hostfile", "exclusion_filter", "inclusion_filter")
    },
    **{
        f"parallelism_config_{name}": Option(
            whole, "parallelism_config", f"PARALLELISM_CONFIG_{name.upper()}"
        )
        for name in ("dp_replicate_size", "dp_shard_size")
    },
    **{
        f"parallelism_config_{name}_size": Option(whole, "parallelism_config", only=(1,))
        for name in ("tp", "cp", "sp")
    },
    # With those three at 1, these have nothing to act on.
    **{
        f"parallelism_config_{name}": Option(words, "parallelism_config")
        for name in (
            *("cp_backend", "cp_comm_strategy", "sp_backend", "sp_seq_length"),
            *("sp_seq_length_is_variable", "sp_attn_implementation"),
        )
    },
    "fp8_backend": Option(lambda value: words(value).lower(), "fp8_config", only=("ao",)),
    "fp8_enable_fsdp_float8_all_gather": Option(boolean, "fp8_config"),
    "fp8_pad_inner_dim": Option(boolean, "fp8_config"),
    **{f"fp8_{name}": Option(words, "fp8_config", only=()) for name in _TRANSFORMER_ENGINE.split()},
}


def read(name: str, value: Any, spelt: str) -> Any:
    """The option's value, checked. `spelt` is how the user wrote its name."""
    option = OPTIONS[name]
    try:
        found = option.read(value)
    except ValueError as error:
        raise ValueError(f"{spelt} is {value!r}: {error}.") from None
    if option.only is not None and found not in option.only:
        raise ValueError(
            f"{spelt} is {value!r}, which Paceline does not support. "
            "Remove it, or launch with Accelerate itself."
        )
    return found
