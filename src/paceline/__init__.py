"""Run a PyTorch training loop on many processes, with the result of one."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from paceline.moved import MovedModules as _MovedModules

if _TYPE_CHECKING:
    from paceline import (
        compat as compat,
        config as config,
        metrics as metrics,
        tracking as tracking,
    )
    from paceline.checkpoint import *
    from paceline.data import *
    from paceline.engine import *
    from paceline.group import *
    from paceline.launching import *
    from paceline.parallel import *
    from paceline.runner import Runner as Runner

# Names load on first use, so that `import paceline` imports no torch.
_NAMES = {
    "group": ("Grid", "Group", "OutOfStepError", "PerProcess", "init", "seed"),
    "data": ("Shards", "Step", "Steps", "shard"),
    "engine": ("Engine", "Loss", "Result", "Update", "count_samples"),
    "parallel": ("DDP", "FSDP", "DeepSpeed", "Megatron", "Strategy", "sum_over_tokens"),
    "checkpoint": ("Checkpoints",),
    "launching": ("Stop", "launch"),
    "runner": ("Runner",),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
_SUBPACKAGES = ("compat", "config", "metrics", "tracking")

_sys.meta_path.append(_MovedModules())

if not _TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return _import_module(f"paceline.{name}")
        if name == "__version__":
            return _import_module("importlib.metadata").version("paceline")
        if name not in _HOMES:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        globals()[name] = value = getattr(_import_module(f"paceline.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted([*_HOMES, *_SUBPACKAGES])
