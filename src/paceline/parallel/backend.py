"""The interface behind which a strategy runs a step. `state.py` has the one for its state.

A step is `begin`, `forward_backward`, `wait` and `finish`, and later `grad_norm` and `update`.
Every rank makes the same calls, except `forward`. The defaults are plain PyTorch on one rank.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.model.compile import check_compilable, compile_blocks
from paceline.model.float8 import convert_to_float8
from paceline.model.initialization import ModelShards, initialize, warn_of_frozen
from paceline.model.placement import place
from paceline.model.precision import FLOAT8, Precision, autocast
from paceline.optim import gradients, step
from paceline.optim.grad_norm import LocalGradients, global_norm, ordered_norm
from paceline.optim.optimizers import prefer_fused
from paceline.parallel.axes import Axes
from paceline.parallel.registry import registry_of
from paceline.parallel.state import BackendState
from paceline.tensors.device import Number
from paceline.tensors.sharded import is_split

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a strategy builds its back end from."""

    axes: Axes
    model: nn.Module
    optimizers: list[Optimizer]
    precision: Precision | None = None
    compile: bool = False
    bitwise: bool = False
    has_grid: bool = False
    bare_dtensors: bool = False  # As Accelerate gives them, and not as `GlobalTensor`s.
    clip_norm: float | None = None  # `Updater` applies it. Here, for a vendor's config to agree.


class Schedulable(Protocol):
    """A microbatch, as a schedule sees it."""

    def forward(self) -> None: ...

    def backward(self, *, sync: bool) -> None:
        """With `sync`, all gradients so far are summed over the ranks."""


class Backend:
    """Building one puts the model on the device, with the main process's weights.

    Attributes:
        comm: the ranks whose gradients are summed.
        parameters: all of the model's, frozen or not, once the back end has arranged them.
        sync_each_batch: whether every microbatch's backward pass is to reduce.
        bitwise: whether to add the microbatches' gradients in their order. Each is then sent by
            itself, and `sync` marks the last.
        shards_gradients: whether `local_gradients` may be only a part of the gradient.
        reuses_gradient_memory: whether the next step writes over `.grad`, as in a bucket.
        knows_used_early: whether `used` and `flags` hold before `wait`, so that the step's totals
            can travel beside the last gradients.
        computes_loss: False on a pipeline's earlier stages, where `forward` gives a stand-in.
        has_received_gradients: there, whether the next backward pass has any to pass on.
        anchors: leaves beside the parameters, to which every backward pass must go.
    """

    parameters: list[nn.Parameter]
    sync_each_batch = False
    shards_gradients = False
    reuses_gradient_memory = False
    knows_used_early = False
    computes_loss = True
    has_received_gradients = False
    anchors: Sequence[Tensor] = ()

    def __init__(self, setup: Setup) -> None:
        self.axes = setup.axes
        self.comm = setup.axes.gradient
        self.device = self.comm.device
        self.model = setup.model
        self.optimizers = setup.optimizers
        self.precision = setup.precision
        self.bitwise = setup.bitwise
        self.registry = registry_of(self.comm)
        self.state = BackendState(setup.model, setup.optimizers, setup.axes.world)
        self._earlier: list[Tensor | None] | None = None

    def take_parameters(self) -> None:
        """Call once the model is arranged."""
        self.parameters = list(self.model.parameters())
        for optimizer in self.optimizers:
            prefer_fused(optimizer, self.model)

    def init_weights(self, fn: Callable[[nn.Module], object] | None, seed: int) -> None:
        """Every rank calls it."""
        state, world = self.state, self.axes.world
        world.barrier("init_weights")
        if not state.meta_init.keys:
            return
        targets = state.model_state()
        shards = ModelShards(targets, state.meta_init.dtypes, world)
        unfilled = state.unfilled()
        if world.rank == 0 and len(unfilled) < len(state.meta_init.dtypes):
            warn_of_frozen(self.model, unfilled)
        with world.tracked("init_weights"), state.meta_init.being_filled():
            initialize(self.model, shards, unfilled, fn, seed)
        state.load_model_state(targets)
        state.meta_init.filled()

    def replicated(self) -> list[Tensor]:
        """The model's parameters of which all ranks of the data axis hold the same values."""
        return list(self.model.parameters())

    def begin(self) -> None:
        """Start a sum of gradients from nothing. Those already there come back in `finish`."""
        self._earlier = gradients.set_aside(self.parameters, copy=self.reuses_gradient_memory)

    def forward_backward(self, microbatches: Sequence[Schedulable]) -> None:
        """The schedule. All ranks have equally many microbatches, though some may be empty.

        Another schedule may put backward passes off, if forward passes keep their order and the
        last backward pass syncs. It then calls `put_off` after each forward pass.
        """
        for microbatch in microbatches:
            microbatch.forward()
            microbatch.backward(sync=self.sync_each_batch or microbatch is microbatches[-1])

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        """Run the user's function, in which any method of the model may be used."""
        with autocast(self.precision, self.device):
            return function(batch)

    def put_off(self, loss: Tensor) -> Tensor:
        """Other forward passes will come before the backward pass through what this returns."""
        return loss

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        """Add `factor` times the gradient of `loss` to this model's parameters and no other's."""
        with self.reducing_pass(loss, sync):
            if loss is not None:
                gradients.add(loss, factor, [*self.trainable(), *self.anchors])

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        """Join the collectives of a backward pass, and keep nothing of it, NaNs included."""
        if loss.requires_grad:
            gradients.discard(loss, [*self.trainable(), *self.anchors])
        self.backward(None, 0.0, sync=sync)

    def masking(self, is_masked: Tensor) -> AbstractContextManager[object]:
        """Put around `backward`. If that flag on the device is set, the pass adds only zeros."""
        return gradients.masking(self.trainable(), is_masked)

    def reducing(self, sync: bool) -> AbstractContextManager[object]:
        """Put around one backward pass, or none. With `sync`, all so far is summed over `comm`.

        The sum may still be under way afterwards, until `wait`.
        """
        return contextlib.nullcontext()

    def reducing_pass(self, loss: Tensor | None, sync: bool) -> AbstractContextManager[object]:
        """`reducing`, for a pass whose loss is known beforehand."""
        return self.reducing(sync)

    def muted(self) -> AbstractContextManager[object]:
        """Put around a pass of the script's own, on a dummy batch: it reaches no parameter."""
        return contextlib.nullcontext()

    def unreduced_gradients(self) -> list[Tensor]:
        """What passes without a sync have left elsewhere than in `.grad` of `parameters`."""
        return []

    def forget_used(self) -> None:
        """For a caller that keeps the gradients in place, and so does without `begin`."""

    @property
    def may_overlap(self) -> bool:
        """Beside a sharded model's collectives, ours would fall in another order on each rank."""
        return self.registry.current is None or not self.registry.current.sharded

    def wait(self) -> None:
        """For the sums that `reducing` started."""

    def used(self) -> list[bool]:
        """For each of `parameters`, whether a microbatch of this rank has reached it."""
        return [parameter.grad is not None for parameter in self.parameters]

    def flags(self) -> list[bool]:
        """Whatever else `finish` must know to hold on any rank."""
        return []

    def from_last_stage(self, what: str, value: T) -> T:
        """What the ranks that compute the loss pass."""
        return value

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        """Multiply the sum by `factor`. `used()` gives `used` and then `flags`, over all ranks."""
        usage = zip(self.used(), self.parameters, strict=True)
        if not all(mine or not parameter.requires_grad for mine, parameter in usage):
            for parameter, anywhere in zip(self.parameters, used(), strict=False):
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

    def trainable(self) -> list[Tensor]:
        """The leaves of the autograd graph that are this model's."""
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    def local_gradients(self) -> list[LocalGradients]:
        """What this rank stores, by how many ranks of the world store the same."""
        return [LocalGradients(gradients.of(self.parameters), self.axes.world.size)]

    def whole_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Parameters, each with a gradient as DDP holds it. Between them, the ranks give all."""
        return ((one, gradient) for one in self.parameters for gradient in gradients.of([one]))

    def grad_norm(self) -> Number:
        if self.bitwise:
            return self._ordered_norm()
        return global_norm(self.local_gradients(), self.axes.world, self.shards_gradients)

    def _ordered_norm(self) -> Number:
        """Each parameter has a slot for each part that the tensor axis may split it into."""
        axis = self.axes.tensor
        slots = {
            id(parameter): index * axis.size + axis.rank * is_split(parameter)
            for index, parameter in enumerate(self.parameters)
        }
        found = ((slots[id(parameter)], whole) for parameter, whole in self.whole_gradients())
        return ordered_norm(found, len(slots) * axis.size, self.axes.world)

    def scale_gradients(self, factor: Number) -> None:
        for tensors, _ in self.local_gradients():
            gradients.scale(tensors, factor)

    @property
    def can_skip_on_device(self) -> bool:
        """Whether `update` takes `skip`, which spares the host a wait for the norm."""
        return all(map(step.skips_on_device, self.optimizers))

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        """Scale the gradients and step the optimizers, unless `skip` holds a 1."""
        is_fused = clip_factor is not None and self._clips_in_kernel()
        if clip_factor is not None and not is_fused:
            self.scale_gradients(clip_factor)
        for optimizer in self.optimizers:
            step.step(optimizer, skip, clip_factor if is_fused else None)

    def _clips_in_kernel(self) -> bool:
        """It divides where other back ends multiply, which rounds otherwise."""
        return not self.bitwise and all(map(step.scales_by_itself, self.optimizers))

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def apply_float8_and_compile(setup: Setup) -> None:
    """Each back end calls it once, before it shards. It does not communicate.

    The model keeps its modules, parameters, hooks and keys, and may be on any device.
    """
    if setup.compile:
        check_compilable(setup.model)
    if setup.precision in FLOAT8:
        emulate = setup.precision == "fp8-emulated"
        convert_to_float8(setup.model, emulate=emulate, split_over=setup.axes.tensor.size)
    if setup.compile:
        compile_blocks(setup.model, bitwise=setup.bitwise)


class LocalBackend(Backend):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        apply_float8_and_compile(setup)
        place(setup.model, setup.optimizers, self.device)
        self.take_parameters()
