"""The served names for big models, by the module that has them."""

BY_HOME = {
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
}
