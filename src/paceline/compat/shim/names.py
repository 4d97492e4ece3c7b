"""Which of Accelerate's names are served, and from which module of this package."""

import importlib
from typing import Any

from paceline.compat.shim import unsupported

_BY_HOME = {
    "accelerator": "Accelerator",
    "backends.deepspeed_plugin": "DeepSpeedPlugin DummyOptim DummyScheduler HfDeepSpeedConfig",
    "backends.fsdp_plugin": "FullyShardedDataParallelPlugin",
    "backends.local_sgd": "LocalSGD",
    "backends.megatron_plugin": "MegatronLMPlugin",
    "big_models.alignment": """
        AlignDevicesHook align_module_device get_state_dict_from_offload
        get_state_dict_offloaded_model has_offloaded_params
    """,
    "big_models.attaching": """
        attach_align_device_hook attach_align_device_hook_on_blocks attach_execution_device_hook
    """,
    "big_models.device_maps": """
        check_device_map clean_device_map get_balanced_memory get_max_memory
    """,
    "big_models.dispatch": "cpu_offload cpu_offload_with_hook disk_offload dispatch_model",
    "big_models.hooks": """
        CpuOffload LayerwiseCastingHook ModelHook SUPPORTED_PYTORCH_LAYERS_FOR_UPCASTING
        SequentialHook UserCpuOffloadHook add_hook_to_module attach_layerwise_casting_hooks
        remove_hook_from_module remove_hook_from_submodules
    """,
    "big_models.loading": "load_checkpoint_and_dispatch load_checkpoint_in_model load_state_dict",
    "big_models.offloaded": """
        OffloadedWeightsLoader PrefixedDataset extract_submodules_state_dict load_offloaded_weight
        load_offloaded_weights offload_state_dict offload_weight save_offload_index
    """,
    "big_models.placement": """
        check_device_same get_non_persistent_buffers init_empty_weights init_on_device
        normalize_device set_module_tensor_to_device
    """,
    "big_models.planning": "fallback_allocate infer_auto_device_map",
    "big_models.sizes": """
        CustomDtype calculate_maximum_sizes compute_module_sizes compute_module_total_buffer_size
        convert_file_size_to_int dtype_byte_size get_max_layer_size get_module_leaves
        id_tensor_storage
    """,
    "big_models.ties": """
        check_tied_parameters_in_config check_tied_parameters_on_same_device find_tied_parameters
        get_module_size_with_ties retie_parameters
    """,
    "checkpoint.files": "clean_state_dict_for_safetensors load save",
    "checkpoint.fsdp_files": """
        load_fsdp_model load_fsdp_optimizer save_fsdp_model save_fsdp_optimizer
    """,
    "checkpoint.functions": """
        load_accelerator_state load_custom_state save_accelerator_state save_custom_state
    """,
    "checkpoint.merging": "merge_fsdp_weights",
    "commands.config": "get_config_parser",
    "commands.env": "env_command env_command_parser",
    "commands.estimate": "estimate_command estimate_command_parser",
    "commands.launch": "launch_command launch_command_parser",
    "commands.merge": "merge_command merge_command_parser",
    "constants": """
        BETA_SP_AVAILABLE_DEEPSPEED_VERSION BETA_TP_AVAILABLE_TRANSFORMERS_VERSION BaseEnum
        ComputeEnvironment DDPCommunicationHookType DistributedType DynamoBackend EnumWithContains
        FP8BackendType FSDP2_STATE_DICT_TYPE FSDP_AUTO_WRAP_POLICY FSDP_BACKWARD_PREFETCH
        FSDP_MODEL_NAME FSDP_SHARDING_STRATEGY FSDP_STATE_DICT_TYPE LoggerType MODEL_NAME
        OPTIMIZER_NAME PROFILE_PATTERN_NAME PrecisionType RNGType RNG_STATE_NAME SAFE_MODEL_NAME
        SAFE_WEIGHTS_INDEX_NAME SAFE_WEIGHTS_NAME SAFE_WEIGHTS_PATTERN_NAME SAMPLER_NAME SCALER_NAME
        SCHEDULER_NAME WEIGHTS_INDEX_NAME WEIGHTS_NAME WEIGHTS_PATTERN_NAME
    """,
    "data.loaders": """
        DataLoaderAdapter DataLoaderDispatcher DataLoaderShard DataLoaderStateMixin SkipDataLoader
        get_sampler prepare_data_loader skip_first_batches
    """,
    "data.sharding": """
        BatchSamplerShard IterableDatasetShard SeedableRandomSampler SkipBatchSampler
    """,
    "launch.config_file": """
        ClusterConfig default_config_file default_json_config_file default_yaml_config_file
        load_config_from_file write_basic_config
    """,
    "launch.functions": "PrepareForLaunch debug_launcher notebook_launcher",
    "logging": """
        MultiProcessAdapter get_logger get_verbosity set_verbosity set_verbosity_debug
        set_verbosity_error set_verbosity_info set_verbosity_warning tqdm
    """,
    "optimizers": """
        AcceleratedOptimizer AcceleratedScheduler DeepSpeedOptimizerWrapper
        DeepSpeedSchedulerWrapper
    """,
    "parallelism": """
        DeepSpeedSequenceParallelConfig ParallelismConfig TorchContextParallelConfig
        TorchTensorParallelConfig
    """,
    "processes": "wait_for_everyone",
    "settings": """
        AORecipeKwargs AutocastKwargs DataLoaderConfiguration DistributedDataParallelKwargs
        GradScalerKwargs GradientAccumulationPlugin InitProcessGroupKwargs KwargsHandler
        ProfileKwargs ProjectConfiguration TorchDynamoPlugin
    """,
    "state": """
        AcceleratorState GradientState PartialState get_active_deepspeed_plugin is_initialized
    """,
    "trackers": """
        AimTracker ClearMLTracker CometMLTracker DVCLiveTracker GeneralTracker LOGGER_TYPE_TO_CLASS
        MLflowTracker SwanLabTracker TensorBoardTracker TrackioTracker WandBTracker filter_trackers
        get_available_trackers on_main_process register_tracker_class
    """,
    "utils.environment": """
        clear_environment convert_dict_to_env_variables disable_fsdp_ram_efficient_loading
        enable_fsdp_ram_efficient_loading get_int_from_env parse_choice_from_env parse_flag_from_env
        patch_environment purge_accelerate_environment str_to_bool
    """,
    "utils.errors": "CannotPadNestedTensorWarning DistributedOperationException",
    "utils.general": """
        are_libraries_initialized convert_bytes get_pretty_name merge_dicts recursive_getattr
    """,
    "utils.imports": """
        check_cuda_fp8_capability compare_versions get_torch_accelerator_backend
        is_4bit_bnb_available is_8bit_bnb_available is_aim_available is_amdsmi_available
        is_bf16_available is_bitsandbytes_multi_backend_available is_bnb_available
        is_boto3_available is_clearml_available is_comet_ml_available is_cuda_available
        is_datasets_available is_deepspeed_available is_dvclive_available is_fp16_available
        is_fp8_available is_habana_gaudi1 is_hpu_available is_import_timer_available
        is_lomo_available is_matplotlib_available is_megatron_lm_available is_mlflow_available
        is_mlu_available is_mps_available is_musa_available is_neuron_available is_npu_available
        is_numpy_available is_pandas_available is_peft_available is_pynvml_available
        is_pytest_available is_rich_available is_rocm_available is_sagemaker_available
        is_schedulefree_available is_sdaa_available is_swanlab_available is_tensorboard_available
        is_timm_available is_torch_distributed_available is_torch_version is_torch_xla_available
        is_torchao_available is_torchdata_available is_torchdata_stateful_dataloader_available
        is_torchvision_available is_tqdm_available is_trackio_available
        is_transformer_engine_available is_transformer_engine_mxfp8_available
        is_transformers_available is_triton_available is_wandb_available is_xccl_available
        is_xpu_available
    """,
    "utils.inspection": """
        extract_model_from_parallel get_module_children_bottom_up get_module_class_from_name
        is_compiled_module is_peft_model named_module_tensors
    """,
    "utils.machine": "check_os_kernel get_free_port is_port_in_use",
    "utils.memory": """
        clear_device_cache find_executable_batch_size release_memory should_reduce_batch_size
    """,
    "utils.operations": """
        broadcast broadcast_object_list gather gather_object pad_across_processes reduce
    """,
    "utils.precision": """
        convert_model_to_fp8_ao convert_outputs_to_fp32 get_grad_scaler
        get_mixed_precision_context_manager has_ao_layers
    """,
    "utils.regions": "compile_regions has_compiled_regions has_repeated_blocks is_repeated_blocks",
    "utils.rng": "set_seed synchronize_rng_state synchronize_rng_states",
    "utils.sharded": """
        GatheredParameters copy_tensor_to_devices get_model_tp_size get_parameters_from_modules
        model_has_dtensor
    """,
    "utils.structures": """
        TensorInformation concatenate convert_to_fp32 find_batch_size find_device get_data_structure
        get_shape honor_type ignorant_find_batch_size initialize_tensors is_namedtuple
        is_tensor_information is_torch_tensor listify pad_input_tensors recursively_apply
        send_to_device slice_tensors
    """,
}
HOMES = {name: home for home, names in _BY_HOME.items() for name in names.split()}


def find(name: str, module: str) -> Any:
    """What stands for `name`. `module` is where it was looked for."""
    if name in HOMES:
        return getattr(importlib.import_module(f"paceline.compat.{HOMES[name]}"), name)
    if name in unsupported.NAMES:
        return unsupported.placeholder(name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
