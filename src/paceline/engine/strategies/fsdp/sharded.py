"""FSDP's back end, on torch's `fully_shard`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from paceline.engine import gradients
from paceline.engine.accelerating import accelerate
from paceline.engine.backend import Backend, Setup
from paceline.engine.blocks import repeated_blocks
from paceline.engine.optimizers import choose_fastest, sparse_parameters
from paceline.engine.outcomes import Number
from paceline.engine.placing import start_from_main
from paceline.engine.rebinding import rebinding
from paceline.engine.strategies.fsdp.root import Holder, Root
from paceline.engine.strategies.fsdp.units import separable

if TYPE_CHECKING:
    from paceline.engine.strategies.fsdp import FSDP

T = TypeVar("T")


class FullySharded(Backend):
    def __init__(self, setup: Setup, strategy: "FSDP") -> None:
        super().__init__(setup)
        accelerate(setup)
        model = setup.model
        if sparse_parameters(model):
            raise ValueError("FSDP cannot shard sparse gradients. Pass sparse=False, or use DDP.")
        self.sync_each_batch = strategy.sync_each_batch
        start_from_main(self.link, model)
        mesh = DeviceMesh.from_group(setup.group.process_group, self.device.type)
        units = separable(model, repeated_blocks(model))
        self._holder: Any = Holder(model)
        with rebinding(model, setup.optimizers):
            for module in [*units, self._holder]:
                unit: Any = fully_shard(module, mesh=mesh)
                # A plain sum: the step's weight divides it later.
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
        self.parameters = list(model.parameters())
        for optimizer in setup.optimizers:
            choose_fastest(optimizer, model)
        self._root = Root(self.link, self._holder, units)
        self.roster.has_sharded = True
        self._reached: set[int] = set()
        self._watched: set[int] = set()
        self._reducing = False
        self._muted = False
        for group in self._root.groups():
            group.post_backward = functools.partial(self._after_unit, group, group.post_backward)

    def run(self, call: Callable[[], T]) -> T:
        self._root.open()
        return call()

    def begin(self) -> None:
        self._root.release()
        super().begin()
        self._reached.clear()

    @contextlib.contextmanager
    def reducing(self, sync: bool) -> Iterator[None]:
        self._holder.set_requires_gradient_sync(sync)
        self._watch()
        self._reducing = True
        self.link.advance("a sharded model's backward pass")
        try:
            yield
        finally:
            self._reducing = False
            # Another engine's backward pass through this model must not send what is held here.
            self._holder.set_requires_gradient_sync(False)

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        assert loss is not None  # The root was opened, so every process has run the function.
        # The root takes part even where the loss happens not to depend on any parameter.
        anchor = torch.zeros((), dtype=loss.dtype, device=loss.device, requires_grad=True)
        loss = self._root.close(loss + anchor)
        with self.reducing(sync):
            gradients.add(loss, factor, [anchor, *self.trainable()])

    def backward_in_vain(self, loss: Tensor, *, sync: bool) -> None:
        self._muted = True
        try:
            self.backward(loss, 1.0, sync=sync)
        finally:
            self._muted = False

    def used(self) -> list[bool]:
        return [id(parameter) in self._reached for parameter in self.parameters]

    def abandon(self) -> None:
        self._root.release()
        if hasattr(self._holder, "reset_iter_state"):
            self._holder.reset_iter_state()
        for whole, _ in self._gathered():
            whole.grad = None
        super().abandon()

    def grad_norm(self) -> Number:
        mine = gradients.squared_norm(gradients.of(self.parameters), self.device)
        total = torch.as_tensor(mine, dtype=torch.float64)
        self.link.tensors.all_reduce(total)
        return total.sqrt() if isinstance(mine, Tensor) else total.sqrt().item()

    def trainable(self) -> list[Tensor]:
        return [whole for whole, _ in self._gathered() if whole.requires_grad]

    def _gathered(self) -> Iterator[tuple[nn.Parameter, nn.Parameter]]:
        """Each parameter that has ever been gathered: whole, as autograd sees it, and sharded."""
        for group in self._root.groups():
            for record in group.fsdp_params:
                if hasattr(record, "_unsharded_param"):
                    yield record._unsharded_param, record.sharded_param

    def _watch(self) -> None:
        for whole, sharded in self._gathered():
            if whole.requires_grad and id(whole) not in self._watched:
                self._watched.add(id(whole))
                whole.register_hook(functools.partial(self._on_gradient, id(sharded)))

    def _on_gradient(self, sharded: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and self._muted:
            return torch.zeros_like(gradient)
        if gradient is not None:
            self._reached.add(sharded)
        return None

    def _after_unit(self, group: Any, post_backward: Callable[..., None], *unused: Any) -> None:
        """FSDP sends only the gradients that exist, and these may differ between processes."""
        if self._reducing and group.reduce_grads:
            for record in group.fsdp_params:
                whole = getattr(record, "_unsharded_param", None)
                held = record.unsharded_accumulated_grad is not None
                if whole is not None and whole.requires_grad and whole.grad is None and not held:
                    whole.grad = torch.zeros_like(whole)
        post_backward(*unused)
