"""Buffers: keeping them alike on all processes, and untouched by a stand-in batch."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from paceline.engine.batch_norm import RunningStatistics, norm_layers
from paceline.engine.placing import follow_main
from paceline.group.link import Link

_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Buffers:
    """BatchNorm's are combined over the step's batches. The others follow the main process."""

    def __init__(self, link: Link, model: nn.Module) -> None:
        self._link = link
        self.statistics = RunningStatistics(link, model)
        combined = set(norm_layers(model))
        # By name, since a module may replace a buffer rather than write to it.
        self._others = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
            if not (module in combined and name in _NORM_BUFFERS)
        ]

    def agree(self, rounds: int) -> None:
        """Every member calls it."""
        self.statistics.combine(rounds)
        if self._others:
            follow_main(self._link, [getattr(module, name) for module, name in self._others])


@contextlib.contextmanager
def buffers_restored(models: Iterable[nn.Module]) -> Iterator[None]:
    kept = [
        (module, name, buffer, buffer.clone())
        for model in models
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and not buffer.is_meta
    ]
    try:
        yield
    finally:
        with torch.no_grad():
            for module, name, buffer, values in kept:
                module._buffers[name] = buffer.copy_(values)
