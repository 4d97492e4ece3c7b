"""The optimizers that compute from a part of a tensor what they would from the whole."""

import inspect

import torch
from torch.optim import Optimizer

# Each updates an element from that element's own history.
TORCH_KINDS = (
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)
_VENDORS_KINDS = ("FusedAdam", "FusedLion", "FusedSGD", "DeepSpeedCPUAdam", "DeepSpeedCPULion")


def works_by_element(optimizer: Optimizer, *, vendors: bool = True) -> bool:
    """A subclass counts where it keeps its parent's `step`."""
    kind = type(optimizer)
    steps = {inspect.unwrap(getattr(torch.optim, name).step) for name in TORCH_KINDS}
    return inspect.unwrap(kind.step) in steps or (vendors and kind.__name__ in _VENDORS_KINDS)
