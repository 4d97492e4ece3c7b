"""torch.compile's settings, and its marks on a module."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch._compile import _disable_dynamo

F = TypeVar("F", bound=Callable[..., Any])
Patch = Callable[[], Callable[[], None]]  # Returns what undoes it.
_MOST_SHAPES = 64


def eager(function: F) -> F:
    """`torch.compiler.disable`, but it imports the compiler only at the first call."""
    return cast(F, _disable_dynamo(function))


@contextlib.contextmanager
def before_compiling(action: Callable[[], None]) -> Iterator[None]:
    """Run `action` whenever code inside is about to be compiled, or compiled again."""
    handler: Any = importlib.import_module("torch._dynamo").callback_handler
    callback = handler.register_start_callback(lambda *_: action())
    try:
        yield
    finally:
        if callback in handler.start_callbacks:  # `torch.compiler.reset` clears them.
            handler.remove_start_callback(callback)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def plain_key(key: Any) -> Any:
    """A key without the marks of `torch.compile`."""
    if not isinstance(key, str) or "_orig_mod" not in key:
        return key
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def plain_keys(state: Mapping[str, Any]) -> Any:
    """The same mapping, unless one of its keys has such a mark."""
    if all(plain_key(key) is key for key in state):
        return state
    return {plain_key(key): value for key, value in state.items()}


def compile_call(module: nn.Module, **options: Any) -> None:
    """As `Module.compile` does, which would capture nothing of torch's own modules."""
    module._compiled_call_impl = functools.partial(torch.compile(_call, **options), module)


def compile_for_each_shape() -> None:
    for name, value in _for_each_shape().items():
        setattr(importlib.import_module("torch._dynamo").config, name, value)


def _for_each_shape(blocks: int = 1) -> dict[str, Any]:
    """Or a batch's kernels would depend on the shapes that its rank has seen before.

    torch makes a size dynamic once it has changed, and stops compiling at a limit.
    """
    dynamo: Any = importlib.import_module("torch._dynamo").config
    limit = max(dynamo.recompile_limit, _MOST_SHAPES) * blocks
    return {
        "automatic_dynamic_shapes": False,
        "recompile_limit": limit,
        "accumulated_recompile_limit": max(limit, dynamo.accumulated_recompile_limit),
        "fail_on_recompile_limit_hit": True,
    }


def block_patches(blocks: int, *, bitwise: bool = False) -> list[Patch]:
    """Settings for the calls of like blocks. torch's public `patch` is too slow to use at each."""
    dynamo: Any = torch._dynamo.config
    autograd: Any = torch._functorch.config
    # Blocks that read their own number, as for a key-value cache, need graphs of their own.
    limit = dynamo.recompile_limit * blocks
    limits = {
        "recompile_limit": limit,
        "accumulated_recompile_limit": max(limit, dynamo.accumulated_recompile_limit),
    }
    return [
        dynamo._make_closure_patcher(
            **_for_each_shape(blocks) if bitwise else limits,
            # Or a block that both recomputes and sets a Python variable is not compiled at all.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        ),
        # torch assumes that backward runs under the forward pass's autocast. Here it does not.
        autograd._make_closure_patcher(backward_pass_autocast="off"),
    ]


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)
