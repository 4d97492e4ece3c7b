"""The calls of a model's parts on one stage: its own are run, and the others' are replayed."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from paceline._torch.autograd import in_backward
from paceline._torch.compile import eager
from paceline._torch.modules import around_call
from paceline._torch.tensors import operands_of
from paceline.group import Communicator
from paceline.parallel.block_calls import (
    Call,
    LeakCheck,
    Recorded,
    Recording,
    cache_in,
    hidden_state,
    with_hidden_state,
)
from paceline.parallel.pipeline.messages import Message, broadcast
from paceline.parallel.pipeline.stages import Part, Stages
from paceline.parallel.registry import registry_of
from paceline.tensors.absent import USED_HERE, Absent, is_absent, with_arrived
from paceline.tensors.nested import map_tensors
from paceline.tensors.rng import global_rng_state, set_global_rng_state, torch_draws

_ORDER_RULE = (
    "A loss function may run a pipeline's model once for each batch, so join inputs such as a "
    "chosen and a rejected answer into one batch. Modules go to stages in the order in which they "
    "are defined, so define them in the order in which they run."
)


@dataclass
class Record:
    """A part's call, as another stage replays it.

    Attributes:
        draws: the generators' state afterwards, if it drew. So dropout is that of one process.
    """

    name: str
    output: Any
    recorded: Recorded
    draws: dict[str, Any] | None


@dataclass
class Handover:
    """What a microbatch's forward pass has done so far.

    Attributes:
        entry: the part at which the last stage left the function, if it did.
        arguments: that part's tensors that may have been computed from weights, by their place.
    """

    records: list[Record] = field(default_factory=list)
    entry: str | None = None
    arguments: dict[int, Tensor] = field(default_factory=dict)
    draws: dict[str, Any] | None = None


class LeftForNextStage(BaseException):
    """Ends the loss function, past any `except Exception` in it."""


class Calls:
    """In training, the back end gives it each microbatch's `Handover`, which it extends.

    Anywhere else all stages run a function to its end. They take turns, and each part's output
    goes to all of them. That allows any code, such as generation.
    """

    def __init__(self, stages: Stages, comm: Communicator) -> None:
        self._stages, self._comm, self._device = stages, comm, comm.device
        self._registry = registry_of(comm)
        self._handover: Handover | None = None
        self._replayed = 0
        self._has_entered = False
        for part in {part.module: part for part in stages.parts}.values():
            unseen = "sees only one stage's results"
            leaks = LeakCheck(part.name, part.module, stages.axis, unseen)
            around_call(part.module, functools.partial(self._call, part, leaks))

    def start(self, handover: Handover | None) -> None:
        self._handover, self._replayed, self._has_entered = handover, 0, self._stages.own == 0

    @eager
    def _call(
        self, part: Part, leaks: LeakCheck, call: Call, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if part.is_block or part.stage + 1 < self._stages.count:
            call = functools.partial(_checked, leaks, call)
        if in_backward():
            if part.stage != self._stages.own:
                self._refuse(f"an activation checkpoint goes around {part.name} and other blocks")
            return call(*with_arrived(args), **with_arrived(kwargs))
        if (handover := self._handover) is None:
            return self._in_turn(part, call, args, kwargs)
        if part.stage < self._stages.own:
            return self._replay(handover, part)
        if not self._has_entered:
            self._enter(handover, part, (args, kwargs))
        args, kwargs = with_arrived(args), with_arrived(kwargs)
        if part.stage > self._stages.own:
            self._leave(handover, part, args, kwargs)
        if any(map(is_absent, operands_of((args, kwargs)))):
            raise RuntimeError(f"{part.name} cannot run. {USED_HERE}")
        record = self._run(part, call, args, kwargs)
        output = record.output
        if self._stages.own + 1 < self._stages.count:
            record.output = self._left_behind(part, output)
            handover.records.append(record)
        return output

    def _run(self, part: Part, call: Call, args: Any, kwargs: dict[str, Any]) -> Record:
        recording, before = Recording(), torch_draws(self._device)
        output = call(*args, **kwargs)
        draws = global_rng_state(self._device) if torch_draws(self._device) != before else None
        return Record(part.name, output, recording.new(), draws)

    def _left_behind(self, part: Part, output: Any) -> Any:
        """A block's further outputs, such as a balancing loss, go on to the last stage."""

        def absent(one: Any) -> Any:
            return Absent.like(one, self._device) if isinstance(one, Tensor) else one

        if not part.is_block:
            return map_tensors(absent, output)
        return with_hidden_state(output, map_tensors(absent, hidden_state(output)), lambda x: x)

    def _replay(self, handover: Handover, part: Part) -> Any:
        due = [] if self._has_entered else handover.records[self._replayed :]
        if not due or due[0].name != part.name:
            self._refuse(f"{part.name}, on stage {part.stage}, runs after a later stage's module")
        self._replayed += 1
        return self._replayed_output(due[0])

    def _replayed_output(self, record: Record) -> Any:
        Recording().put(record.recorded)
        if record.draws is not None:
            set_global_rng_state(record.draws, self._device)
        return record.output

    def _enter(self, handover: Handover, part: Part, arguments: Any) -> None:
        if handover.entry != part.name or self._replayed < len(handover.records):
            self._refuse(f"the stages do not call the same modules before {part.name}")
        for place, operand in enumerate(operands_of(arguments)):
            if isinstance(operand, Absent):
                operand.arrived = handover.arguments.get(place)
        if handover.draws is not None:
            set_global_rng_state(handover.draws, self._device)
        handover.entry, handover.arguments, handover.draws = None, {}, None
        self._has_entered = True

    def _leave(self, handover: Handover, part: Part, args: Any, kwargs: dict[str, Any]) -> NoReturn:
        """Every stage makes the masks and the indices for itself."""
        masks = {id(one) for name in kwargs if "mask" in name for one in operands_of(kwargs[name])}
        handover.arguments = {
            place: operand
            for place, operand in enumerate(operands_of((args, kwargs)))
            if isinstance(operand, Tensor) and operand.is_floating_point()
            if operand.requires_grad or id(operand) not in masks
        }
        handover.entry, handover.draws = part.name, global_rng_state(self._device)
        raise LeftForNextStage

    def _in_turn(self, part: Part, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._registry.in_pipeline:
            self._refuse("the loss function runs a second model that is split into stages")
        tensors = (*operands_of((args, kwargs)), *part.module.parameters())
        if torch.is_grad_enabled() and any(getattr(one, "requires_grad", 0) for one in tensors):
            raise RuntimeError(
                "Only its own engine's backward carries gradients through a pipeline's model. "
                "Run it in engine.predict, or under torch.no_grad()."
            )
        if any(getattr(one, "is_nested", False) for one in tensors):
            raise ValueError(
                f"{self._stages.axis} cannot send the nested tensor that {part.name} is given. "
                "Build nn.TransformerEncoder with enable_nested_tensor=False."
            )
        comm, cache = self._comm, cache_in(args, kwargs)
        cache = getattr(cache, "self_attention_cache", cache)
        if not all(hasattr(layer, "update") for layer in getattr(cache, "layers", ())):
            raise ValueError(
                f"{self._stages.axis} cannot follow a cache of recurrent states from stage to "
                "stage. Pass use_cache=False."
            )
        what = f"the output of {part.name}"
        if part.stage == self._stages.own:
            before = _cached_tokens(cache)
            record = self._run(part, call, args, kwargs)
            grown = [
                now - then
                for now, then in itertools.zip_longest(_cached_tokens(cache), before, fillvalue=0)
            ]
            broadcast(comm, what, Message.of((record, grown)), part.stage)
            return record.output
        record, grown = broadcast(comm, what, None, part.stage).value(self._device)
        for layer, count in enumerate(grown):
            if count:  # The model counts its positions by the cache.
                hidden = hidden_state(record.output)
                blank = hidden.new_zeros(len(hidden), 1, count, 1)
                cache.update(blank, blank, layer)
        return self._replayed_output(record)

    def _refuse(self, fault: str) -> NoReturn:
        raise ValueError(f"{self._stages.axis} cannot split this model: {fault}. {_ORDER_RULE}")


def _checked(leaks: LeakCheck, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return leaks.run(call, args, kwargs)


def _cached_tokens(cache: Any) -> list[int]:
    """By layer. A static cache counts on the device."""
    return [] if cache is None else [int(layer.get_seq_length()) for layer in cache.layers]
