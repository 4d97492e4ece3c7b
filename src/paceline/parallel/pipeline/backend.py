"""A pipeline's back end. It runs the schedule, and leaves one stage's gradients to another one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.group.subgroups import along
from paceline.model.placement import broadcast_batch, broadcast_weights, persistent_buffers
from paceline.optim import gradients
from paceline.optim.grad_norm import LocalGradients
from paceline.parallel.backend import Backend, Schedulable, Setup
from paceline.parallel.pipeline.calls import Calls, LeftForNextStage
from paceline.parallel.pipeline.flight import Flight
from paceline.parallel.pipeline.messages import Message, broadcast
from paceline.parallel.pipeline.schedule import one_f_one_b
from paceline.parallel.pipeline.stages import Stages
from paceline.parallel.pipeline.state import StageState
from paceline.tensors.absent import USED_HERE, Absent, is_absent
from paceline.tensors.device import Number
from paceline.tensors.sharded import count_parts

T = TypeVar("T")


class PipelineBackend(Backend):
    """`parameters` are the whole model's. Other stages' are absent, and so are their gradients."""

    shards_gradients = True

    def __init__(self, setup: Setup, stages: Stages, build: Callable[[Setup], Backend]) -> None:
        super().__init__(setup)
        axes, self._stages = self.axes, stages
        self._pipeline = axes.pipeline
        broadcast_weights(axes.pipeline, self.model)
        # A link is a group of two, in which a broadcast is a send and its receive.
        pairs = [(stage, stage + 1) for stage in range(stages.count - 1)]
        links = [stages.among(*some) for some in (pairs[::2], pairs[1::2]) if some]
        self._next, self._previous = (
            links[stages.own % len(links)],
            links[stages.own % len(links) - 1],
        )
        sharers = {one: stages.among(one) for one in sorted(set(stages.holders)) if len(one) > 1}
        self._absent: list[nn.Parameter] = []
        for optimizer in self.optimizers:
            optimizer.register_step_pre_hook(functools.partial(_forget_gradients, self._absent))
        within = axes._replace(world=along(axes.grid, axes.shape, 1, 2, 3))
        with stages.alone(self.optimizers, self.device):
            self._stage = build(dataclasses.replace(setup, axes=within))
        self.parameters = list(self.model.parameters())
        self._absent += filter(is_absent, self.parameters)
        self._shared = {
            comm: [number for number, holders in enumerate(stages.holders) if holders == sharing]
            for sharing, comm in sharers.items()
            if stages.own in sharing
        }
        self.state = StageState(self._stage.state, stages, axes.grid, axes.pipeline)
        self.sync_each_batch = self._stage.sync_each_batch
        self.computes_loss = stages.own == stages.count - 1
        self._anchor = torch.zeros((), device=self.device, requires_grad=True)
        self._stage.anchors = [self._anchor]
        self._calls = Calls(stages, axes.pipeline)
        self._flight: Flight | None = None
        self._is_masked: Tensor | None = None

    def replicated(self) -> list[Tensor]:
        return [parameter for parameter in self._stage.replicated() if not is_absent(parameter)]

    def begin(self) -> None:
        _forget_gradients(self._absent)
        self._earlier = gradients.set_aside(self._tied(), copy=True)
        self._stage.begin()

    def forward_backward(self, microbatches: Sequence[Schedulable]) -> None:
        stages, flights = self._stages, dict[int, Flight]()
        self.registry.in_pipeline = True
        try:
            for action, index in one_f_one_b(stages.own, stages.count, len(microbatches)):
                self._flight = flight = flights.setdefault(index, Flight())
                what = f"the {action.partition(' ')[2]} of microbatch {index}"
                match action:
                    case "receive activations":
                        flight.incoming = broadcast(self._previous, what, None, 0)
                    case "forward":
                        microbatches[index].forward()
                    case "send activations":
                        broadcast(self._next, what, flight.outgoing, 0)
                        flight.outgoing = None
                    case "receive gradients":
                        message = broadcast(self._next, what, None, 1)
                        flight.gradients = message and message.value(self.device)
                    case "backward":
                        self.has_received_gradients = flight.gradients is not None
                        flight.before_backward()
                        is_last = index == len(microbatches) - 1
                        microbatches[index].backward(sync=self.sync_each_batch or is_last)
                        flight.incoming = None
                    case "send gradients":
                        found, flight.gradients = flight.gradients, None
                        message = None if found is None else Message.of(found)
                        broadcast(self._previous, what, message, 1)
        finally:
            self._flight, self.registry.in_pipeline = None, False

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        if (context := self.registry.current) is not None:
            # Only one stage may come to a sharded model, and a dummy batch needs all of them.
            context.settle_idle_ranks("on some")
        flight, self._flight = self._flight, None  # The function may call `predict`.
        if flight is None:
            return self._stage.forward(function, batch)
        handover = flight.received(self._anchor)
        self._calls.start(handover)
        try:
            returned = self._stage.forward(function, batch)
        except LeftForNextStage:
            returned = None
        finally:
            self._flight = flight
            self._calls.start(None)
        if not self.computes_loss:
            return self._stage.put_off(flight.stand_in(self._anchor, handover))
        if is_absent(getattr(returned, "value", returned)):
            raise RuntimeError(f"The last stage cannot compute the loss. {USED_HERE}")
        return returned

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        self._stage.backward(loss, factor, sync=sync)
        if loss is not None and self._flight is not None:
            self._flight.after_backward(self._is_masked)

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        self._stage.dummy_backward(loss, sync=sync)

    @contextlib.contextmanager
    def masking(self, is_masked: Tensor) -> Iterator[None]:
        self._is_masked = is_masked
        try:
            with self._stage.masking(is_masked):
                yield
        finally:
            self._is_masked = None

    def unreduced_gradients(self) -> list[Tensor]:
        return self._stage.unreduced_gradients()

    def wait(self) -> None:
        self._stage.wait()

    def used(self) -> list[bool]:
        return self._stage.used()

    def flags(self) -> list[bool]:
        return self._stage.flags()

    def from_last_stage(self, what: str, value: T) -> T:
        """The buffers that every stage has go along, since only it makes all writes to them."""
        last, parts = self._stages.count - 1, tuple(f"{one.name}." for one in self._stages.parts)
        own = {key: one for key, one in persistent_buffers(self.model) if not key.startswith(parts)}
        found: tuple[T, dict[str, Tensor]]
        found = broadcast_batch(self._pipeline, f"the result of {what}", (value, own), last)
        for key, values in () if self.computes_loss else found[1].items():
            if key in own and own[key].shape == values.shape:
                own[key].detach().copy_(values)
            else:
                path, _, name = key.rpartition(".")
                setattr(self.model.get_submodule(path), name, values)
        return cast(T, found[0])

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        self._stage.finish(factor, used)
        mine = [n for n, parameter in enumerate(self.parameters) if parameter.grad is not None]
        tied = zip(self._tied_numbers(), self._earlier or (), strict=False)
        mine += [number for number, earlier in tied if earlier is not None]
        reached = set().union(*self._pipeline.all_gather("the stages' gradients", mine))
        for number in reached:
            if is_absent(parameter := self.parameters[number]):
                parameter.grad = Absent.like(parameter, self.device)
        for comm, numbers in self._shared.items():
            self._sum_tied(comm, [self.parameters[n] for n in numbers if n in reached])
        gradients.add_back(self._tied(), self._earlier)
        self._earlier = None

    def abandon(self) -> None:
        self._stage.abandon()
        gradients.add_back(self._tied(), self._earlier)
        self._earlier = None

    def local_gradients(self) -> list[LocalGradients]:
        self._stage.local_gradients()  # It shards any that the script has assigned.
        stored: dict[tuple[torch.device, int], list[Tensor]] = {}
        for parameter, holders in zip(self.parameters, self._stages.holders, strict=True):
            for gradient in () if is_absent(parameter) else gradients.of([parameter]):
                copies = self._stage.axes.world.size // count_parts(parameter) * len(holders)
                stored.setdefault((gradient.device, copies), []).append(gradient)
        return [LocalGradients(tensors, copies) for (_, copies), tensors in stored.items()]

    @property
    def can_skip_on_device(self) -> bool:
        return self._stage.can_skip_on_device

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        _forget_gradients(self._absent)
        self._stage.update(clip_factor, skip)

    def _tied_numbers(self) -> list[int]:
        return [number for numbers in self._shared.values() for number in numbers]

    def _tied(self) -> list[nn.Parameter]:
        return [self.parameters[number] for number in self._tied_numbers()]

    @torch.no_grad()
    def _sum_tied(self, comm: Communicator, parameters: list[nn.Parameter]) -> None:
        with comm.tracked("the sum of a tied weight's gradients"):
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                own = local(parameter.grad)
                total = own.to(self.device).contiguous()
                comm.tensors.all_reduce(total)
                if total is not own:
                    own.copy_(total)


def _forget_gradients(absent: list[nn.Parameter], *_: Any) -> None:
    """An optimizer passes over a parameter that has none."""
    for parameter in absent:
        parameter.grad = None
