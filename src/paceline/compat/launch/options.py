"""Accelerate's launch options: one table for its flags, its config files and its variables."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.compat import constants
from paceline.compat.utils.environment import truth

Reader = Callable[[Any], Any]
Chosen = Mapping[str, Any]  # A job's options, by name.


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
    """CUDA takes anything that it cannot read for no GPU at all."""
    ids = words(value).strip("[]").replace(" ", "")
    if not re.fullmatch(r"(?i)all|((-1|[0-9]+|(GPU|MIG)-[^,]+)(,|$))*", ids):
        raise ValueError("write all, or the GPUs' numbers with commas between them")
    return ids


def unread(value: Any) -> Any:
    """For a key that people write in these files, but that Accelerate's launcher never reads."""
    return value


@dataclass(frozen=True)
class Option:
    read: Reader
    section: str = ""  # Of the config file.
    variable: str | None = None
    only: tuple[Any, ...] | None = None  # If set, any other value is not supported...
    matters: Callable[[Chosen], bool] = lambda _: True  # ...in a job on which it would act.
    is_flag: bool = True


def _on_several_machines(chosen: Chosen) -> bool:
    return bool(chosen.get("num_machines", 1) > 1)


def _deepspeed_starts_machines(chosen: Chosen) -> bool:
    return _on_several_machines(chosen) and chosen.get("deepspeed_multinode_launcher") != "standard"


def _mpirun_starts_processes(chosen: Chosen) -> bool:
    return not any(chosen.get(flag) for flag in MODES)


def _in_fp8(chosen: Chosen) -> bool:
    return chosen.get("mixed_precision") == "fp8"


def _in_transformer_engine(chosen: Chosen) -> bool:
    return _in_fp8(chosen) and chosen.get("fp8_backend") != "ao"


def _fsdp(read: Reader, variable: str) -> Option:
    return Option(read, "fsdp_config", f"FSDP_{variable}")


def _deepspeed(read: Reader, variable: str) -> Option:
    return Option(read, "deepspeed_config", f"ACCELERATE_DEEPSPEED_{variable}")


def _dynamo(read: Reader, variable: str) -> Option:
    return Option(read, "dynamo_config", f"ACCELERATE_DYNAMO_{variable}")


def _parallelism(read: Reader, name: str) -> Option:
    return Option(read, "parallelism_config", f"PARALLELISM_CONFIG_{name.upper()}")


def _megatron(read: Reader, name: str) -> Option:
    return Option(read, "megatron_lm_config", f"MEGATRON_LM_{name.upper()}")


# A strategy's flag: its `distributed_type`, and its section of the config file.
STRATEGIES = {
    "use_fsdp": ("FSDP", "fsdp_config"),
    "use_deepspeed": ("DEEPSPEED", "deepspeed_config"),
    "use_megatron_lm": ("MEGATRON_LM", "megatron_lm_config"),
}
MODES = ("multi_gpu", *STRATEGIES)

_ACCUMULATION = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
_OFFLOAD = one_of("none", "cpu", "nvme")
_KINDS = [kind.value for kind in constants.DistributedType]
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# They act only on TPUs and in SageMaker, and a job that asks for either is refused.
ELSEWHERE = {
    **dict.fromkeys(("tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "downcast_bf16"), switch),
    **dict.fromkeys(("tpu_name", "tpu_zone", "tpu_vm", "tpu_env", "vm", "env"), words),
    **dict.fromkeys(("command_file", "commands", "main_training_function"), words),
    **dict.fromkeys(("aws_access_key_id", "aws_secret_access_key"), words),
}
_PARALLELISM = {
    whole: "dp_replicate_size dp_shard_size tp_size cp_size sp_size sp_seq_length",
    words: "cp_backend cp_comm_strategy sp_backend sp_attn_implementation",
    boolean: "sp_seq_length_is_variable",
}
_MEGATRON = {
    whole: """
        tp_degree pp_degree num_micro_batches decoder_last_pipeline_num_layers recompute_num_layers
        expert_model_parallel_size expert_tensor_parallel_size context_parallel_size
    """,
    number: "gradient_clipping attention_dropout hidden_dropout",
    words: "recompute_granularity recompute_method attention_backend",
    boolean: """
        sequence_parallelism recompute_activations use_distributed_optimizer use_custom_fsdp
        no_load_optim no_save_optim eod_mask_loss optimizer_cpu_offload
        overlap_cpu_optimizer_d2h_h2d use_precision_aware_optimizer attention_softmax_in_fp32
        calculate_per_token_loss use_rotary_position_embeddings
    """,
}
# These belong in DeepSpeed's own JSON file.
_DEEPSPEED_JSON = """
    train_batch_size train_micro_batch_size_per_gpu steps_per_print wall_clock_breakdown fp16 bf16
    communication_data_type overlap_comm contiguous_gradients reduce_bucket_size
    allgather_bucket_size
"""
_TRANSFORMER_ENGINE = """
    use_autocast_during_eval margin interval format amax_history_len amax_history_length
    amax_compute_algo override_linear_precision opt_level
"""


def _each(names_by_reader: Mapping[Any, str]) -> list[tuple[Reader, str]]:
    return [(read, name) for read, names in names_by_reader.items() for name in names.split()]


OPTIONS: dict[str, Option] = {
    "distributed_type": Option(one_of(*_KINDS), only=tuple(set(_KINDS) - {"XLA"}), is_flag=False),
    "compute_environment": Option(words, only=("LOCAL_MACHINE",), is_flag=False),
    "cpu": Option(switch, variable="ACCELERATE_USE_CPU"),
    "multi_gpu": Option(switch),
    "use_fsdp": Option(switch, variable="ACCELERATE_USE_FSDP"),
    "use_deepspeed": Option(switch, variable="ACCELERATE_USE_DEEPSPEED"),
    "use_megatron_lm": Option(switch, variable="ACCELERATE_USE_MEGATRON_LM"),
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
    "gradient_accumulation_steps": Option(or_auto(whole), variable=_ACCUMULATION),
    "max_restarts": Option(whole),
    "num_cpu_threads_per_process": Option(whole, variable="OMP_NUM_THREADS"),
    "debug": Option(switch, variable="ACCELERATE_DEBUG_MODE"),
    "quiet": Option(switch),
    "enable_cpu_affinity": Option(switch),
    # These tune torchrun's meeting of the machines, which the launcher does its own way.
    "rdzv_backend": Option(
        lambda value: words(value).lower(), only=("static", "c10d"), matters=_on_several_machines
    ),
    "rdzv_conf": Option(words, only=("",), matters=_on_several_machines),
    "same_network": Option(switch),
    "monitor_interval": Option(number),
    "role": Option(words),
    "tee": Option(words, only=("0",)),
    "log_dir": Option(words, only=("",)),
    "no_python": Option(switch, only=(False,)),
    "tpu": Option(switch, only=(False,)),
    **{name: Option(read) for name, read in ELSEWHERE.items()},
    "mpirun_hostfile": Option(words, "mpirun_config", only=("",), matters=_mpirun_starts_processes),
    "mpirun_ccl": Option(words, "mpirun_config", is_flag=False),
    "ipex": Option(switch, "ipex_config", only=(False,), is_flag=False),
    "use_xpu": Option(switch, "ipex_config", only=(False,), is_flag=False),
    "dynamo_backend": _dynamo(one_of(*constants.DynamoBackend.__members__), "BACKEND"),
    "dynamo_mode": _dynamo(one_of(*_COMPILE_MODES), "MODE"),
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
    "fsdp_limit_all_gathers": Option(unread, "fsdp_config", is_flag=False),
    "deepspeed_config_file": _deepspeed(words, "CONFIG_FILE"),
    "zero_stage": _deepspeed(one_of("0", "1", "2", "3"), "ZERO_STAGE"),
    "offload_optimizer_device": _deepspeed(_OFFLOAD, "OFFLOAD_OPTIMIZER_DEVICE"),
    "offload_param_device": _deepspeed(_OFFLOAD, "OFFLOAD_PARAM_DEVICE"),
    "offload_optimizer_nvme_path": _deepspeed(words, "OFFLOAD_OPTIMIZER_NVME_PATH"),
    "offload_param_nvme_path": _deepspeed(words, "OFFLOAD_PARAM_NVME_PATH"),
    "zero3_init_flag": _deepspeed(boolean, "ZERO3_INIT"),
    "zero3_save_16bit_model": _deepspeed(boolean, "ZERO3_SAVE_16BIT_MODEL"),
    "deepspeed_moe_layer_cls_names": _deepspeed(words, "MOE_LAYER_CLS_NAMES"),
    "deepspeed_gradient_accumulation_steps": Option(
        or_auto(whole), "deepspeed_config", _ACCUMULATION, is_flag=False
    ),
    "gradient_clipping": Option(
        or_auto(number), "deepspeed_config", "ACCELERATE_GRADIENT_CLIPPING"
    ),
    "deepspeed_multinode_launcher": Option(
        words, "deepspeed_config", only=("standard", "nossh"), matters=_on_several_machines
    ),
    **{
        f"deepspeed_{name}": Option(
            words, "deepspeed_config", only=("",), matters=_deepspeed_starts_machines
        )
        for name in ("hostfile", "exclusion_filter", "inclusion_filter")
    },
    **{name: Option(unread, "deepspeed_config", is_flag=False) for name in _DEEPSPEED_JSON.split()},
    **{
        f"parallelism_config_{name}": _parallelism(read, name) for read, name in _each(_PARALLELISM)
    },
    **{f"megatron_lm_{name}": _megatron(read, name) for read, name in _each(_MEGATRON)},
    "fp8_backend": Option(
        lambda value: words(value).lower(), "fp8_config", only=("ao",), matters=_in_fp8
    ),
    "fp8_enable_fsdp_float8_all_gather": Option(boolean, "fp8_config"),
    "fp8_pad_inner_dim": Option(boolean, "fp8_config"),
    **{
        f"fp8_{name}": Option(
            switch if name == "use_autocast_during_eval" else words,
            "fp8_config",
            only=(),
            matters=_in_transformer_engine,
        )
        for name in _TRANSFORMER_ENGINE.split()
    },
}


@dataclass
class Given:
    """The options from one source: the flags, or a config file."""

    values: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)  # As the user wrote each, for errors.

    def add(self, name: str, value: Any, spelt: str) -> None:
        self.values[name] = read(name, value, spelt)
        self.spellings[name] = f"{spelt} is {value!r}"


def read(name: str, value: Any, spelt: str) -> Any:
    """The option's value, checked. `spelt` is how the user wrote its name."""
    try:
        return OPTIONS[name].read(value)
    except ValueError as error:
        raise ValueError(f"{spelt} is {value!r}: {error}.") from None


def refuse_unsupported(chosen: Chosen, spellings: Mapping[str, str]) -> None:
    for name, value in chosen.items():
        option = OPTIONS[name]
        if option.only is not None and value not in option.only and option.matters(chosen):
            raise ValueError(
                f"{spellings[name]}, which Paceline does not support. "
                "Remove it, or launch with Accelerate itself."
            )
