"""The buffers that are not BatchNorm's. They take one rank's values, or else cause a warning."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline._torch.modules import is_persistent, power_iteration_vectors
from paceline.group import Communicator
from paceline.group.late_checks import user_level
from paceline.model.buffers.batch_norm import norm_layers
from paceline.model.buffers.writes import Evidence, Writes
from paceline.model.placement import broadcast_from_main
from paceline.tensors.determinism import refusal
from paceline.tensors.device import is_readable
from paceline.tensors.nested import listed

_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_SHAPE_RULE = " (a saved buffer needs one shape on all processes; give a cache persistent=False)"


class OtherBuffers:
    """The calls that end in a collective are `agree`, `adopt` and `take_from_main`."""

    def __init__(self, comm: Communicator, model: nn.Module, *, bitwise: bool) -> None:
        self._comm = comm
        self._bitwise = bitwise
        combined = set(norm_layers(model))
        # By name, since a module may replace a buffer rather than write to it.
        self._places = [
            (module, name, f"{path}.{name}".lstrip("."))
            for path, module in model.named_modules()
            for name, _ in module._buffers.items()  # Those that are None may be filled later.
            if is_persistent(module, name)
            if not (module in combined and name in _NORM_BUFFERS)
        ]
        self.exist = bool(self._places)
        self._own = self._current()
        self._shapes = list(map(_shape, self._own))
        self._changed = False
        self._writes = Writes(comm.device)
        # These sets hold indices into `_places`.
        self._recurrent = {
            index
            for index, (module, name, _) in enumerate(self._places)
            if name in power_iteration_vectors(module)
        }
        self._suspects: set[int] = set()
        self._reported: set[int] = set()

    def begin(self) -> None:
        if self.exist:
            self._writes.begin(self._current())

    def note(self) -> None:
        """After the first microbatch, and after the last."""
        if self.exist:
            self._writes.note(self._current())

    def probing(self) -> contextlib.AbstractContextManager[None]:
        """Watches those that several ranks changed alike the last time."""
        if not self._suspects:
            return contextlib.nullcontext()
        suspects = ((i, one) for i, one in enumerate(self._current()) if i in self._suspects)
        return self._writes.probing({index: one for index, one in suspects if one is not None})

    def changes(self) -> str:
        """Call before `agree`, and go on only if all got the same words: else sizes would clash."""
        changed = ""
        for index, (module, name, key) in enumerate(self._places):
            buffer = getattr(module, name) if name in module._buffers else None
            if buffer is not self._own[index]:  # The new one may be a view of the user's data.
                if hasattr(buffer, "plain"):  # It was computed from a sharded weight.
                    buffer = buffer.plain()  # type: ignore[union-attr]
                self._own[index] = buffer = _copy(buffer)
                if buffer is not None:
                    module._buffers[name] = buffer
            if (shape := _shape(buffer)) != self._shapes[index]:
                changed += f", which left the buffer {key} "
                changed += "None" if shape is None else f"with shape {tuple(shape)}"
        self._changed = bool(changed)
        return changed and changed + _SHAPE_RULE

    def evidence(self) -> Tensor | None:
        """Numbers to be summed over the ranks."""
        return self._writes.evidence(self._comm.rank == 0, self._recurrent) if self.exist else None

    def agree(self, evidence: Tensor) -> None:
        """After a step."""
        if self._changed:
            self._shapes = list(map(_shape, self._own))
        if is_readable(evidence):
            found = self._judged(evidence.tolist(), "backward", in_time=True)
            self._take([index for index in found if not found[index].by_main])
        else:  # Reading it now would make the host wait.
            own = weakref.ref(self)
            self._comm.context.late_checks.put_off(
                own, evidence, functools.partial(_judge_late, own)
            )
        broadcast_from_main(self._comm, [buffer for buffer in self._own if buffer is not None])

    def adopt(self, evidence: Tensor) -> None:
        """After a `predict`."""
        self._take(list(self._judged(evidence.tolist(), "predict", in_time=True)))

    def take_from_main(self) -> None:
        """As values, since one may have changed its shape."""
        mine = dict(enumerate(map(_copy, self._current())))
        self._put(self._comm.broadcast("the sending of the main process's buffers", mine))

    def _current(self) -> list[Tensor | None]:
        return [
            module._buffers[name] if name in module._buffers else None  # noqa: SIM401 (TorchScript)
            for module, name, _ in self._places
        ]

    def _judged(self, rows: list[list[float]], call: str, in_time: bool) -> dict[int, Evidence]:
        """Of the buffers that changed. Unless it comes `in_time`, they follow the main process."""
        found = {index: Evidence(*row) for index, row in enumerate(rows) if any(row)}
        wrong = {i for i, one in found.items() if one.differs or not (in_time or one.by_main)}
        if self._bitwise:  # A lone rank can see this much, and so refuses it too.
            wrong |= {index for index, one in found.items() if one.again}
        else:
            wrong -= self._reported
            self._reported |= wrong
        self._suspects = {i for i, one in found.items() if one.writers > 1} - self._reported
        if wrong and (self._bitwise or self._comm.rank == 0):
            keys = listed([self._places[index][2] for index in sorted(wrong)], str)
            cure = (
                "For spectral norm, keep the layer in eval mode there, and run it in training mode "
                "once a step, outside the function"
                if wrong & self._recurrent
                else "Return what the update needs, gather it, and update the buffer outside the "
                "function. Give a mere cache persistent=False, and use BatchNorm in place of "
                "SyncBatchNorm or InstanceNorm with running statistics"
            )
            if self._bitwise:
                raise refusal(f"each batch given to {call} changes the buffers {keys}", cure)
            warnings.warn(
                f"The function given to {call} changes the buffers {keys}. They get only one "
                f"process's changes, so the result depends on the number of processes. {cure}.",
                stacklevel=user_level(),
            )
        return found

    def _take(self, indices: Sequence[int]) -> None:
        """Give these buffers the values of the first rank that changed each."""
        if not indices:
            return
        current, wrote = self._current(), self._writes.changed().tolist()
        mine = {index: _copy(current[index]) for index in indices if wrote[index]}
        everyones = self._comm.all_gather("the sending of changed buffers", mine)
        self._put({index: value for theirs in everyones[::-1] for index, value in theirs.items()})

    def _put(self, values: dict[int, Tensor | None]) -> None:
        current = self._current()
        for index, value in values.items():
            (module, name, _), buffer = self._places[index], current[index]
            is_own = buffer is self._own[index] and _shape(buffer) == _shape(value)
            if is_own and buffer is not None and value is not None:
                buffer.detach().copy_(value)
            elif name in module._buffers:
                module._buffers[name] = self._own[index] = value


def _judge_late(reference: "weakref.ref[OtherBuffers]", rows: list[list[float]]) -> None:
    if (buffers := reference()) is not None:
        buffers._judged(rows, "backward", in_time=False)


def _shape(buffer: Tensor | None) -> torch.Size | None:
    return None if buffer is None else buffer.shape


def _copy(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()
