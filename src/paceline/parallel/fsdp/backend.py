"""FSDP's back end, on torch's `fully_shard`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline.model.parameters import rebinding
from paceline.model.placement import MESSAGE_BYTES, broadcast_weights
from paceline.model.precision import COMPUTE_DTYPES
from paceline.optim import gradients
from paceline.optim.optimizers import prefer_fused, sparse_parameters
from paceline.parallel.backend import Setup, accelerate
from paceline.parallel.dtensor import DTensorBackend, place_gradients
from paceline.parallel.fsdp.mixed_precision import rounded_by_autocast
from paceline.parallel.fsdp.root import Holder, Root
from paceline.parallel.fsdp.sharding import axes_for, shard
from paceline.tensors.device import Number

if TYPE_CHECKING:
    from paceline.parallel.fsdp import FSDP

T = TypeVar("T")


class FSDPBackend(DTensorBackend):
    def __init__(
        self, setup: Setup, strategy: "FSDP", units: list[nn.Module], layers: dict[nn.Module, Any]
    ) -> None:
        super().__init__(setup)
        model = setup.model
        if sparse_parameters(model):
            raise ValueError("FSDP cannot shard sparse gradients. Pass sparse=False, or use DDP.")
        self.sync_each_batch = strategy.sync_each_batch
        self._offloads = strategy.cpu_offload
        axes = axes_for(setup, strategy.shard_over)
        accelerate(setup)
        broadcast_weights(self.everyone, model)
        self._holder: Any = Holder(model)
        with rebinding(model, setup.optimizers):
            self._unsharded = shard([*units, self._holder], layers, axes, strategy)
        self.parameters = list(model.parameters())
        for optimizer in setup.optimizers:
            prefer_fused(optimizer, model)
        rounded = set() if strategy.gather_float32 else rounded_by_autocast(model)
        self._root = Root(self.comm, self._holder, units, rounded)
        self.registry.has_sharded = True
        self._reached: set[int] = set()
        self._watched = WeakIdKeyDictionary()
        self._reducing = False
        self._muted = False
        self._root.internals.align_reductions(lambda: self._reducing, self.registry.note)

    def run(self, call: Callable[[], T]) -> T:
        self._root.open(COMPUTE_DTYPES.get(self.precision or ""))
        try:
            return call()
        except RuntimeError as error:
            self._root.explain(error)
            raise

    def begin(self) -> None:
        self._root.release()
        super().begin()
        self._reached.clear()

    @contextlib.contextmanager
    def reducing(self, sync: bool) -> Iterator[None]:
        self._holder.set_requires_gradient_sync(sync)
        self._watch()
        self._reducing = True
        self.comm.advance("a sharded model's backward pass")
        try:
            yield
        finally:
            self._reducing = self._root.awaits_backward = False
            # Another engine's backward pass through this model must not send what is held here.
            self._holder.set_requires_gradient_sync(False)

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        assert loss is not None  # The root was opened, so every process has run the function.
        # The root takes part even where the loss happens not to depend on any parameter.
        anchor = torch.zeros((), dtype=loss.dtype, device=loss.device, requires_grad=True)
        loss = self._root.close(loss + anchor)
        with self.reducing(sync):
            gradients.add(loss, factor, [anchor, *self.trainable()])

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        self._muted = True
        try:
            self.backward(loss, 1.0, sync=sync)
        finally:
            self._muted = False

    def wait(self) -> None:
        self.sum_over_data(self._unsharded, MESSAGE_BYTES)

    def used(self) -> list[bool]:
        return [id(parameter) in self._reached for parameter in self.parameters]

    @property
    def can_skip_on_device(self) -> bool:
        # torch would copy the flag to the offloaded shards' kernel without waiting for it.
        return not self._offloads and super().can_skip_on_device

    def abandon(self) -> None:
        self._root.release()
        self._root.internals.reset()
        super().abandon()

    def trainable(self) -> list[Tensor]:
        return [leaf for leaf, _ in self._leaves()]

    def _leaves(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each trainable parameter as autograd sees it, and as the optimizer does."""
        pairs = [*self._root.internals.gathered(), *((p, p) for p in self._unsharded)]
        return [pair for pair in pairs if pair[0].requires_grad]

    def _watch(self) -> None:
        for leaf, stored in self._leaves():
            if leaf not in self._watched:
                self._watched[leaf] = True
                leaf.register_hook(functools.partial(self._on_gradient, id(stored)))
                place_gradients(leaf)

    def _on_gradient(self, sharded: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and self._muted:
            return torch.zeros_like(gradient)
        if gradient is not None:
            self._reached.add(sharded)
        return None
