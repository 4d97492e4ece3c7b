"""DDP's back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from paceline._torch.reentrant import is_reentrant
from paceline.group.transport import AllReduceBuffer
from paceline.model.placement import broadcast_weights, place
from paceline.optim.grad_norm import LocalGradients
from paceline.optim.optimizers import sparse_parameters
from paceline.parallel.backend import Backend, Setup, apply_float8_and_compile
from paceline.parallel.ddp.compression import allocate_compressed
from paceline.parallel.ddp.ordered import OrderedReducer, OrderedSparse
from paceline.parallel.ddp.reducer import Reducer
from paceline.tensors.device import Number

if TYPE_CHECKING:
    from paceline.parallel.ddp import DDP


class DDPBackend(Backend):
    reuses_gradient_memory = True  # The buckets.

    def __init__(self, setup: Setup, strategy: "DDP") -> None:
        super().__init__(setup)
        apply_float8_and_compile(setup)
        self.sync_each_batch = strategy.sync_each_batch and not setup.bitwise
        self._bucket_bytes = strategy.bucket_mb * 2**20
        self._compression = strategy.compression
        # Processes that disagreed on these would send messages of different sizes.
        self.comm.barrier(
            f"Engine with bucket_mb={strategy.bucket_mb:g}, compression={strategy.compression!r}, "
            f"shard_optimizer={strategy.shard_optimizer}, sync_each_batch={self.sync_each_batch}"
        )
        place(setup.model, setup.optimizers, self.device)
        broadcast_weights(self.comm, setup.model)
        self.take_parameters()
        self._sparse = {id(parameter) for parameter in sparse_parameters(setup.model)}
        self.knows_used_early = not (self._sparse or setup.bitwise)
        # Made at the first backward, so that a model that is only run holds no gradient memory.
        self._reducer = self._reducer_of([])
        self._ordered_sparse = OrderedSparse(self.comm) if setup.bitwise else None
        self._bucketed: list[bool] = []
        self._frozen: list[nn.Parameter] = []

    def begin(self) -> None:
        super().begin()
        bucketed = [p.requires_grad and id(p) not in self._sparse for p in self.parameters]
        if bucketed != self._bucketed:
            chosen = [p for p, wanted in zip(self.parameters, bucketed, strict=True) if wanted]
            self._reducer = self._reducer_of(chosen)
            self._bucketed = bucketed
            self._frozen = [
                p for p in self.parameters if not (p.requires_grad or id(p) in self._sparse)
            ]
        self._reducer.begin()
        if self._ordered_sparse is not None:
            self._ordered_sparse.clear()

    def reducing(self, sync: bool) -> AbstractContextManager[object]:
        return self._reducer.reducing(sync, self.may_overlap)

    def reducing_pass(self, loss: Tensor | None, sync: bool) -> AbstractContextManager[object]:
        # Under reentrant checkpoints, a parameter's first gradient may not be its last.
        overlaps = sync and self.may_overlap and not (loss is not None and is_reentrant(loss))
        return self._reducer.reducing(sync, overlaps)

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        super().backward(loss, factor, sync=sync)
        if self._ordered_sparse is not None:
            for parameter in self._trainable_sparse():
                self._ordered_sparse.note(parameter)

    def wait(self) -> None:
        self._reducer.wait()
        if any(parameter.grad is not None for parameter in self._frozen):
            raise RuntimeError(
                "The loss function unfroze a parameter, whose gradient would not be summed. "
                "Set requires_grad before backward, and leave it so."
            )
        ordered = self._ordered_sparse
        for parameter in self._trainable_sparse():
            total = self._sum_sparse(parameter) if ordered is None else ordered.total(parameter)
            if total is not None:
                parameter.grad = total
                self._reducer.reached.add(id(parameter))

    def used(self) -> list[bool]:
        """A bucketed parameter counts only with a dense gradient. `finish` finds the others."""
        reached = self._reducer.reached
        return [id(parameter) in reached for parameter in self.parameters]

    def flags(self) -> list[bool]:
        return [self._reducer.has_sparse]

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        if self._reducer.reached_all:
            super().finish(factor, used)
            return
        *anywhere, has_sparse = used()
        rows = zip(self.parameters, self._bucketed, anywhere, strict=True)
        lacking = [parameter for parameter, bucketed, dense in rows if bucketed and not dense]
        if lacking and has_sparse:
            sparse = self._reducer.restore_sparse(lacking)
            pairs = zip(self.parameters, anywhere, strict=True)
            anywhere = [dense or parameter in sparse for parameter, dense in pairs]
        super().finish(factor, lambda: anywhere)

    def local_gradients(self) -> list[LocalGradients]:
        buckets = self._reducer.buckets
        if self._sparse or not buckets or not all(bucket.holds_all() for bucket in buckets):
            return super().local_gradients()
        return [LocalGradients([bucket.buffer.tensor for bucket in buckets], self.axes.world.size)]

    def _reducer_of(self, parameters: list[nn.Parameter]) -> Reducer:
        if self.bitwise:
            return OrderedReducer(self.comm, parameters, self._bucket_bytes)
        return Reducer(self.comm, parameters, self._bucket_bytes, self._allocate)

    def _trainable_sparse(self) -> list[nn.Parameter]:
        parameters = self.parameters if self._sparse else ()
        return [one for one in parameters if id(one) in self._sparse and one.requires_grad]

    def _allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        if self._compression is None:
            return self.comm.tensors.allocate(count, dtype)
        return allocate_compressed(self.comm.tensors, self._compression, count, dtype)

    def _sum_sparse(self, parameter: nn.Parameter) -> Tensor | None:
        mine = parameter.grad
        if mine is not None:
            mine = mine.coalesce() if mine.is_sparse else mine
        found = [one for one in self.comm.all_gather("sparse gradients", mine) if one is not None]
        found.sort(key=lambda gradient: gradient.is_sparse)  # Sparse plus dense is refused.
        return sum(found[1:], found[0]) if found else None
