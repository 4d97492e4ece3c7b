"""The served names for launching and saved files, by the module that has them."""

BY_HOME = {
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
    "launch.config_file": """
        ClusterConfig default_config_file default_json_config_file default_yaml_config_file
        load_config_from_file write_basic_config
    """,
    "launch.functions": "PrepareForLaunch debug_launcher notebook_launcher",
}
