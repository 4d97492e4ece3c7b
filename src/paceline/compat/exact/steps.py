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
from paceline.compat.state import GradientState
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
    "this step reaches the end of a loader whose batches the processes do not divide, and fewer "
    "processes would fill it from the next epoch. End the step with the loader, as accumulate() "
    "does by default for the loader that began last."
)
_OWN_MEAN = (
    "the script divides this short step's loss by its own process's number of batches, which the "
    "other processes do not all have. Use accelerator.accumulate(), and leave the division out."
)
_TWO_PASSES = (
    "BatchNorm runs again after a batch's first backward pass, so its statistics are combined in "
    "another order than on one process. Add the losses up, and call backward once."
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
        self._uses_accumulate = False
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
        self._warn_if_buffers_changed(_UNTRAINED)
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
            self._last_divisor = self._rounds if self._own_factor == 1 / self._rounds else None
        self._rounds = self._batches = 0
        if self.is_driven:  # Callbacks come next.
            loops.leave_batches()

    def before_forward(self, inputs: Any) -> None:
        if (loop := loops.loop_with_work(inputs)) is None or self.is_driven:
            return
        if turn := loop.choose(inputs):
            if draws.has_drawn():
                self._warn(
                    "this loop reads several batches ahead, and draws random numbers before it "
                    "calls the model. Put accelerator.accumulate() around each batch's work."
                )
            loop.use(turn)
        loop.note_run(is_backward=False)

    def weight(self, loss: Tensor, state: GradientState, can_rescale: bool) -> float:
        """What to multiply the loss by."""
        if (loop := loops.current_loop()) is None or loop.layout.seed is None:
            self._warn(_OUTSIDE)
            return 1.0
        if self.is_driven:
            return 1.0
        if loop.turn is self._turn:
            self._warn_if_buffers_changed(_TWO_PASSES)
        else:
            if self._batches < self._rounds * self._data.size:
                self._warn(_ACROSS_THE_END)
            self._turn = loop.turn
            self._rounds += 1
            self._batches += sum(self._counts())
            correction = self._correction(loss, state, loop)
            self._factor = correction if can_rescale and not loop.counts_itself else 1.0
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

    def _correction(self, loss: Tensor, state: GradientState, loop: loops.Loop) -> float:
        """From the mean over a full step to that over this one's batches."""
        size = self._data.size
        is_uneven = self._batches < self._rounds * size
        if self._uses_accumulate:
            if is_uneven and not (state.sync_with_dataloader and state.end_of_dataloader):
                self._warn(_ACROSS_THE_END)
            return max(1.0, state.num_steps * size / self._batches) if state.sync_gradients else 1.0
        # The script has its own divisor. It is the same on any number of processes, and so stays.
        self._own_factor = last_factor(loss)
        if is_uneven and self._last_divisor and self._own_factor != 1 / self._last_divisor:
            self._warn(_OWN_MEAN)
        elif is_uneven and self._own_factor is not None and not loop.loader.was_measured:
            self._warn(_ACROSS_THE_END)
        return 1.0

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

    def _warn_if_buffers_changed(self, text: str) -> None:
        if any(buffers.has_changed() for buffers in self._buffers.values()):
            self._warn(text)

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
