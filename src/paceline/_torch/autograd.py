"""The state of autograd's engine, and what it records on tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_full_backward() -> bool:
    """Inside a hook: whether this pass names no inputs, as `loss.backward()` does."""
    return bool(torch.autograd._is_checkpoint_valid())


def will_get_gradient(leaf: Tensor) -> bool:
    """Inside a hook: whether this pass will add to `leaf.grad`."""
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # `autograd.grad` returns this one's gradient instead.
        return False


def accumulator(leaf: Tensor) -> Any:
    """The node that adds to `leaf.grad`. torch's public way to it takes a view of the leaf."""
    return torch.ops.aten.alias(leaf).grad_fn.next_functions[0][0]


def without_torch_function() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a hook: run `callback` as this pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


class Hooks(NamedTuple):
    """A tensor's own dicts, from which a handle's `remove` takes its hook."""

    on_gradient: dict[int, Callable[[Tensor], Any]] | None
    after_adding: dict[int, Callable[[Tensor], None]] | None


def hooks_of(tensor: Any) -> Hooks:
    return Hooks(tensor._backward_hooks, tensor._post_accumulate_grad_hooks)


def prepend_hook(tensor: Any, hook: Callable[[Tensor], None]) -> None:
    """autograd calls them as they were inserted, and does not heed `move_to_end`."""
    ours, hooks = tensor.register_hook(hook).id, tensor._backward_hooks
    for key in [key for key in hooks if key != ours]:
        hooks[key] = hooks.pop(key)


def set_hooks(tensor: Any, hooks: Hooks) -> None:
    if hooks.on_gradient:
        tensor._backward_hooks = hooks.on_gradient
    if hooks.after_adding:
        tensor._post_accumulate_grad_hooks = hooks.after_adding


def last_factor(tensor: Tensor) -> float | None:
    """The Python number that it was last multiplied by, if that is how it was computed."""
    node: Any = tensor.grad_fn
    kind = type(node).__name__
    if kind not in ("MulBackward0", "DivBackward0") or node.next_functions[1][0] is not None:
        return None
    other = node._saved_other
    if other.ndim or not other.is_cpu or other.dtype not in (torch.int64, torch.float64):
        return None
    return float(other) if kind == "MulBackward0" else 1 / (float(other) or float("nan"))
