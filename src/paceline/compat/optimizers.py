"""Prepared optimizers and schedulers, which stand still while gradients accumulate."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.optim import overflow_flags
from paceline.compat.data import loops
from paceline.compat.exact import draws
from paceline.compat.exact.steps import ExactSteps
from paceline.compat.state import GradientState
from paceline.optim.step import match_layouts

_PACE = "paceline_steps_per_update"


class AcceleratedOptimizer(Optimizer):
    """`optimizer` is the script's own, whose other attributes show through."""

    _is_accelerate_prepared = True
    is_only = False  # Of its accelerator, so that its update is the last work on a batch.

    def __init__(self, optimizer: Optimizer, device_placement: bool = True, scaler: Any = None):
        self.optimizer = optimizer
        self.scaler = scaler
        self.gradient_state = GradientState()
        self.around_step: Callable[[], Any] = contextlib.nullcontext
        self.before_step: Callable[[], None] | None = None
        self.exact: ExactSteps | None = None
        self._overflows: Sequence[Tensor | bool] = []

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler puts a function of its own in `step`.
        own = {name: value for name, value in vars(self).items() if name != "step"}
        return own | {"before_step": None, "exact": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"before_step": None, "exact": None} | state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def train(self) -> None:
        """Schedule-free optimizers have modes."""
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.optimizer.zero_grad(**{} if set_to_none is None else {"set_to_none": set_to_none})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        match_layouts(self.optimizer)
        if self.before_step is not None:
            self.before_step()
        with self.around_step(), draws.alike_on_all(stays=self.is_only):
            result = self._step(*() if closure is None else (closure,))
        self._note_update()
        return result

    def _note_update(self) -> None:
        """Even one that fp16 has skipped."""
        if self.exact is not None:
            self.exact.note_update()
        loops.note_update()

    def _step(self, *arguments: Any) -> Any:
        if self.scaler is None or not self.scaler.is_enabled():
            return self.optimizer.step(*arguments)
        result = self.scaler.step(self.optimizer, *arguments)
        self._overflows = overflow_flags(self.scaler, self.optimizer)
        self.scaler.update()
        return result

    @property
    def step_was_skipped(self) -> bool:
        """Whether fp16's gradients overflowed in the last step."""
        return any(self._overflows)

    @property
    def _is_overflow(self) -> bool:
        """Scripts that skip an update themselves set it, so that the scheduler waits too."""
        return self.step_was_skipped

    @_is_overflow.setter
    def _is_overflow(self, was_skipped: bool) -> None:
        self._overflows = [was_skipped]


class AcceleratedScheduler:
    """It steps once for each process, since the script counted batches before sharding them."""

    _is_accelerate_prepared = True
    steps_per_update: int | None = None  # Where `Schedules` has found how the script counted.

    def __init__(
        self,
        scheduler: Any,
        optimizers: Any,
        step_with_optimizer: bool = True,
        split_batches: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.optimizers = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
        self.step_with_optimizer = step_with_optimizer
        self.split_batches = split_batches
        self.gradient_state = GradientState()

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not self.step_with_optimizer:
            self.scheduler.step(*args, **kwargs)
            return
        if not self.gradient_state.sync_gradients:
            return
        if any(optimizer.step_was_skipped for optimizer in self.optimizers):
            return
        for _ in range(self.steps_per_update or (1 if self.split_batches else loops.world().size)):
            # Padding can add steps, and OneCycleLR raises once it is past its end.
            end = getattr(self.scheduler, "total_steps", None)
            if end is None or self.split_batches or self.scheduler._step_count <= end:
                self.scheduler.step(*args, **kwargs)

    def state_dict(self) -> Any:
        state = self.scheduler.state_dict()
        return state if self.steps_per_update is None else state | {_PACE: self.steps_per_update}

    def load_state_dict(self, state_dict: Any) -> None:
        if isinstance(state_dict, dict) and _PACE in state_dict:
            state_dict = dict(state_dict)
            if (saved := state_dict.pop(_PACE)) != (self.steps_per_update or saved):
                raise ValueError(
                    f"This schedule was saved at {saved} steps for each update and now takes "
                    f"{self.steps_per_update}, since its length follows the number of processes. "
                    "Resume on the number that saved it."
                )
        self.scheduler.load_state_dict(state_dict)


class DeepSpeedOptimizerWrapper(AcceleratedOptimizer):
    """DeepSpeed updates and clears inside `accelerator.backward`, so nothing is left to do."""

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        pass

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.gradient_state.sync_gradients:
            self._note_update()

    @property
    def step_was_skipped(self) -> bool:
        return bool(getattr(self.optimizer, "overflow", False))


class DeepSpeedSchedulerWrapper(AcceleratedScheduler):
    """For a scheduler that DeepSpeed steps itself."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass
