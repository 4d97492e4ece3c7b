"""Run a PyTorch training loop on many processes, with the result of one."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from paceline import compat as compat
    from paceline import config as config
    from paceline import metrics as metrics
    from paceline import tracking as tracking
    from paceline.checkpoint import Checkpoints as Checkpoints
    from paceline.data import Step as Step
    from paceline.data import Steps as Steps
    from paceline.data import shard as shard
    from paceline.engine import Engine as Engine
    from paceline.engine import Loss as Loss
    from paceline.engine import Result as Result
    from paceline.engine import Update as Update
    from paceline.engine import count_samples as count_samples
    from paceline.group import Grid as Grid
    from paceline.group import Group as Group
    from paceline.group import OutOfStepError as OutOfStepError
    from paceline.group import PerProcess as PerProcess
    from paceline.group import init as init
    from paceline.group import seed as seed
    from paceline.launching import Stop as Stop
    from paceline.launching import launch as launch
    from paceline.parallel import DDP as DDP
    from paceline.parallel import FSDP as FSDP
    from paceline.parallel import DeepSpeed as DeepSpeed
    from paceline.parallel import Megatron as Megatron
    from paceline.parallel import Strategy as Strategy
    from paceline.runner import Runner as Runner

# Names load on first use, so that `import paceline` imports no torch.
_NAMES = {
    "group": ("Grid", "Group", "OutOfStepError", "PerProcess", "init", "seed"),
    "data": ("Step", "Steps", "shard"),
    "engine": ("Engine", "Loss", "Result", "Update", "count_samples"),
    "parallel": ("DDP", "FSDP", "DeepSpeed", "Megatron", "Strategy"),
    "checkpoint": ("Checkpoints",),
    "launching": ("Stop", "launch"),
    "runner": ("Runner",),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
_SUBPACKAGES = ("compat", "config", "metrics", "tracking")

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
