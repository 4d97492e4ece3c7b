"""Prepared optimizers and schedulers, which stand still while gradients accumulate."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.optim import overflow_flags
from paceline.compat.data import loops
from paceline.compat.state import GradientState
from paceline.optim.step import match_layouts


class AcceleratedOptimizer(Optimizer):
    """`optimizer` is the script's own, whose other attributes show through."""

    def __init__(self, optimizer: Optimizer, device_placement: bool = True, scaler: Any = None):
        self.optimizer = optimizer
        self.scaler = scaler
        self.gradient_state = GradientState()
        self.around_step: Callable[[], Any] = contextlib.nullcontext
        self._overflows: list[Tensor] = []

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
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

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
        with self.around_step():
            return self._step(*() if closure is None else (closure,))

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


class AcceleratedScheduler:
    """It steps once for each process, since the script counted batches before sharding them."""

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
        for _ in range(1 if self.split_batches else loops.world().size):
            # Padding can add steps, and OneCycleLR raises once it is past its end.
            end = getattr(self.scheduler, "total_steps", None)
            if end is None or self.split_batches or self.scheduler._step_count <= end:
                self.scheduler.step(*args, **kwargs)

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.scheduler.load_state_dict(state_dict)


class DeepSpeedOptimizerWrapper(AcceleratedOptimizer):
    """DeepSpeed updates and clears inside `accelerator.backward`, so nothing is left to do."""

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        pass

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        pass

    @property
    def step_was_skipped(self) -> bool:
        return bool(getattr(self.optimizer, "overflow", False))


class DeepSpeedSchedulerWrapper(AcceleratedScheduler):
    """For a scheduler that DeepSpeed steps itself."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass
