"""Gradients in flat buckets, all-reduced in one fixed order as the backward pass fills them.

torch's DistributedDataParallel is not used: it needs a wrapper and a flag for unused parameters,
and reorders its buckets after the first step, so that a resumed run differs in its last bits.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from paceline.group import Communicator
from paceline.group.transport import AllReduceBuffer, Wait
from paceline.tensors.memory import is_dense

Allocate = Callable[[int, torch.dtype], AllReduceBuffer]
_ALIGNMENT = 16  # Elements. Fused optimizers are slower on a gradient that is not aligned.


class Bucket:
    """Once collected, each parameter's `.grad` is a view of `buffer`, so nothing is copied back.

    Attributes:
        holds_sum: whether the views hold earlier passes' gradients, which `.grad` then lacks.
    """

    def __init__(self, allocate: Allocate, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        starts = [0]
        for parameter in parameters:
            starts.append(starts[-1] + -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT)
        self.buffer = allocate(starts[-1], parameters[0].dtype)
        flat = self.buffer.tensor
        self.holds_sum = False
        self.views = [_view(flat, *pair) for pair in zip(parameters, starts, strict=False)]
        self._starts = starts
        self._addresses = list(map(Tensor.data_ptr, self.views))
        self.awaited = 0  # How many parameters the running backward pass has yet to reach.

    def renew_views(self) -> None:
        """`parameter.grad.data = ...` points our own view at other memory."""
        if self._has_moved():
            pairs = zip(self.parameters, self._starts, strict=False)
            self.views = [_view(self.buffer.tensor, *pair) for pair in pairs]

    def collect(self) -> None:
        """Move in the dense gradients that autograd has made."""
        views, fresh = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if gradient is not None and gradient is not view and not gradient.is_sparse:
                views.append(view)
                fresh.append(gradient)
                parameter.grad = view
        if self.holds_sum:
            for view, gradient in zip(views, fresh, strict=True):
                view.add_(gradient)
        elif views:
            torch._foreach_copy_(views, fresh)

    def complete(self, indices: dict[Tensor, list[Tensor]]) -> None:
        """After `collect`: fill in the missing and the sparse, and note the latter's `indices`."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (gradient := parameter.grad) is view:
                continue
            parameter.grad = view if self.holds_sum else view.zero_()
            if gradient is not None:
                sparse = gradient.coalesce()
                # `add_` would put single elements in the wrong place, in a view with an offset.
                view.index_put_(tuple(sparse.indices()), sparse.values(), accumulate=True)
                indices.setdefault(parameter, []).append(sparse.indices())

    def holds_all(self) -> bool:
        """False once the user has replaced or cleared a gradient."""
        pairs = zip(self.parameters, self.views, strict=True)
        return all(p.grad is view for p, view in pairs) and not self._has_moved()

    def _has_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self.views)) != self._addresses


def fill_buckets(parameters: Sequence[nn.Parameter], limit: float) -> Iterator[list[nn.Parameter]]:
    """Last parameters first, as backward reaches them. It depends on the model alone, not on a
    run's history, so that a resumed run sums in the same order."""
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter in reversed(parameters):
        dtype = parameter.dtype
        filling.setdefault(dtype, []).append(parameter)
        sizes[dtype] = sizes.get(dtype, 0) + parameter.nbytes
        if sizes[dtype] >= limit:
            del sizes[dtype]
            yield filling.pop(dtype)
    yield from filling.values()


def _view(flat: Tensor, parameter: nn.Parameter, start: int) -> Tensor:
    piece = flat[start : start + parameter.numel()]
    if is_dense(parameter):  # With its strides, as autograd and fused optimizers expect.
        return piece.as_strided(parameter.shape, parameter.stride())
    return piece.view(parameter.shape)


class Reducer:
    """Every member builds it, over the same parameters. `limit` is a bucket's size in bytes."""

    def __init__(
        self,
        comm: Communicator,
        parameters: Sequence[nn.Parameter],
        limit: float,
        allocate: Allocate,
    ) -> None:
        self._comm = comm
        with comm.tracked("the allocation of gradient buckets"), torch.no_grad():
            self.buckets = [Bucket(allocate, some) for some in fill_buckets(parameters, limit)]
        self._listening = False
        self._overlapping = False
        self._started = 0
        self._summed = False
        self._waits: list[Wait] = []
        self.reached: set[int] = set()  # Ids of those with a dense gradient here since `begin`.
        self._ids = set(map(id, parameters))
        self._sparse_indices: dict[Tensor, list[Tensor]] = {}
        for index, bucket in enumerate(self.buckets):
            # The model must not keep its buckets alive.
            hook = functools.partial(Reducer._on_gradient, weakref.proxy(self), index)
            for parameter in bucket.parameters:
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    @property
    def reached_all(self) -> bool:
        return self.reached >= self._ids

    @property
    def has_sparse(self) -> bool:
        return bool(self._sparse_indices)

    def begin(self) -> None:
        if self._waits:  # After an error. Those sums would write over this step's gradients.
            with self._comm.tracked("the gradient reduction of a backward pass that failed"):
                self.wait()
        self._summed = False
        self.reached.clear()
        self._sparse_indices.clear()
        for bucket in self.buckets:
            bucket.holds_sum = False
            bucket.renew_views()

    @contextlib.contextmanager
    def reducing(self, sync: bool, overlap: bool) -> Iterator[None]:
        if self._summed:
            self._after_sum()
        for bucket in self.buckets:
            bucket.awaited = len(bucket.parameters)
        self._listening, self._overlapping, self._started = True, sync and overlap, 0
        try:
            yield
        finally:
            self._listening = False
        with torch.no_grad():
            for bucket in self.buckets[self._started :]:
                bucket.collect()
                if sync:
                    self._start(bucket)
        self._summed = sync

    def wait(self) -> None:
        waits, self._waits = self._waits, []
        for wait in waits:
            wait()

    def restore_sparse(self, lacking: list[nn.Parameter]) -> set[Tensor]:
        """Make sparse again the sums of `lacking`, which got a dense gradient on no rank.

        Every member calls it. It returns those that had a gradient.
        """
        mine = [self._sparse_indices.get(parameter, []) for parameter in lacking]
        everyones = self._comm.all_gather("sparse gradients", mine)
        restored: set[Tensor] = set()
        for parameter, *by_rank in zip(lacking, *everyones, strict=True):
            if (found := list(itertools.chain(*by_rank))) and parameter.grad is not None:
                indices = torch.cat(found, dim=1).to(parameter.device)
                blank = parameter.new_zeros(indices.shape[1], *parameter.shape[len(indices) :])
                mask = torch.sparse_coo_tensor(
                    indices, blank, parameter.shape, check_invariants=False
                )
                parameter.grad = parameter.grad.sparse_mask(mask.coalesce())
                restored.add(parameter)
        return restored

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if not self._listening:
            return
        if index < self._started:
            raise RuntimeError(
                "A parameter got a second gradient after its first was sent, as under reentrant "
                "activation checkpointing. Pass use_reentrant=False to the checkpoint."
            )
        if (gradient := parameter.grad) is not None and not gradient.is_sparse:
            self.reached.add(id(parameter))
        bucket = self.buckets[index]
        bucket.awaited -= 1
        if bucket.awaited or bucket is self.buckets[-1]:
            return
        bucket.collect()  # At once, so that autograd's own copies can be freed.
        while self._overlapping and self._started < len(self.buckets) - 1:
            if self.buckets[self._started].awaited > 0:
                break
            self._start(self.buckets[self._started])

    def _start(self, bucket: Bucket) -> None:
        bucket.complete(self._sparse_indices)
        self._started += 1
        self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        buffer, is_last = bucket.buffer, bucket is self.buckets[-1]
        self._waits.append(buffer.start_last_sum() if is_last else buffer.start_sum())

    def _after_sum(self) -> None:
        """Before adding to a sum that every process holds, so that it counts once in the next."""
        with self._comm.tracked("the gradient reduction after a batch"):
            self.wait()
        for bucket in self.buckets:
            if self._comm.rank != 0:
                bucket.buffer.tensor.zero_()
            # Autograd would add a sparse gradient into the view, and leave no sign of its kind.
            bucket.holds_sum = True
            for parameter in bucket.parameters:
                parameter.grad = None
