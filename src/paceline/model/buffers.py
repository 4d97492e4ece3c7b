"""Buffers: keeping them alike on all processes, and untouched by a dummy batch."""

from collections.abc import Iterable

import torch
from torch import nn

from paceline._torch.modules import is_persistent
from paceline.group import Communicator
from paceline.model.batch_norm import RunningStatistics, norm_layers
from paceline.model.placement import broadcast_from_main

_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_SHAPE_RULE = " (a saved buffer needs one shape on all processes; give a cache persistent=False)"


class BufferSync:
    """BatchNorm's are combined over the step's batches. The others follow the main process."""

    def __init__(self, comm: Communicator, model: nn.Module) -> None:
        self._comm = comm
        self.statistics = RunningStatistics(comm, model)
        combined = set(norm_layers(model))
        # By name, since a module may replace a buffer rather than write to it.
        self._others = [
            (module, name, f"{path}.{name}".lstrip("."))
            for path, module in model.named_modules()
            for name, _ in module._buffers.items()  # Those that are None may be filled later.
            if is_persistent(module, name)
            if not (module in combined and name in _NORM_BUFFERS)
        ]
        self._own = [getattr(module, name) for module, name, _ in self._others]
        self._shapes = list(map(_shape, self._own))
        self._changed = False

    def changes(self) -> str:
        """Call before `agree`, and go on only if all got the same words: else sizes would clash."""
        changed = ""
        for index, (module, name, key) in enumerate(self._others):
            buffer = getattr(module, name) if name in module._buffers else None
            if buffer is not self._own[index]:  # The new one may be a view of the user's data.
                self._own[index] = buffer = _copy(buffer)
                if buffer is not None:
                    module._buffers[name] = buffer
            if (shape := _shape(buffer)) != self._shapes[index]:
                changed += f", which left the buffer {key} "
                changed += "None" if shape is None else f"with shape {tuple(shape)}"
        self._changed = bool(changed)
        return changed and changed + _SHAPE_RULE

    def agree(self, microbatches: int) -> None:
        """Every member calls it."""
        self.statistics.combine(microbatches)
        if self._changed:
            self._shapes = list(map(_shape, self._own))
        if self._own:
            broadcast_from_main(self._comm, [buffer for buffer in self._own if buffer is not None])


def _shape(buffer: torch.Tensor | None) -> torch.Size | None:
    return None if buffer is None else buffer.shape


def _copy(buffer: torch.Tensor | None) -> torch.Tensor | None:
    return None if buffer is None else buffer.detach().clone()


class SavedBuffers:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._kept = [
            (module, name, buffer, buffer.clone())
            for model in models
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name) and not buffer.is_meta
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._kept:
            buffer.data.copy_(values.detach())  # Keeps its version, which says whether it ran.
            module._buffers[name] = buffer
