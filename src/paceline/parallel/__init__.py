"""The ways to spread a model over processes. Each is a frozen dataclass that builds a `Backend`."""

from typing import get_args

from torch import nn

from paceline.model.meta_init import MetaInit, compute_unsaved
from paceline.model.placement import lay_out_plainly, refuse_differences
from paceline.model.precision import check_master_weights, check_precision
from paceline.optim.optimizers import check_optimizers
from paceline.parallel.backend import Backend, Setup
from paceline.parallel.bitwise import check_modules, check_platform
from paceline.parallel.context import sum_over_tokens
from paceline.parallel.ddp import DDP
from paceline.parallel.deepspeed import DeepSpeed
from paceline.parallel.fsdp import FSDP
from paceline.parallel.megatron import Megatron
from paceline.tensors.absent import is_absent
from paceline.tensors.determinism import make_deterministic
from paceline.tensors.sharded import is_dtensor

Strategy = DDP | FSDP | DeepSpeed | Megatron

__all__ = ["DDP", "FSDP", "DeepSpeed", "Megatron", "Strategy", "sum_over_tokens"]


def start_backend(strategy: Strategy, setup: Setup) -> Backend:
    """Every rank calls it."""
    comm, model = setup.axes.world, setup.model
    if not isinstance(strategy, Strategy):
        kinds = ", ".join(f"paceline.{kind.__name__}(...)" for kind in get_args(Strategy))
        raise TypeError(f"strategy={strategy!r}: pass one of {kinds}.")
    if not isinstance(strategy, DDP | FSDP) and (given := setup.axes.beyond_tensor()):
        raise ValueError(
            f"{type(strategy).__name__} does not run on a grid with {given}. Use DDP or FSDP."
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise TypeError(f"model is wrapped in {type(model).__name__}. Pass the plain model.")
    if sharded := [
        name for name, one in model.named_parameters() if is_dtensor(one) or is_absent(one)
    ]:
        raise ValueError(
            f"{sharded[0]} is sharded already, by another Engine or by hand. Pass a plain model: "
            "one Engine takes several optimizers, and its model may run in any other's calls."
        )
    for name in ("compile", "bitwise"):
        if not isinstance(value := getattr(setup, name), bool):
            raise TypeError(f"{name}={value!r}: pass True or False.")
    check_precision(setup.precision, comm.device)
    check_optimizers(model, setup.optimizers)
    if setup.optimizers:
        check_master_weights(setup.precision, model)
    settings = {
        "strategy": type(strategy).__name__,
        "precision": setup.precision,
        "compile": setup.compile,
        "optimizer": [type(optimizer).__name__ for optimizer in setup.optimizers],
        "clip_norm": setup.clip_norm,
        "bitwise": setup.bitwise,
    }
    refuse_differences(comm, model, settings)
    if setup.bitwise:
        check_platform(comm)
        check_modules(model)
        lay_out_plainly(model)
    compute_unsaved(model, setup.optimizers)
    meta_init = MetaInit(model)
    backend = strategy._backend(setup)
    backend.state.meta_init = meta_init
    meta_init.watch()
    backend.registry.models.add(model)
    if setup.bitwise:
        make_deterministic()
        backend.registry.has_bitwise = True
    return backend
