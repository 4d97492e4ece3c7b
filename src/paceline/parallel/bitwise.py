"""What `bitwise=True` asks of a model and of its machines.

The sums that keep the bits are in `group/ordered_sum.py`, and in each strategy's `ordered.py`.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from paceline._torch.autograd import version
from paceline._torch.modules import is_persistent
from paceline.group import Communicator
from paceline.group.late_checks import user_level
from paceline.model.buffers.batch_norm import norm_layers
from paceline.tensors.determinism import platform_of, refusal
from paceline.tensors.device import widest_float
from paceline.tensors.nested import listed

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


@contextlib.contextmanager
def refusing_writes_to_others(model: nn.Module, models: Iterable[nn.Module]) -> Iterator[None]:
    """Put around a step. Of another engine's buffers, only BatchNorm's are brought to agree."""
    others = [other for other in models if other is not model]
    kept = set(model.modules() if others else ()).union(*map(norm_layers, others))
    watched = [
        (f"{path}.{name}".lstrip("."), module, name, buffer, version(buffer))
        for other in others
        for path, module in other.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if module not in kept and is_persistent(module, name)
    ]
    yield
    if keys := [
        key
        for key, module, name, buffer, was in watched
        if getattr(module, name) is not buffer or version(buffer) != was
    ]:
        raise refusal(
            f"the loss changes {listed(keys, str)} in another engine's model, and a process runs "
            "only its own batches",
            "Keep that model in eval mode there",
        )


def _differences(ours: dict[str, Any], theirs: dict[str, Any], left: str, right: str) -> str:
    return "".join(
        f"\n  {_TOPICS[key]}: {left} {ours.get(key)}, {right} {value}"
        for key, value in theirs.items()
        if ours.get(key) != value
    )
