"""Which of Accelerate's names are served, and from which module of this package."""

import importlib
from typing import Any

from paceline.compat.shim import names_big_models, names_helpers, names_launching, unsupported

_BY_HOME = {
    **names_big_models.BY_HOME,
    **names_helpers.BY_HOME,
    **names_launching.BY_HOME,
    "accelerator": "Accelerator",
    "data.sharding": """
        BatchSamplerShard IterableDatasetShard SeedableRandomSampler SkipBatchSampler
    """,
    "backends.megatron_plugin": "MegatronLMPlugin",
    "parallelism": "ParallelismConfig TorchContextParallelConfig TorchTensorParallelConfig",
    "backends.deepspeed_plugin": "DeepSpeedPlugin DummyOptim DummyScheduler HfDeepSpeedConfig",
    "backends.fsdp_plugin": "FullyShardedDataParallelPlugin",
    "data.loaders": """
        DataLoaderAdapter DataLoaderDispatcher DataLoaderShard DataLoaderStateMixin SkipDataLoader
        get_sampler prepare_data_loader skip_first_batches
    """,
    "backends.local_sgd": "LocalSGD",
    "utils.operations": """
        broadcast broadcast_object_list gather gather_object pad_across_processes reduce
    """,
    "optimizers": """
        AcceleratedOptimizer AcceleratedScheduler DeepSpeedOptimizerWrapper
        DeepSpeedSchedulerWrapper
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
}
HOMES = {name: home for home, names in _BY_HOME.items() for name in names.split()}


def find(name: str, module: str) -> Any:
    """What stands for `name`. `module` is where it was looked for."""
    if name in HOMES:
        return getattr(importlib.import_module(f"paceline.compat.{HOMES[name]}"), name)
    if name in unsupported.NAMES:
        return unsupported.placeholder(name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
