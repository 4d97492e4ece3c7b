"""A loss function's uses of a unit's weights from outside the unit, where they are sharded.

Reading one, as a weight penalty does, gathers it for that operation alone. Its gradient then comes
whole, and is summed here.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from paceline._torch.autograd import accumulator, hooks_of, without_torch_function
from paceline._torch.reentrant import graph_of, leaf_of
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.model.parameters import predecessor_of
from paceline.parallel.dtensor.global_tensor import GlobalTensor, as_class
from paceline.parallel.dtensor.operands import shard_of
from paceline.parallel.fsdp.root import FSDPRoot
from paceline.parallel.registry import registry_of
from paceline.tensors.determinism import refusal


class OutsideUses:
    def __init__(
        self, comm: Communicator, root: FSDPRoot, kind: type[Any], sharded: list[Any]
    ) -> None:
        self._comm = comm
        self._root = root
        self._sharded = sharded
        self._edges = []
        for shard in sharded:
            if (predecessor := predecessor_of(shard)) and predecessor.edge:
                hook = functools.partial(OutsideUses._on_gradient, weakref.proxy(self), shard)
                predecessor.edge.node.register_prehook(hook)
                self._edges.append((shard, predecessor.edge))
        self.is_masked: Tensor | None = None  # As in `Backend.masking`.
        self._sums: dict[Tensor, Tensor] = {}
        members = {"__slots__": (), "__torch_function__": staticmethod(self._redirect)}
        self._redirecting = type(kind.__name__, (kind,), members)

    def forward(self) -> AbstractContextManager[None]:
        return as_class(self._sharded, self._redirecting)

    @contextlib.contextmanager
    def backward(self) -> Iterator[list[Any]]:
        """Gives the shards to which the pass must go, beside the gathered weights."""
        reads = self.has_reads()
        leaves = [parameter for parameter in self._sharded if reads and parameter.requires_grad]
        with contextlib.ExitStack() as hooks:
            for leaf in leaves:
                hook = functools.partial(self._on_gradient, leaf)
                hooks.enter_context(accumulator(leaf).register_prehook(hook))
            yield [*leaves, *(edge for shard, edge in self._edges if shard.requires_grad)]

    def has_reads(self) -> bool:
        context = registry_of(self._comm).current
        return context is not None and context.reads_shards

    @contextlib.contextmanager
    def joining(self, loss: Tensor, totals: dict[Tensor, Tensor] | None) -> Iterator[None]:
        """For `bitwise=True`: fill `totals`, by shard, with the gradients of the weights read.

        In the plain model, the uses inside and outside a unit lead to one leaf, which adds their
        gradients as they come. So here they are taken on their way to either leaf, and added so.
        """
        if totals is None:
            yield
            return
        edges = self._edges_to_read(loss)
        with contextlib.ExitStack() as stack:
            for node, places in edges.items():
                stack.enter_context(node.register_hook(functools.partial(_take, places, totals)))
            for shard in {shard for places in edges.values() for _, shard in places}:
                hooks = hooks_of(shard).on_gradient or {}  # The script's own, which now get None.
                stack.callback(hooks.update, dict(hooks))
                hooks.update({key: functools.partial(_if_any, one) for key, one in hooks.items()})
            yield
        for shard, total in totals.items():
            changed = self._root.on_gradient(shard, True, None, total)
            total = total if changed is None else changed
            totals[shard] = (
                total if self.is_masked is None else total.masked_fill(self.is_masked, 0)
            )

    def _edges_to_read(self, loss: Tensor) -> dict[Any, list[tuple[int, Tensor]]]:
        """For each node, which of its results are gradients of a weight that was read."""
        outside = {id(shard): shard for shard in self._sharded}
        early = {edge.node: shard for shard, edge in self._edges}
        inside = {id(whole): shard for whole, shard in self._root.internals.gathered()}
        found, read = [], set()
        for node in graph_of([loss]):
            for place, (target, _) in enumerate(node.next_functions):
                leaf = id(leaf_of(target))
                if (shard := early.get(target, outside.get(leaf))) is not None:
                    read.add(shard)
                if (shard := inside.get(leaf, shard)) is not None:
                    found.append((node, place, shard))
        if any("tensor" in shard.device_mesh.mesh_dim_names for shard in read):
            raise refusal(
                "the loss reads a split layer's weight from outside its unit", "Use DDP on the grid"
            )
        edges: dict[Any, list[tuple[int, Tensor]]] = {}
        for node, place, shard in found:
            if shard in read:
                edges.setdefault(node, []).append((place, shard))
        return edges

    def add_gradients(self) -> None:
        """Only once FSDP has written its own, which it does on another stream."""
        for parameter, total in self._sums.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).add_(total)
        self.forget()

    def forget(self) -> None:
        self._sums.clear()

    def _on_gradient(self, leaf: Any, gradients: tuple[Tensor | None]) -> tuple[None]:
        if (gradient := gradients[0]) is not None:
            total = gradient.new_zeros(gradient.shape, device=self._comm.device)
            if not self._root.is_muted:
                total.copy_(gradient)
                self._root.reached.add(id(leaf))
            if self.is_masked is not None:
                total.masked_fill_(self.is_masked, 0)
            if self._comm.size > 1:
                with self._comm.agreed("the gradient of a sharded weight that the loss reads"):
                    self._comm.tensors.all_reduce(total)
            self._sums[leaf] = shard_of(total, leaf).to(leaf.device) + self._sums.get(leaf, 0)
        return (None,)

    def _redirect(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        if "__torch_function__" in vars(GlobalTensor):  # Under an older torch.
            return GlobalTensor.__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with without_torch_function():
            return func(*args, **kwargs or {})

    def _grad(self, outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
        """The graph holds a unit's gathered weights, and its shards where those were read."""
        wholes = {id(shard): whole for whole, shard in self._root.internals.gathered()}
        paired = [number for number, one in enumerate(inputs) if id(one) in wholes]
        asked = [*inputs, *(wholes[id(inputs[number])] for number in paired)]
        lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
        with without_torch_function():
            found: list[Any] = list(torch.autograd.grad(outputs, asked, **lenient))
        for number, inside in zip(paired, found[len(inputs) :], strict=True):
            parts = [
                one.to(inputs[number].dtype) for one in (found[number], inside) if one is not None
            ]
            found[number] = sum(parts[1:], parts[0]) if parts else None
        for number, one in enumerate(inputs):
            if found[number] is None and options.get("materialize_grads"):
                found[number] = one.new_zeros(one.shape)
            elif found[number] is None and not options.get("allow_unused"):
                raise RuntimeError(
                    f"Input {number} of autograd.grad was not used in the graph. Leave it out, "
                    "or pass allow_unused=True."
                )
        return tuple(found[: len(inputs)])


def _take(
    places: list[tuple[int, Tensor]], totals: dict[Tensor, Tensor], results: Any, _: Any
) -> tuple[Tensor | None, ...]:
    left = list(results)
    for place, shard in places:
        if (gradient := left[place]) is not None:
            totals[shard] = totals[shard] + gradient if shard in totals else gradient
            left[place] = None
    return tuple(left)


def _if_any(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)
