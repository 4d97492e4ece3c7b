"""The served names for helpers, trackers and logging, by the module that has them."""

BY_HOME = {
    "constants": """
        BETA_SP_AVAILABLE_DEEPSPEED_VERSION BETA_TP_AVAILABLE_TRANSFORMERS_VERSION BaseEnum
        ComputeEnvironment DDPCommunicationHookType DistributedType DynamoBackend EnumWithContains
        FP8BackendType FSDP2_STATE_DICT_TYPE FSDP_AUTO_WRAP_POLICY FSDP_BACKWARD_PREFETCH
        FSDP_MODEL_NAME FSDP_SHARDING_STRATEGY FSDP_STATE_DICT_TYPE LoggerType MODEL_NAME
        OPTIMIZER_NAME PROFILE_PATTERN_NAME PrecisionType RNGType RNG_STATE_NAME SAFE_MODEL_NAME
        SAFE_WEIGHTS_INDEX_NAME SAFE_WEIGHTS_NAME SAFE_WEIGHTS_PATTERN_NAME SAMPLER_NAME SCALER_NAME
        SCHEDULER_NAME WEIGHTS_INDEX_NAME WEIGHTS_NAME WEIGHTS_PATTERN_NAME
    """,
    "logging": """
        MultiProcessAdapter get_logger get_verbosity set_verbosity set_verbosity_debug
        set_verbosity_error set_verbosity_info set_verbosity_warning tqdm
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
