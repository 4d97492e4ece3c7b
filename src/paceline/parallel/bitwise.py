"""What `bitwise=True` asks of a model and of its machines.

The sums that keep the bits are in `group/ordered_sum.py`, and in each strategy's `ordered.py`.
"""

import warnings
from typing import Any

import torch
from torch import nn

from paceline.group import Communicator
from paceline.group.late_checks import user_level
from paceline.tensors.determinism import platform_of, refusal
from paceline.tensors.device import widest_float

_TOPICS = {"device": "kind of device", "torch": "build of torch", "threads": "number of threads"}


def check_platform(world: Communicator) -> None:
    """Every rank calls it."""
    if widest_float(world.device) != torch.float64:
        raise ValueError(f"bitwise=True needs float64, which {world.device} lacks. Leave it out.")
    first, *others = world.all_gather("Engine", platform_of(world.device))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"bitwise=True, but the processes' kernels differ."
                f"{_differences(first, other, 'process 0 has', f'process {rank}')}\n"
                "Use one kind of machine and one build of torch, or leave bitwise out."
            )


def platform_state(device: torch.device) -> dict[str, Any]:
    return platform_of(device) | {"threads": torch.get_num_threads()}


def warn_of_other_platform(saved: dict[str, Any], device: torch.device) -> None:
    if lines := _differences(saved, platform_state(device), "saved with", "now"):
        warnings.warn(
            f"This run goes on with other kernels, so its bits will differ from an unbroken run's."
            f"{lines}\nTo keep them, resume as the run began.",
            stacklevel=user_level(),
        )


def check_modules(model: nn.Module) -> None:
    """Other writes that build on each other show only as the model runs, and raise then."""
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            why, cure = "normalises over all processes' batches", "Use BatchNorm"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            why, cure = "rounds its rows anew in each call", "Apply max_norm after engine.step()"
        else:
            continue
        raise refusal(f"{name or 'the model'} ({type(module).__name__}) {why}", cure)


def _differences(ours: dict[str, Any], theirs: dict[str, Any], left: str, right: str) -> str:
    return "".join(
        f"\n  {_TOPICS[key]}: {left} {ours.get(key)}, {right} {value}"
        for key, value in theirs.items()
        if ours.get(key) != value
    )
