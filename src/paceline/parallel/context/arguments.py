"""Which of a block's arguments have a value for each token, as rotary positions do."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.tensors import map_operands, operands_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class TokenArguments:
    """The first argument is the hidden state. Masks stay whole, since attention takes all tokens.

    The others are known by their shapes. A size may equal the length by chance, so what was found
    for an argument is kept.
    """

    def __init__(self, block: nn.Module) -> None:
        self._names = list(inspect.signature(block.forward).parameters)
        self._dims: dict[tuple[str, int, int], int | None] = {}

    def hidden(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if args else kwargs.get(self._names[0])

    def changed(
        self, given: Arguments, hidden: Tensor, change: Callable[[Tensor, int], Tensor]
    ) -> Arguments:
        """With another hidden state, and `change(tensor, dim)` for the others that go by token."""
        (args, kwargs), shape = given, self.hidden(*given).shape

        def each(name: str, value: Any) -> Any:
            if "mask" in name or not any(isinstance(one, Tensor) for one in operands_of(value)):
                return value
            return map_operands(Tensor, functools.partial(one, name, itertools.count()), value)

        def one(name: str, numbers: Any, tensor: Tensor) -> Tensor:
            key = name, next(numbers), tensor.dim()
            dim = self._dims.get(key, _token_dim(tensor, *shape[:2]))
            if shape[1] > 1:
                self._dims[key] = dim
            if dim is not None and tensor.shape[dim] not in (1, shape[1]):
                raise ValueError(
                    f"The context axis cannot split this model: its blocks' {name} has a length "
                    f"of its own, {tensor.shape[dim]}, as in cross-attention. Use another axis."
                )
            return tensor if dim is None or tensor.shape[dim] != shape[1] else change(tensor, dim)

        names = [*self._names, *map(str, range(len(args)))]
        first = None if args else self._names[0]
        return (
            (*[hidden][: len(args)], *map(each, names[1:], args[1:])),
            {name: hidden if name == first else each(name, one) for name, one in kwargs.items()},
        )


def _token_dim(tensor: Tensor, batch: int, length: int) -> int | None:
    if tensor.dtype == torch.bool and tensor.shape[-2:] == (length, length):
        return None
    is_index = not (tensor.is_floating_point() or tensor.is_complex())
    likely = (-1,) if is_index else (-2, 1, -1) if tensor.dim() > 1 else (0,)
    if tensor.dim() == 4 and tensor.shape[0] in (1, batch) and tensor.shape[2] == 1:
        likely = (1,)  # Made to broadcast over the heads.
    return next((dim for dim in likely if tensor.dim() and tensor.shape[dim] == length), None)
