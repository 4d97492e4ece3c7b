"""Reentrant activation checkpoints: nodes of a graph that each run a backward pass of their own."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary


class _NeverApplied(torch.autograd.Function):
    pass


def is_reentrant(loss: Tensor) -> bool:
    return _any_alive() and any(_is_checkpoint(type(node)) for node in graph_of([loss]))


class OnlyInto:
    """Keeps a backward pass that names no inputs from adding to any `.grad` but those of `leaves`.

    A checkpoint builds its graph only as it recomputes, so each graph is searched when it appears.
    """

    def __init__(self, loss: Tensor, leaves: Iterable[Tensor]) -> None:
        self._settled = WeakIdKeyDictionary(
            {one: None for one in leaves if isinstance(one, Tensor)}
        )
        self._muted: list[tuple[Any, RemovableHandle]] = []  # A hook lives as long as its node.
        self._wrapped: list[_Recompute] = []
        self._search([loss])

    def close(self) -> None:
        for _, handle in self._muted:
            handle.remove()
        for recompute in self._wrapped:
            recompute.after = None

    def _search(self, outputs: Iterable[Any], inputs: Iterable[Any] = ()) -> None:
        # The checkpoint reads its result from the `.grad` of its inputs.
        self._settled.update({one: None for one in inputs if isinstance(one, Tensor)})
        for node in graph_of(outputs):
            if _is_checkpoint(type(node)) and hasattr(node, "run_function"):
                if not isinstance(node.run_function, _Recompute):
                    node.run_function = _Recompute(node.run_function)
                node.run_function.after = self._search
                self._wrapped.append(node.run_function)
            elif (leaf := leaf_of(node)) is not None and leaf not in self._settled:
                self._settled[leaf] = None
                self._muted.append((node, node.register_prehook(lambda _: (None,))))


class _Recompute:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.after: Callable[[Iterable[Any], Iterable[Any]], None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._function(*args, **kwargs)
        if self.after is not None:
            several = outputs if isinstance(outputs, tuple | list) else [outputs]
            self.after(several, [*args, *kwargs.values()])
        return outputs


def _any_alive() -> bool:
    """Each node holds a reference to its class. Counting those spares most steps the search."""
    known = BackwardCFunction.__subclasses__()
    unused, *counts = map(sys.getrefcount, _counted(len(known), id(known[-1])))
    return max(counts, default=0) > unused


@functools.lru_cache(maxsize=1)
def _counted(*state_of_the_subclasses: int) -> list[type]:
    kinds = filter(_is_checkpoint, BackwardCFunction.__subclasses__())
    return [vars(_NeverApplied)["_backward_cls"], *kinds]


def _is_checkpoint(kind: type) -> bool:
    """torch's own, and the copies of it in DeepSpeed, Megatron and others."""
    return "Checkpoint" in kind.__name__


def leaf_of(node: Any) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def graph_of(outputs: Iterable[Any]) -> Iterator[Any]:
    tensors = (one for one in outputs if isinstance(one, Tensor) and one.requires_grad)
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(one).node for one in tensors]
    seen: set[Any] = {None, *pending}
    while pending:
        yield (node := pending.pop())
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
