"""Accelerate's other names. They import, and raise when they are used."""

import functools
from typing import Any, NoReturn

_LISTED = """
    AbstractTrainStep BaseConfig BertTrainStep BnbQuantizationConfig ConvertOutputsToFp32
    CustomArgumentParser CustomHelpFormatter DeepSpeedEngineWrapper
    GPTTrainStep MegatronEngine MegatronLMDummyDataLoader MegatronLMDummyScheduler
    MegatronLMOptimizerWrapper MegatronLMSchedulerWrapper SageMakerConfig SageMakerDistributedType
    T5TrainStep TERecipeKwargs TORCH_DISTRIBUTED_OPERATION_TYPES TORCH_LAUNCH_PARAMS
    ThreadLocalSharedDict TorchTensorParallelPlugin
    _refuse_recurrent_layers_under_sequence_parallelism add_model_config_to_megatron_parser
    apply_fp8_autowrap avg_losses_across_data_parallel_group chained_operation
    check_cuda_p2p_ib_support clean_option compile_regions_deepspeed compile_regions_fsdp2
    config_command_parser contextual_fp8_autocast convert_model deepspeed_launcher
    deepspeed_required default_command_parser do_nothing ensure_weights_retied
    filter_first_and_last_linear_layers fsdp2_apply_ac fsdp2_canonicalize_names
    fsdp2_load_full_state_dict fsdp2_prepare_auto_wrap_policy fsdp2_prepare_model
    fsdp2_switch_optimizer_parameters gather_tensor_shape get_accelerator_free_memory
    get_cpu_distributed_information get_current_device_type get_distributed_backend
    get_fsdp2_grad_scaler get_gpu_info get_keys_to_not_convert has_4bit_bnb_layers
    has_transformer_engine_layers install_xla is_torch_xpu_tensor load_and_quantize_model
    map_pytorch_optim_to_deepspeed move_to_device multi_gpu_launcher parse_bert_config
    parse_glm4_moe_config parse_gpt2_config parse_llama_config parse_t5_config patch_optimizer_step
    prepare_deepspeed_cmd_env prepare_multi_gpu_env prepare_pippy prepare_sagemager_args_inputs
    prepare_simple_launcher_cmd_env prepare_tpu replace_with_bnb_layers sagemaker_launcher
    set_numa_affinity simple_launcher test_launch torchao_required tpu_launcher tpu_pod_launcher
    update_command_parser verify_operation
"""
NAMES = frozenset(_LISTED.split())


def refusal(what: str, fix: str = "") -> NotImplementedError:
    fix = fix or "See docs/accelerate.md for what is, or run this script with Accelerate itself."
    return NotImplementedError(f"{what} is not supported by Paceline's Accelerate API. {fix}")


class _Placeholder(type):
    """Its classes can be subclassed, and named in annotations and `isinstance`, as imports do."""

    _name: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"accelerate's {cls._name}")

    def __getattr__(cls, name: str) -> NoReturn:
        # Only an enumeration's members: tools that walk over modules probe for other attributes.
        if name.isupper():
            raise refusal(f"accelerate's {cls._name}")
        raise AttributeError(str(refusal(f"accelerate's {cls._name}.{name}")))


@functools.cache
def placeholder(name: str) -> type:
    return _Placeholder(name, (), {"_name": name, "__module__": "paceline.compat"})
