"""Trying a piece of the script's code on a few tokens, to see whether an axis may split it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from paceline.optim.gradients import HALF
from paceline.tensors.rng import Generators


@contextlib.contextmanager
def trying_out(*modules: nn.Module) -> Iterator[None]:
    """Without gradients or dropout, and with draws that leave the generators as they were."""
    # The flag alone, since some modules do work when their mode changes.
    training = [part for module in modules for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        with Generators() as generators, torch.no_grad():
            generators.seed(0)
            yield
    finally:
        for part in training:
            part.training = True


def rounding(is_narrow: bool) -> float:
    """Of a result's norm. A GPU's kernels may round otherwise from one call to the next."""
    return 5e-2 if is_narrow else 1e-3


def differs(ours: Tensor, theirs: Tensor) -> bool:
    """By more than rounding. A NaN does not count. It waits for the device."""
    is_narrow = ours.dtype in HALF or torch.is_autocast_enabled(ours.device.type)
    limit = ours.float().norm() * rounding(is_narrow)
    return bool((ours.float() - theirs.float()).norm() > limit)
