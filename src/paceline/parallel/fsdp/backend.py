"""FSDP's back end, on torch's `fully_shard`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline._torch.tensors import local
from paceline.group.late_checks import user_level
from paceline.model.parameters import rebinding
from paceline.model.placement import MESSAGE_BYTES, broadcast_weights
from paceline.model.precision import COMPUTE_DTYPES
from paceline.optim import gradients
from paceline.optim.optimizers import sparse_parameters
from paceline.parallel.backend import Setup, apply_float8_and_compile
from paceline.parallel.dtensor.backend import DTensorBackend, place_gradients
from paceline.parallel.expert.weights import expert_axes
from paceline.parallel.fsdp.ordered import OrderedUnits
from paceline.parallel.fsdp.outside import OutsideUses
from paceline.parallel.fsdp.root import FSDPRoot
from paceline.parallel.fsdp.sharding import axes_for, shard
from paceline.parallel.root import NO_SPARSE, Holder
from paceline.tensors.device import Number

if TYPE_CHECKING:
    from paceline.parallel.fsdp import FSDP


class FSDPBackend(DTensorBackend):
    def __init__(
        self,
        setup: Setup,
        strategy: "FSDP",
        units: list[nn.Module],
        layers: dict[nn.Module, Any],
        experts: dict[nn.Module, str],
    ) -> None:
        super().__init__(setup)
        model = setup.model
        if sparse_parameters(model):
            raise ValueError(NO_SPARSE)
        _warn_of_quantized_state(setup)
        self.sync_each_batch = strategy.sync_each_batch and not setup.bitwise
        self._offloads = strategy.cpu_offload
        axes = axes_for(setup, strategy.shard_over)
        by_expert = expert_axes(self.axes, axes["shard"].size) if self.axes.expert.size > 1 else {}
        # Where no other rank has the same experts, there is nothing to shard them over.
        units = [unit for unit in units if unit not in experts]
        if self.comm.size > self.axes.expert.size:
            units = [*experts, *units]
        apply_float8_and_compile(setup)
        broadcast_weights(self.axes.world, model)
        holder = Holder(model)
        with rebinding(model, setup.optimizers):
            self._unsharded = shard([*units, holder], layers, axes, strategy, experts, by_expert)
        self.take_parameters()
        self._root = FSDPRoot(
            self.comm, holder, units, gather_float32=strategy.gather_float32, bitwise=setup.bitwise
        )
        self._watched = WeakIdKeyDictionary()
        self._outside = OutsideUses(self.comm, self._root, self.kind, self.sharded)
        self._ordered_units: OrderedUnits | None = None
        if setup.bitwise:
            self._ordered_units = OrderedUnits(self.comm, axes, self._root.internals)
        self.sum_as_replicas(self._unsharded, MESSAGE_BYTES)
        if by_expert:
            self.dispatch_to(experts, self.comm.alone)

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        self._root.open(COMPUTE_DTYPES.get(self.precision or ""))
        try:
            with self._outside.forward():
                return super().forward(function, batch)
        except RuntimeError as error:
            self._root.explain(error)
            raise

    def begin(self) -> None:
        self._root.release()
        super().begin()
        self.forget_used()
        if self._ordered_units is not None:
            self._ordered_units.begin()

    @contextlib.contextmanager
    def reducing(self, sync: bool) -> Iterator[None]:
        self._root.internals.set_reducing(sync)
        for leaf, stored in self._leaves():
            if leaf not in self._watched:
                self._watched[leaf] = True
                self._root.watch_gradient(leaf, stored)
                place_gradients(leaf)
        self.comm.advance("a sharded model's backward pass")
        try:
            yield
        finally:
            self._root.awaits_backward = False
            # Another engine's backward pass through this model must not send what is held here.
            self._root.internals.set_reducing(False)

    def put_off(self, loss: Tensor) -> Tensor:
        closed: Tensor = self._root.close(loss)
        return closed

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        assert loss is not None  # The root was opened, so every rank has run the function.
        # The root takes part even where the loss happens not to depend on any parameter.
        anchor = torch.zeros((), dtype=loss.dtype, device=loss.device, requires_grad=True)
        loss, anchors = self._root.close(loss + anchor), [anchor, *self.anchors]
        if self._ordered_units is None:
            self._root.keep_gathered(not sync)
            with self.reducing(sync), self._outside.backward() as read:
                gradients.add(loss, factor, [*anchors, *self.trainable(), *read])
            return
        others: dict[Tensor, Tensor] | None = {} if self._outside.has_reads() else None
        with (
            self.reducing(False),
            self._ordered_units.sending(others),
            self._outside.backward() as read,
            self._outside.joining(loss, others),
        ):
            gradients.add(loss, factor, [*anchors, *self.trainable(), *read])
        self.after_pass(sync=sync)

    @contextlib.contextmanager
    def masking(self, is_masked: Tensor) -> Iterator[None]:
        self._outside.is_masked = is_masked
        try:
            with super().masking(is_masked):
                yield
        finally:
            self._outside.is_masked = None

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        with self.muted(), self.masking_tokens():
            self.backward(loss, 1.0, sync=sync)

    def muted(self) -> contextlib.AbstractContextManager[object]:
        return self._root.muted()

    def unreduced_gradients(self) -> list[Tensor]:
        return list(map(local, self._root.internals.held_gradients()))

    def forget_used(self) -> None:
        self._root.reached.clear()

    def wait(self) -> None:
        self._outside.add_gradients()
        if self._ordered_units is not None:
            self._ordered_units.finish()
        super().wait()

    def whole_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        assert self._ordered_units is not None
        yield from super().whole_gradients()
        yield from self._ordered_units.whole_gradients()

    def used(self) -> list[bool]:
        return [id(parameter) in self._root.reached for parameter in self.parameters]

    @property
    def can_skip_on_device(self) -> bool:
        # torch would copy the flag to the offloaded shards' kernel without waiting for it.
        return not self._offloads and super().can_skip_on_device

    def abandon(self) -> None:
        self._root.keep_gathered(False)
        self._root.release()
        self._root.internals.reset()
        self._outside.forget()
        super().abandon()

    def trainable(self) -> list[Tensor]:
        return [leaf for leaf, _ in self._leaves()]

    def _leaves(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each trainable parameter as autograd sees it, and as the optimizer does."""
        pairs = [*self._root.internals.gathered(), *((p, p) for p in self._unsharded)]
        return [pair for pair in pairs if pair[0].requires_grad]


def _warn_of_quantized_state(setup: Setup) -> None:
    for kind in map(type, setup.optimizers if setup.axes.world.rank == 0 else ()):
        is_low_bit = kind.__name__.lower().endswith(("4bit", "8bit", "fp8"))
        if is_low_bit and kind.__module__.startswith(("torchao.", "bitsandbytes.")):
            warnings.warn(
                f"{kind.__name__} quantizes each shard's state by itself, so its rounding depends "
                "on the number of processes. Use DDP, or an optimizer with unquantized state.",
                RuntimeWarning,
                stacklevel=user_level(),
            )
