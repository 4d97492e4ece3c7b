"""How one sequence is divided, and a tensor that stands for the whole of its parts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline._torch.autograd import hooks_of
from paceline._torch.tensors import map_operands, without_memory
from paceline.group import Communicator
from paceline.group.differentiable import all_gather, swap

_WHAT = "the gathering of a split sequence"


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass(frozen=True)
class Span:
    """This rank's tokens of a sequence.

    Attributes:
        sizes: each rank's number of tokens.
        wholes: by name, the block's arguments that were cut, for an attention that takes them.
    """

    comm: Communicator
    sizes: list[int]
    wholes: dict[str, Any] = field(default_factory=dict)

    @property
    def own(self) -> int:
        return self.sizes[self.comm.rank]

    @property
    def length(self) -> int:
        return sum(self.sizes)

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        part: Tensor = _Cut.apply(whole, self, dim)  # type: ignore[no-untyped-call]
        return part

    def gather(self, part: Tensor) -> Tensor:
        return all_gather(self.comm, _WHAT, part, 1, self.sizes)


class SplitSequence(Tensor):
    """A block's output, of the whole shape. The next block takes `part`, and any other use gathers.

    Attributes:
        whole: the values, once it has been used. They may then have been changed in place.
    """

    part: Tensor
    span: Span
    whole: Tensor | None

    @staticmethod
    def of(part: Tensor, span: Span) -> "SplitSequence":
        made: SplitSequence = _Gather.apply(part, span)  # type: ignore[no-untyped-call]
        made.part, made.span, made.whole = part, span, None
        return made

    @property
    def is_untouched(self) -> bool:
        """Whether the next block may take `part`, which passes over this tensor's own hooks."""
        return self.whole is None and not (self.retains_grad or hooks_of(self).on_gradient)

    def gathered(self) -> Tensor:
        if self.whole is None:
            self.whole = self.span.gather(self.part.detach())
        return self.whole

    __torch_function__ = torch.nn.Parameter.__torch_function__

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_operands(SplitSequence, cls.gathered, (args, kwargs or {}))
        return op(*args, **kwargs)


class _Cut(torch.autograd.Function):
    """Every rank gets its share of the whole gradient, and not all of it for its own tokens.

    Both have the same sum over the ranks, but only this suits an `autograd.grad` in the loss.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, span: Span, dim: int) -> Tensor:
        ctx.span, ctx.dim = span, dim
        part = whole.narrow(dim, sum(span.sizes[: span.comm.rank]), span.own)
        return part.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        comm, sizes = ctx.span.comm, ctx.span.sizes
        what = "the gradient of a sequence that was split"
        return all_gather(comm, what, gradient / comm.size, ctx.dim, sizes), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, span: Span) -> Tensor:
        ctx.span = span
        like = part.new_empty((len(part), span.length, *part.shape[2:]), device="meta")
        return without_memory(SplitSequence, like, part.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        comm, parts = ctx.span.comm, gradient[None].split(ctx.span.sizes, 2)
        return swap(comm, f"the gradient of {_WHAT}", parts, 0, [1] * comm.size).sum(0), None
