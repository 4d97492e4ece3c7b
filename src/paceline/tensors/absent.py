"""A tensor whose values are on another stage of a pipeline. It has a shape, and no memory.

What is computed from one is absent too, and a write to one does nothing, since the stage that has
the values makes it. Only a use that needs the values here raises an error.
"""

from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import hooks_of, set_hooks, without_torch_function
from paceline._torch.tensors import (
    map_operands,
    operands_of,
    take_contents,
    without_memory,
    written_operands,
)

USED_HERE = (
    "This needs the values of a weight, a gradient or an activation that another stage of the "
    "pipeline holds. For clipping and the gradient's norm, use clip_norm and Update.grad_norm; for "
    "a penalty, weight_decay; and for the weights, engine.weights(). In the model, call a layer "
    "rather than read its weight, and pass values from one block to the next as arguments."
)


class Absent(Tensor):
    """
    Attributes:
        arrived: its values, once another stage has sent them. Every use then takes those.
    """

    arrived: Tensor | None = None

    @staticmethod
    def like(tensor: Tensor, device: torch.device) -> "Absent":
        return without_memory(Absent, tensor, device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return func(*with_arrived(args), **with_arrived(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        is_blank = name.startswith("new_") or name.endswith("_like")
        if torch.Tag.nondeterministic_seeded in op.tags and not is_blank:  # Later draws must agree.
            op(*map_operands(Absent, _ones_like, args), **kwargs)
        if written := [one for one in written_operands(op, args, kwargs) if one is not None]:
            if not all(map(is_absent, written)):
                raise RuntimeError(USED_HERE)
            return None if name.startswith("_foreach") else written[0]
        first = next(filter(is_absent, operands_of((args, kwargs))))
        device = kwargs.get("device") or first.device
        if is_blank and (name.startswith("rand") or not isinstance(first, nn.Parameter)):
            return op(torch.empty_like(_on_meta(first), device=device), *args[1:], **kwargs)
        args, kwargs = map_operands(Tensor, _on_meta, (args, kwargs))
        try:
            results = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except RuntimeError as error:  # It depends on the values, as `item` does.
            raise RuntimeError(USED_HERE) from error
        return map_operands(Tensor, lambda one: Absent.like(one, device), results)

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise TypeError(
            "A pipeline's stage cannot be copied. Copy the model before you build its Engine, and "
            "give the copy an Engine of its own."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {tuple(self.shape)}, on another stage>"

    def _values(self) -> Tensor:
        if self.arrived is None:
            raise RuntimeError(USED_HERE)
        return self.arrived


class AbsentParameter(Absent, nn.Parameter):
    __torch_function__ = nn.Parameter.__torch_function__


def is_absent(value: object) -> bool:
    return isinstance(value, Absent)


def make_absent(parameter: nn.Parameter, device: torch.device) -> None:
    """In place, so that it stays in the optimizer and in the script's lists."""
    parameter.grad = None
    take_contents(parameter, Absent.like(parameter, device).requires_grad_(parameter.requires_grad))
    parameter.__class__ = AbsentParameter
    set_hooks(parameter, hooks_of(parameter))


def with_arrived(operands: Any) -> Any:
    """The very same, unless values have arrived for one of them."""
    if not any(is_absent(one) and one.arrived is not None for one in operands_of(operands)):
        return operands
    return map_operands(Absent, lambda one: one if one.arrived is None else one.arrived, operands)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _ones_like(tensor: Tensor) -> Tensor:
    return torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
