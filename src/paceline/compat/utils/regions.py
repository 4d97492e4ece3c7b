"""Regional compilation: each repeated block is compiled alone, so that all share one graph."""

import copy
import types
from typing import Any

import torch
from torch import nn

from paceline.compat.utils.inspection import is_compiled_module


def is_repeated_blocks(module: nn.Module) -> bool:
    """Whether it is a `ModuleList` whose members are all of the first one's class."""
    if not isinstance(module, nn.ModuleList) or len(module) == 0:
        return False
    return all(isinstance(block, type(module[0])) for block in module)


def has_repeated_blocks(module: nn.Module) -> bool:
    return any(map(is_repeated_blocks, module.modules()))


def has_compiled_regions(module: nn.Module) -> bool:
    return any(map(is_compiled_module, module.modules()))


def compile_regions(module: nn.Module, **compile_kwargs: Any) -> Any:
    """A model on the same weights, with its blocks and the parts beside them compiled one by one.

    `module` stays as it is, and is the result's `_orig_mod`.
    """
    compiled = _compiled(module, compile_kwargs)
    if not is_compiled_module(compiled):
        vars(compiled)["_orig_mod"] = module  # Not as a child, whose weights would be saved twice.
    return compiled


def _compiled(module: nn.Module, options: dict[str, Any]) -> Any:
    is_container = type(module).forward is nn.Module.forward
    if not is_container and not has_repeated_blocks(module):
        return torch.compile(module, **options)
    twin = copy.copy(module)
    for name, value in vars(module).items():
        # A method that stayed bound to `module`, such as an autocasting `forward`, would run the
        # plain blocks.
        if isinstance(value, types.MethodType) and value.__self__ is module:
            vars(twin)[name] = types.MethodType(value.__func__, twin)
    twin._modules = dict(module._modules)
    for name, child in module._modules.items():
        if child is not None:
            is_block = is_repeated_blocks(module) and type(child).forward is not nn.Module.forward
            part = torch.compile(child, **options) if is_block else _compiled(child, options)
            setattr(twin, name, part)
    return twin
