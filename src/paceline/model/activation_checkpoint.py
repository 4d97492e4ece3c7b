"""Activation checkpointing, in place: the model keeps its modules and its keys."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline.model.blocks import transformers_models
from paceline.model.placement import persistent_buffers


def check_recomputable(model: nn.Module, units: list[nn.Module], cure: str) -> None:
    if not (units or _recomputing_by_themselves(model)):
        raise ValueError(
            f"activation_checkpointing=True, but this {type(model).__name__} repeats no block. "
            + cure
        )


def recompute_activations(model: nn.Module, units: list[nn.Module]) -> None:
    """Of the outermost units. transformers does its own layers, whose caches need care."""
    covered: set[nn.Module] = set()
    for inner in _recomputing_by_themselves(model):
        enable = getattr(inner, "activation_checkpointing_enable", None)
        (enable or inner.gradient_checkpointing_enable)({"use_reentrant": False})
        covered.update(inner.modules())
    for unit in reversed(units):
        if unit not in covered and not isinstance(unit.forward, _Recomputed):
            unit.forward = _Recomputed(unit)
        covered.update(unit.modules())


def _recomputing_by_themselves(model: nn.Module) -> list[Any]:
    found = (inner for _, inner in transformers_models(model))
    return [inner for inner in found if inner.supports_gradient_checkpointing]


class _Recomputed:
    def __init__(self, module: nn.Module) -> None:
        self.__wrapped__ = module.forward  # By this name, `inspect.signature` finds it.
        self._buffers = [
            (module.get_submodule(path), name)
            for path, _, name in (key.rpartition(".") for key, _ in persistent_buffers(module))
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        count, names = len(args), list(kwargs)

        # By position, since only there does torch look for the device whose generator to rewind.
        def forward(*values: Any) -> Any:
            return self.__wrapped__(
                *values[:count], **dict(zip(names, values[count:], strict=True))
            )

        options: dict[str, Any] = {}
        if self._buffers:
            again = _EarlierBuffers(self._buffers)
            options["context_fn"] = lambda: (contextlib.nullcontext(), again)
        return checkpoint(forward, *args, *kwargs.values(), use_reentrant=False, **options)


class _EarlierBuffers:
    """The second run sees what the first saw, and BatchNorm counts the batch once.

    It is entered by each backward pass through the graph, of which a gradient penalty makes two.
    """

    def __init__(self, places: list[tuple[nn.Module, str]]) -> None:
        self._earlier = [(module, name, getattr(module, name).clone()) for module, name in places]

    def __enter__(self) -> None:
        self._live = [(module, name, module._buffers[name]) for module, name, _ in self._earlier]
        for module, name, buffer in self._earlier:
            module._buffers[name] = buffer.clone()

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._live:
            module._buffers[name] = buffer
