"""The first release's module paths, which imports, pickles and checkpoints may still hold."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Where each module's names are now. "" is `paceline` itself.
_HOMES = {
    "compat.availability": "compat.utils.imports",
    "compat.dealing": "compat.data.sharding",
    "compat.rounds": "compat.data.loops",
    "compat.shuffling": "compat.data.sources",
    "compat.sources": "compat.data.sources",
    "compat.replicated": "compat.backends.reduction",
    "engine.loading": "model.loading",
    "engine.strategies.ddp.shares": "parallel.ddp.sharded_optimizer",
    "engine.strategies.fsdp.recomputing": "model.activation_checkpoint",
    "engine.unfilled": "model.meta_init",
    "group.metric_states": "metrics",
    "group.pieces": "tensors.sharded",
}
_PUBLIC = """
    compat.deepspeed_plugin compat.environment compat.files compat.fsdp_files compat.fsdp_plugin
    compat.generators compat.inspection compat.loaders compat.local_sgd compat.memory
    compat.operations compat.placement compat.serving compat.structures data.one_pass
    engine.outcomes engine.strategies engine.strategies.ddp engine.strategies.deepspeed
    engine.strategies.fsdp engine.strategies.megatron group.grid group.guard group.per_process
    group.randomness group.startup launching.calling
"""
_HOMES |= {module: "compat" * module.startswith("compat") for module in _PUBLIC.split()}
_RENAMED = {
    "Box": "Shard",
    "Indexed": "IndexedShare",
    "Pieces": "ShardedValue",
    "Replicated": "DDPWrapper",
    "Round": "BatchLayout",
    "Source": "LoaderSource",
}


def has_moved(module: str) -> bool:
    return module.startswith("paceline.") and module.removeprefix("paceline.") in _HOMES


def _find(module: str, name: str) -> Any:
    home = f"paceline.{_HOMES[module.removeprefix('paceline.')]}".rstrip(".")
    return getattr(importlib.import_module(home), _RENAMED.get(name, name))


class MovedModules:
    """A finder for `sys.meta_path`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if has_moved(name) else None

    def create_module(self, spec: ModuleSpec) -> None:
        """The default module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__file__=None, __getattr__=lambda name: _find(module.__name__, name))
