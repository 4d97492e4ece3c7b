"""A microbatch on one stage, between its forward and its backward pass."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.parallel.pipeline.calls import Handover
from paceline.parallel.pipeline.messages import Message

Gradients = list[Tensor | None]


@dataclass
class Flight:
    """
    Attributes:
        gradients: first those that the next stage sent, and then those for the stage before.
            None where the batch does not count.
    """

    incoming: Message | None = None
    outgoing: Message | None = None
    gradients: Gradients | None = None
    _found: Gradients = field(default_factory=list)
    _given: Gradients = field(default_factory=list)

    def received(self, anchor: Tensor) -> Handover:
        """Its tensors follow from `anchor`, so that a backward pass to that comes by them."""
        if self.incoming is None:
            return Handover()
        tensors, outlines = self.incoming.tensors, self.incoming.outlines
        wanted = [outline.requires_grad for outline in outlines]
        tracked = _Receive.apply(anchor, self._found, wanted, tensors) if tensors else ()  # type: ignore[no-untyped-call]
        handover: Handover = self.incoming.value(anchor.device, list(tracked))
        return handover

    def stand_in(self, anchor: Tensor, handover: Handover) -> Tensor:
        """For the loss. Its backward pass gives what was sent the gradients that came back."""
        self.outgoing = Message.of(handover)
        loss: Tensor = _Send.apply(anchor, self._given, *self.outgoing.tensors)  # type: ignore[no-untyped-call]
        return loss

    def before_backward(self) -> None:
        self._given[:], self.gradients = self.gradients or [], None

    def after_backward(self, is_masked: Tensor | None) -> None:
        found = self._found or [None] * len(self.incoming.outlines if self.incoming else ())
        self.gradients = [
            one if one is None or is_masked is None else torch.where(is_masked, 0, one)
            for one in found
        ]
        self._found.clear()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, found: Gradients, wanted: list[bool], tensors: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.found, outputs = found, tuple(tensor.detach() for tensor in tensors)
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, wanted, strict=True)
        ctx.mark_non_differentiable(*(one for one, has_gradient in pairs if not has_gradient))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.found[:] = gradients
        return None, None, None, None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, given: Gradients, *tensors: Tensor) -> Tensor:
        ctx.given, ctx.likes = given, [(one.shape, one.dtype, one.device) for one in tensors]
        return torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        """A dummy batch's pass gets zeros, so that it makes the collectives of a real one."""
        given, ctx.given[:] = list(ctx.given), []
        rows = zip(ctx.likes, ctx.needs_input_grad[2:], strict=True)
        zeros = (
            torch.zeros(shape, dtype=dtype, device=device) if is_wanted else None
            for (shape, dtype, device), is_wanted in rows
        )
        return None, None, *(given or zeros)
