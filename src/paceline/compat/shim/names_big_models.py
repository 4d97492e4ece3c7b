"""The served names for big models, by the module that has them."""

BY_HOME = {
    "big_models.placement": """
        align_module_device clean_device_map dispatch_model get_max_layer_size get_max_memory
        has_offloaded_params init_empty_weights init_on_device load_checkpoint_and_dispatch
        load_checkpoint_in_model remove_hook_from_module remove_hook_from_submodules
        set_module_tensor_to_device
    """,
}
