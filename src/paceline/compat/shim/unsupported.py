"""Accelerate's other names. They import, and raise when they are used."""

import functools
from typing import Any, NoReturn

_LISTED = """
    AbstractTrainStep AimTracker AlignDevicesHook BaseConfig BaseEnum BertTrainStep
    BnbQuantizationConfig CannotPadNestedTensorWarning ClearMLTracker ClusterConfig CometMLTracker
    ComputeEnvironment ConvertOutputsToFp32 CpuOffload CustomArgumentParser CustomDtype
    CustomHelpFormatter DVCLiveTracker DataLoaderAdapter DataLoaderStateMixin DeepSpeedEngineWrapper
    DeepSpeedSequenceParallelConfig DistributedOperationException EnumWithContains FP8BackendType
    GPTTrainStep GatheredParameters IterableDatasetShard LOGGER_TYPE_TO_CLASS LayerwiseCastingHook
    MegatronEngine MegatronLMDummyDataLoader MegatronLMDummyScheduler MegatronLMOptimizerWrapper
    MegatronLMPlugin MegatronLMSchedulerWrapper ModelHook OffloadedWeightsLoader PrefixedDataset
    PrepareForLaunch SageMakerConfig SageMakerDistributedType SequentialHook SkipBatchSampler
    SkipDataLoader SwanLabTracker T5TrainStep TERecipeKwargs TORCH_DISTRIBUTED_OPERATION_TYPES
    TORCH_LAUNCH_PARAMS TensorInformation ThreadLocalSharedDict TorchContextParallelConfig
    TorchTensorParallelConfig TorchTensorParallelPlugin TrackioTracker UserCpuOffloadHook
    add_hook_to_module add_model_config_to_megatron_parser apply_fp8_autowrap
    are_libraries_initialized attach_align_device_hook attach_align_device_hook_on_blocks
    attach_execution_device_hook attach_layerwise_casting_hooks
    avg_losses_across_data_parallel_group calculate_maximum_sizes chained_operation
    check_cuda_fp8_capability check_cuda_p2p_ib_support check_device_map check_device_same
    check_os_kernel check_tied_parameters_in_config check_tied_parameters_on_same_device
    clean_option clean_state_dict_for_safetensors clear_environment compile_regions
    compile_regions_deepspeed compile_regions_fsdp2 compute_module_sizes
    compute_module_total_buffer_size config_command_parser contextual_fp8_autocast convert_bytes
    convert_dict_to_env_variables convert_file_size_to_int convert_model convert_model_to_fp8_ao
    convert_outputs_to_fp32 copy_tensor_to_devices cpu_offload cpu_offload_with_hook
    deepspeed_launcher deepspeed_required default_command_parser default_config_file
    disable_fsdp_ram_efficient_loading disk_offload do_nothing dtype_byte_size
    enable_fsdp_ram_efficient_loading ensure_weights_retied extract_submodules_state_dict
    fallback_allocate filter_first_and_last_linear_layers filter_trackers find_tied_parameters
    fsdp2_apply_ac fsdp2_canonicalize_names fsdp2_load_full_state_dict
    fsdp2_prepare_auto_wrap_policy fsdp2_prepare_model fsdp2_switch_optimizer_parameters
    gather_tensor_shape get_accelerator_free_memory get_available_trackers get_balanced_memory
    get_config_parser get_cpu_distributed_information get_current_device_type get_data_structure
    get_distributed_backend get_free_port get_fsdp2_grad_scaler get_gpu_info get_grad_scaler
    get_int_from_env get_keys_to_not_convert get_mixed_precision_context_manager get_model_tp_size
    get_module_children_bottom_up get_module_leaves get_module_size_with_ties
    get_non_persistent_buffers get_parameters_from_modules get_pretty_name get_sampler get_shape
    get_state_dict_from_offload get_state_dict_offloaded_model get_torch_accelerator_backend
    get_verbosity has_4bit_bnb_layers has_ao_layers has_compiled_regions has_repeated_blocks
    has_transformer_engine_layers id_tensor_storage ignorant_find_batch_size infer_auto_device_map
    initialize_tensors install_xla is_4bit_bnb_available is_8bit_bnb_available is_amdsmi_available
    is_bitsandbytes_multi_backend_available is_habana_gaudi1 is_import_timer_available
    is_port_in_use is_pynvml_available is_repeated_blocks is_rocm_available is_tensor_information
    is_torch_distributed_available is_torch_xpu_tensor is_transformer_engine_mxfp8_available
    is_xccl_available launch_command launch_command_parser load_accelerator_state
    load_and_quantize_model load_config_from_file load_custom_state load_offloaded_weight
    load_offloaded_weights load_state_dict map_pytorch_optim_to_deepspeed merge_dicts
    merge_fsdp_weights model_has_dtensor move_to_device multi_gpu_launcher normalize_device
    offload_state_dict offload_weight pad_input_tensors parse_bert_config parse_glm4_moe_config
    parse_gpt2_config parse_llama_config parse_t5_config patch_optimizer_step
    prepare_deepspeed_cmd_env prepare_multi_gpu_env prepare_pippy prepare_sagemager_args_inputs
    prepare_simple_launcher_cmd_env prepare_tpu purge_accelerate_environment recursive_getattr
    register_tracker_class replace_with_bnb_layers retie_parameters sagemaker_launcher
    save_accelerator_state save_custom_state save_offload_index set_numa_affinity set_verbosity
    set_verbosity_debug set_verbosity_error set_verbosity_info set_verbosity_warning simple_launcher
    test_launch torchao_required tpu_launcher tpu_pod_launcher update_command_parser
    verify_operation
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
