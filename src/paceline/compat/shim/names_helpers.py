"""The served names for helpers, trackers and logging, by the module that has them."""

BY_HOME = {
    "utils.imports": """
        compare_versions is_torch_version is_aim_available is_bf16_available is_bnb_available
        is_boto3_available is_clearml_available is_comet_ml_available is_cuda_available
        is_datasets_available is_deepspeed_available is_dvclive_available is_fp16_available
        is_fp8_available is_hpu_available is_lomo_available is_matplotlib_available
        is_megatron_lm_available is_mlflow_available is_mlu_available is_mps_available
        is_musa_available is_neuron_available is_npu_available is_numpy_available
        is_pandas_available is_peft_available is_pytest_available is_rich_available
        is_sagemaker_available is_schedulefree_available is_sdaa_available is_swanlab_available
        is_tensorboard_available is_timm_available is_torch_xla_available is_torchao_available
        is_torchdata_available is_torchdata_stateful_dataloader_available is_torchvision_available
        is_tqdm_available is_trackio_available is_transformer_engine_available
        is_transformers_available is_triton_available is_wandb_available is_xpu_available
        check_cuda_fp8_capability get_torch_accelerator_backend is_habana_gaudi1
        is_import_timer_available
    """,
    "constants": """
        DDPCommunicationHookType DistributedType DynamoBackend LoggerType PrecisionType RNGType
        FSDP2_STATE_DICT_TYPE FSDP_AUTO_WRAP_POLICY FSDP_BACKWARD_PREFETCH FSDP_MODEL_NAME
        FSDP_SHARDING_STRATEGY FSDP_STATE_DICT_TYPE MODEL_NAME OPTIMIZER_NAME PROFILE_PATTERN_NAME
        RNG_STATE_NAME SAFE_MODEL_NAME SAFE_WEIGHTS_INDEX_NAME SAFE_WEIGHTS_NAME
        SAFE_WEIGHTS_PATTERN_NAME SAMPLER_NAME SCALER_NAME SCHEDULER_NAME WEIGHTS_INDEX_NAME
        WEIGHTS_NAME WEIGHTS_PATTERN_NAME BETA_SP_AVAILABLE_DEEPSPEED_VERSION
        BETA_TP_AVAILABLE_TRANSFORMERS_VERSION
    """,
    "utils.environment": """
        clear_environment get_int_from_env parse_choice_from_env parse_flag_from_env
        patch_environment purge_accelerate_environment str_to_bool
    """,
    "utils.rng": "set_seed synchronize_rng_state synchronize_rng_states",
    "utils.inspection": """
        extract_model_from_parallel get_module_class_from_name is_compiled_module is_peft_model
        named_module_tensors
    """,
    "logging": "MultiProcessAdapter get_logger tqdm",
    "utils.memory": """
        clear_device_cache find_executable_batch_size release_memory should_reduce_batch_size
    """,
    "utils.structures": """
        concatenate convert_to_fp32 find_batch_size find_device honor_type is_namedtuple
        is_torch_tensor listify recursively_apply send_to_device slice_tensors
    """,
    "trackers": "GeneralTracker MLflowTracker TensorBoardTracker WandBTracker on_main_process",
}
