"""What stages send each other: a small description between hosts, and tensors between devices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.group import Communicator
from paceline.model.placement import broadcast_from_main
from paceline.tensors.absent import Absent, is_absent
from paceline.tensors.nested import map_tensors


class Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Outline":
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad)

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


class _Slot:
    """In a tensor's place. `number` is its place among those sent, or None if it is absent."""

    def __init__(self, outline: Outline, number: int | None) -> None:
        self.outline, self.number = outline, number

    def to(self) -> None:
        """By this, `map_tensors` finds it."""


@dataclass
class Message:
    """Any value, with its tensors taken out."""

    layout: Any
    outlines: list[Outline]
    tensors: list[Tensor]

    @classmethod
    def of(cls, value: Any) -> "Message":
        tensors: list[Tensor] = []
        slots: dict[int, _Slot] = {}

        def slot(part: Any) -> Any:
            if isinstance(part, Tensor) and id(part) not in slots:
                slots[id(part)] = _Slot(Outline.of(part), None if is_absent(part) else len(tensors))
                tensors.extend([] if is_absent(part) else [part])
            return slots.get(id(part), part)

        layout = map_tensors(slot, value)
        return cls(layout, list(map(Outline.of, tensors)), tensors)

    def value(self, device: torch.device, tensors: list[Tensor] | None = None) -> Any:
        """With its own tensors put back, or with others in their place."""
        tensors, absent = self.tensors if tensors is None else tensors, dict[int, Absent]()

        def tensor(slot: Any) -> Any:
            if not isinstance(slot, _Slot):
                return slot
            if slot.number is not None:
                return tensors[slot.number]
            return absent.setdefault(id(slot), Absent.like(slot.outline.empty("meta"), device))

        return map_tensors(tensor, self.layout)


def broadcast(comm: Communicator, what: str, message: Message | None, source: int) -> Any:
    """The source's message, or its None. The hosts meet first, so no size is left to chance."""
    header = comm.broadcast(what, message and (message.layout, message.outlines), source)
    if header is None:
        return None
    if message is None or comm.rank != source:
        layout, outlines = header
        message = Message(layout, outlines, [outline.empty(comm.device) for outline in outlines])
    with comm.tracked(what):
        broadcast_from_main(comm, [tensor.detach() for tensor in message.tensors], source)
    return message
