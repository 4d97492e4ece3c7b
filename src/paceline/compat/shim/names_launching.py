"""The served names for launching and saved files, by the module that has them."""

BY_HOME = {
    "checkpoint.files": "load save",
    "checkpoint.fsdp_files": """
        load_fsdp_model load_fsdp_optimizer save_fsdp_model save_fsdp_optimizer
    """,
    "launch.config_file": "write_basic_config",
    "launch.functions": "debug_launcher notebook_launcher",
}
