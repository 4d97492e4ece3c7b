"""The state of autograd's engine, and what it records on tensors."""

from collections.abc import Callable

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


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a hook: run `callback` as this pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None
