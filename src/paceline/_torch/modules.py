"""A module's insides, and the classes that torch does not export."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import batchnorm, module as modules
from torch.utils.data import DataLoader

BatchNorm = batchnorm._BatchNorm
NormWithStatistics = batchnorm._NormBase
IncompatibleKeys = modules._IncompatibleKeys


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `to` does, without the checks that some libraries add to it."""
    module._apply(convert)


def run_pre_hooks(module: nn.Module) -> None:
    """As a call without arguments would, before `forward`."""
    for key, hook in module._forward_pre_hooks.items():
        hook(module, (), *[{}] * (key in module._forward_pre_hooks_with_kwargs))


def run_post_hooks(module: nn.Module, output: Any) -> Any:
    for hook in module._forward_hooks.values():
        changed = hook(module, (), output)
        output = output if changed is None else changed
    return output


def iterator_methods(loader: DataLoader[Any]) -> tuple[Callable[..., Any], ...]:
    """Those by which a subclass can change what its batches are."""
    return type(loader).__iter__, type(loader)._get_iterator
