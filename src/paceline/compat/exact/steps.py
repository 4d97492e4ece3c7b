"""The steps of a script's own loop: which batch runs, its weight in the mean, and the buffers."""

import functools
import warnings
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline._torch.autograd import in_backward, last_factor
from paceline._torch.compile import eager
from paceline.compat.backends.reduction import reduction_of
from paceline.compat.data import loops
from paceline.compat.exact import draws
from paceline.compat.exact.buffers import Buffers
from paceline.group import Communicator
from paceline.group.late_checks import user_level
from paceline.model.buffers.batch_norm import norm_layers
from paceline.model.placement import persistent_buffers
from paceline.optim import gradients

_OUTSIDE = (
    "backward was called outside any loop over a prepared loader, so the batch's position is "
    "unknown. Prepare the loader, and loop over it directly."
)
_ACROSS_THE_END = (
    "this step goes on past the end of a loader whose batches the processes do not divide, so it "
    "holds fewer batches than on one process. Update at the loader's end, as accumulate() does by "
    "default."
)
_OWN_MEAN = (
    "the script divides this short step's loss by its own process's number of batches, which the "
    "other processes do not all have. Use accelerator.accumulate(), and leave the division out."
)
_UNTRAINED = (
    "BatchNorm's statistics changed without a call of accelerator.backward, so each process keeps "
    "its own. Call eval() on a model that does not train."
)


class ExactSteps:
    """Of one `Accelerator`, whose `data` axis this is.

    Attributes:
        is_driven: whether a trainer says which batch runs, and weighs the losses itself.
    """

    def __init__(self, data: Communicator) -> None:
        self.is_driven = False
        self._data = data
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._buffers: dict[nn.Module, Buffers] = {}
        self._told: set[str] = set()
        self._uses_accumulate = self._has_accumulated = False
        self._last_divisor: int | None = None  # If the script divided the last step by its length.
        self._turn: loops.Turn | None = None  # That of the last backward pass.
        self._factor = 1.0
        self._own_factor: float | None = None
        self._rounds = self._batches = 0  # Since the last update.
        loops.watchers.add(self)
        _hear_of_updates()

    def add(self, model: nn.Module) -> None:
        if model not in self._models:
            self._models.add(model)
            model.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True)
        has_buffers = norm_layers(model) or any(True for _ in persistent_buffers(model))
        if has_buffers and self._data.size > 1 and model not in self._buffers:
            self._buffers[model] = Buffers(self._data, model)

    def forget(self) -> None:
        for buffers in self._buffers.values():
            buffers.stop()
        self._buffers.clear()

    def begin_turn(self, loop: loops.Loop) -> None:
        for buffers in self._buffers.values():
            if buffers.has_changed():
                self._warn(_UNTRAINED)
        self._watch_buffers()

    def end_loop(self, loop: loops.Loop) -> None:
        self._watch_buffers()

    def note_accumulate(self) -> None:
        self._uses_accumulate = True
        if (loop := loops.loop_with_work()) and (turn := loop.choose()):
            loop.use(turn)

    def note_gather(self) -> None:
        if (loop := loops.current_loop()) and not (self._rounds or loop.turn.has_run):
            loop.counts_itself = True

    def note_update(self) -> None:
        if self._rounds:
            self._has_accumulated |= self._rounds > 1
            self._last_divisor = self._rounds if self._own_factor == 1 / self._rounds else None
        self._rounds = self._batches = 0

    def before_forward(self, inputs: Any) -> None:
        if (loop := loops.loop_with_work()) is None or self.is_driven:
            return
        if turn := loop.choose(inputs):
            if draws.has_drawn():
                self._warn(
                    "this loop reads several batches ahead, and draws random numbers before it "
                    "calls the model. Put accelerator.accumulate() around each batch's work."
                )
            loop.use(turn)
        loop.note_run(is_backward=False)

    def weight(self, loss: Tensor, rounds: int, ends_step: bool, can_rescale: bool) -> float:
        """What to multiply the loss by, where a full step has that many `rounds` of batches."""
        if (loop := loops.current_loop()) is None or loop.layout.seed is None:
            self._warn(_OUTSIDE)
            return 1.0
        if self.is_driven:
            return 1.0
        if loop.turn is not self._turn:
            if self._batches < self._rounds * self._data.size:
                self._warn(_ACROSS_THE_END)
            self._turn = loop.turn
            self._rounds += 1
            self._batches += sum(self._counts())
            is_ours = can_rescale and not loop.counts_itself
            self._factor = self._correction(loss, rounds, ends_step) if is_ours else 1.0
            if self._factor != 1 and self._rounds > 1:
                self._scale_gradients()
        return self._factor

    def after_backward(self) -> None:
        """Every process calls it."""
        if (loop := loops.current_loop()) is not None:
            loop.note_run(is_backward=True)
            draws.mark()
        # Each sees every BatchNorm layer, so none may write before all have read.
        for buffers in [one for one in self._buffers.values() if one.stop()]:
            buffers.combine(self._counts())
        for steps in _all_steps():
            steps._watch_buffers()

    def _correction(self, loss: Tensor, rounds: int, ends_step: bool) -> float:
        """From the mean over a full step to that over this one's batches."""
        size = self._data.size
        if self._uses_accumulate:
            return max(1.0, rounds * size / self._batches) if ends_step else 1.0
        # A loop that accumulates by itself has its own divisor, which is the same on any count.
        self._own_factor = last_factor(loss)
        is_uneven = self._batches < self._rounds * size
        if is_uneven and self._last_divisor and self._own_factor != 1 / self._last_divisor:
            self._warn(_OWN_MEAN)
        is_plain = self._own_factor is None and rounds == self._rounds == 1
        return size / self._batches if is_plain and not self._has_accumulated else 1.0

    def _scale_gradients(self) -> None:
        shards = [reduction_of(model) for model in self._models]
        plain = nn.ModuleList(model for model in self._models if reduction_of(model) is None)
        gradients.scale(gradients.of(list(plain.parameters())), self._factor)
        for backend in (one.backend for one in shards if one is not None):
            held = [*gradients.of(backend.parameters), *backend.unreduced_gradients()]
            for device in {one.device for one in held}:
                gradients.scale([one for one in held if one.device == device], self._factor)

    def _counts(self) -> list[int]:
        idle, width = loops.idle_in_any(), loops.world().size // self._data.size
        return [int(rank * width not in idle) for rank in range(self._data.size)]

    def _watch_buffers(self) -> None:
        found = loops.open_loops()
        for buffers in self._buffers.values():
            buffers.stop()
            if found:
                buffers.watch(is_dummy=any(loop.is_on_dummy for loop in found))

    def _warn(self, text: str) -> None:
        if text not in self._told and self._data.rank == 0:
            self._told.add(text)
            warnings.warn(f"exact=True: {text}", stacklevel=user_level())


def _all_steps() -> list[ExactSteps]:
    return [watcher for watcher in loops.watchers if isinstance(watcher, ExactSteps)]


@functools.cache
def _hear_of_updates() -> None:
    """The script may step an optimizer that it has not prepared."""

    def note(*_: Any) -> None:
        for steps in _all_steps():
            steps.note_update()

    register_optimizer_step_post_hook(note)


@eager
def _before_forward(model: nn.Module, args: Any, kwargs: Any) -> None:
    """A plain function, so that the model can still be copied and pickled."""
    for steps in () if in_backward() else _all_steps():
        if model in steps._models:
            steps.before_forward((args, kwargs))
