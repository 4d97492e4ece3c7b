"""`torch.compile` on a model's repeated blocks, in place.

Only `forward` is compiled. A block's hooks stay outside the graph, so that sharding, which gathers
weights in them, breaks no graph. `Module.compile` would take them in, and captures nothing where
the block is one of torch's own, such as a `Sequential`.
"""

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline._torch.compile import Patch, block_patches, is_compiled
from paceline.model.blocks import repeated_blocks
from paceline.tensors.rng import derive_seed

Forward = Callable[..., Any]


def check_compilable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                f"compile=True, but {name or 'the model'} is compiled already. "
                "Pass the plain model, or leave compile out."
            )


def compile_blocks(model: nn.Module, *, bitwise: bool = False) -> None:
    """Like blocks share their graphs. A model without any is compiled whole."""
    blocks = repeated_blocks(model) or [model]
    if type(model).forward is nn.Module.forward and blocks == [model]:
        raise ValueError(
            f"compile=True, but this {type(model).__name__} has no forward and no repeated blocks. "
            "Leave compile out, and call .compile() on the parts that you run."
        )
    kinds: dict[str, list[nn.Module]] = {}
    for block in blocks:
        if not isinstance(block.forward, _CompiledForward):
            kinds.setdefault(_kind(block), []).append(block)
    for kind, alike in kinds.items():
        entry, settings = torch.compile(_entry(kind)), block_patches(len(alike), bitwise=bitwise)
        for block in alike:
            block.forward = _CompiledForward(block.forward, entry, settings)


class _CompiledForward:
    """A copy or a pickle of the block gets the plain `forward` back, bound to itself."""

    def __init__(self, forward: Forward, entry: Forward, settings: list[Patch]) -> None:
        self.__wrapped__ = forward  # By this name, `inspect.signature` finds it.
        self._entry = entry
        self._settings = settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside a graph of the user's.
            return self.__wrapped__(*args, **kwargs)
        reverts = [change() for change in self._settings]
        try:
            return self._entry(self.__wrapped__, args, kwargs)
        finally:
            for revert in reverts:
                revert()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def _kind(block: nn.Module) -> str:
    parts = [type(part).__name__ for part in block.modules()]
    shapes = [tuple(parameter.shape) for parameter in block.parameters()]
    return f"{parts[0]}_{derive_seed(parts, shapes) >> 39:x}"


def _entry(name: str) -> Forward:
    """A function with code of its own, since torch counts graphs and learns shapes by the code."""
    return types.FunctionType(_call.__code__.replace(co_name=name), globals())


def _call(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)
