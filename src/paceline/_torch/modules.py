"""A module's insides, and the classes that torch does not export."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import batchnorm, module as modules
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.data import DataLoader

BatchNorm = batchnorm._BatchNorm
NormWithStatistics = batchnorm._NormBase
IncompatibleKeys = modules._IncompatibleKeys

_OWN_HOOK = -1  # torch numbers its handles from 0.


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def power_iteration_vectors(module: nn.Module) -> list[str]:
    """The buffers of either of torch's spectral norms."""
    if isinstance(module, parametrizations._SpectralNorm):
        return ["_u", "_v"]
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [f"{hook.name}_{vector}" for hook in hooks for vector in "uv"]


def own_reset(module: nn.Module) -> Callable[[], object] | None:
    """Attention and `Transformer` have theirs under a private name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `to` does, without the checks that some libraries add to it."""
    module._apply(convert)


def set_pre_hook(module: nn.Module, hook: Callable[..., None], present: bool) -> None:
    """Always under one key, since `torch.compile` would compile again for each new handle's."""
    if present:
        module._forward_pre_hooks[_OWN_HOOK] = hook
    else:
        module._forward_pre_hooks.pop(_OWN_HOOK, None)


def around_call(module: nn.Module, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """From now on a call runs `wrapper(call, args, kwargs)`, outside all hooks. Gives `call`."""
    call = module._call_impl
    vars(module)["_call_impl"] = Wrapped(call, wrapper)
    return call


class Wrapped:
    """A copy or a pickle of the module gets its plain method back."""

    def __init__(self, method: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__ = method
        self._wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def post_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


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
