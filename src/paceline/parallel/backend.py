"""The one interface behind which a strategy does its work.

A step is `begin`; for each round of batches `run`, then `backward`; `finish`; and later
`grad_norm` and `update`. Every member of the group makes the same calls, except `run`. The defaults
suit any back end that leaves gradients in the parameters' `.grad`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.group import Grid, Group
from paceline.group.group import comm_of
from paceline.model.compile import check_compilable, compile_blocks
from paceline.model.float8 import convert_to_float8
from paceline.model.loading import Unmatched, load_weights
from paceline.model.meta_init import MetaInit
from paceline.model.precision import FLOAT8, Precision, autocast
from paceline.optim import gradients, step
from paceline.optim.state import load_named_state, named_state, plan_state
from paceline.parallel.registry import registry_of
from paceline.parallel.state import whole_weights
from paceline.tensors.device import Number

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """`group` is what batches are dealt and summed over: under a `grid`, its `data`."""

    group: Group
    model: nn.Module
    optimizers: list[Optimizer]
    precision: Precision | None = None
    compile: bool = False
    grid: Grid | None = None
    clip_norm: float | None = None  # `Updater` applies it. Here, for a vendor's config to agree.

    @property
    def everyone(self) -> Group:
        """All the processes that hold any part of the model."""
        return self.group if self.grid is None else self.grid.world

    @property
    def tensor_size(self) -> int:
        return 1 if self.grid is None else self.grid.tensor.size


class Backend(ABC):
    """Building one puts the model on the device, with the main process's weights.

    Attributes:
        link: to those that get other batches.
        everyone: to all that hold a part of the model. It is `comm`, except under a grid.
        parameters: all of the model's, frozen or not, once the back end has arranged them.
        sync_each_batch: whether every round's `backward` is to reduce.
        unfilled: what was built on the meta device and has no values yet.
    """

    parameters: list[nn.Parameter]
    sync_each_batch = False
    meta_init: MetaInit

    def __init__(self, setup: Setup) -> None:
        self.group = setup.group
        self.comm = comm_of(setup.group)
        self.everyone = comm_of(setup.everyone)
        self.device = setup.group.device
        self.model = setup.model
        self.optimizers = setup.optimizers
        self.precision = setup.precision
        self.registry = registry_of(self.comm)
        self._earlier: list[Tensor | None] | None = None

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.precision, self.device)

    def run(self, call: Callable[[], T]) -> T:
        """Run the user's function, in which any method of the model may be used."""
        return call()

    def begin(self) -> None:
        """Start a sum of gradients from nothing. Those already there come back in `finish`."""
        self._earlier = gradients.set_aside(self.parameters)

    @abstractmethod
    def reducing(self, sync: bool) -> AbstractContextManager[object]:
        """Put around one backward pass, or none. With `sync`, all so far is summed over the group.

        The sum may still be under way afterwards, until `wait`.
        """

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        """Add `factor` times the gradient of `loss` to this model's parameters and no other's."""
        with self.reducing(sync):
            if loss is not None:
                gradients.add(loss, factor, self.trainable())

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        """Join the collectives of a backward pass, and keep nothing of it, NaNs included."""
        if loss.requires_grad:
            torch.autograd.grad(loss, self.trainable(), allow_unused=True)
        self.backward(None, 0.0, sync=sync)

    def wait(self) -> None:  # noqa: B027 (most back ends have finished by now)
        """For the sums that `reducing` started."""

    @abstractmethod
    def used(self) -> list[bool]:
        """For each of `parameters`, whether a batch of this process has reached it."""

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        """Multiply the sum by `factor`. `used()` is over all processes, and may wait for a GPU."""
        if not all(mine or not p.requires_grad for mine, p in self._usage()):
            for parameter, anywhere in zip(self.parameters, used(), strict=True):
                if not anywhere:
                    parameter.grad = None
        if isinstance(factor, Tensor) or factor != 1:
            self.scale_gradients(factor)
        gradients.add_back(self.parameters, self._earlier)
        self._earlier = None

    def abandon(self) -> None:
        """After an error: leave the gradients as `begin` found them."""
        self.clear_gradients()
        gradients.add_back(self.parameters, self._earlier)
        self._earlier = None

    @abstractmethod
    def grad_norm(self) -> Number:
        """Of the whole model's gradient; the same on all, and not finite if any part is not."""

    def scale_gradients(self, factor: Number) -> None:
        gradients.scale(gradients.of(self.parameters), factor)

    @property
    def can_skip_on_device(self) -> bool:
        """Whether `update` takes `skip`, which spares the host a wait for the norm."""
        return all(map(step.skips_on_device, self.optimizers))

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        """Scale the gradients and step the optimizers, unless `skip` holds a 1."""
        if clip_factor is not None:
            self.scale_gradients(clip_factor)
        for optimizer in self.optimizers:
            step.step(optimizer, skip)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the whole model's parameters, however they are spread."""
        return [tuple(parameter.shape) for parameter in self.model.parameters()]

    def weights(self) -> dict[str, Any]:
        return whole_weights(self.model, self.everyone)

    def load_weights(self, path: str | os.PathLike[str], strict: bool) -> Unmatched:
        state = self.model_state()
        unmatched = load_weights(self.everyone, self.model, state, path, strict)
        self.load_model_state(state)
        return unmatched

    def model_state(self) -> dict[str, Any]:
        """The live tensors, under the plain model's keys, for a checkpoint to read or fill."""
        return self.model.state_dict()

    def load_model_state(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [named_state(self.model, optimizer) for optimizer in self.optimizers]

    def plan_optimizer_states(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """`saved`, with tensors to fill in place of its meta tensors. It changes nothing."""
        pairs = zip(self.optimizers, saved, strict=True)
        return [plan_state(self.model, *pair) for pair in pairs]

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            load_named_state(self.model, optimizer, state)

    def trainable(self) -> list[Tensor]:
        """The leaves of the autograd graph that are this model's."""
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    def _usage(self) -> Iterator[tuple[bool, nn.Parameter]]:
        return zip(self.used(), self.parameters, strict=True)


def accelerate(setup: Setup) -> None:
    """Each back end calls it once, before it shards. It does not communicate.

    The model keeps its modules, parameters, hooks and keys, and may be on any device.
    """
    if setup.compile:
        check_compilable(setup.model)
    if setup.precision in FLOAT8:
        emulate = setup.precision == "fp8-emulated"
        convert_to_float8(setup.model, emulate=emulate, split_over=setup.tensor_size)
    if setup.compile:
        compile_blocks(setup.model)
