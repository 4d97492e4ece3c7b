"""Summing buckets in one fixed order, each as soon as the backward pass has filled it.

torch's DistributedDataParallel is not used: it needs a wrapper and a flag for unused parameters,
and reorders its buckets after the first step, so that a resumed run differs in its last bits.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline.group.communicator import Communicator
from paceline.group.transport.base import Wait
from paceline.parallel.ddp.buckets import Allocate, Bucket, fill_buckets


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
        self.reached: set[int] = set()  # The ids of the parameters used here since `begin`.
        handles = [
            parameter.register_post_accumulate_grad_hook(
                functools.partial(_on_gradient, weakref.ref(self), index)
            )
            for index, bucket in enumerate(self.buckets)
            for parameter in bucket.parameters
        ]
        weakref.finalize(self, _remove, handles)

    def begin(self) -> None:
        if self._waits:  # After an error. Those sums would write over this step's gradients.
            with self._comm.tracked("the gradient reduction of a backward pass that failed"):
                self.wait()
        self._summed = False
        self.reached.clear()
        for bucket in self.buckets:
            bucket.renew_views()

    @contextlib.contextmanager
    def reducing(self, sync: bool, overlap: bool) -> Iterator[None]:
        if self._summed:
            self._keep_one_copy()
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

    def on_gradient(self, index: int, parameter: Tensor) -> None:
        if not self._listening:
            return
        if index < self._started:
            raise RuntimeError(
                "A parameter got a second gradient after its first was sent, as under reentrant "
                "activation checkpointing. Pass use_reentrant=False to the checkpoint."
            )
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
        bucket.fill_unused()
        self._started += 1
        if bucket is self.buckets[-1] and bucket.buffer.tensor.is_cpu:
            self._waits.append(bucket.buffer.sum)  # Nothing is left to overlap with.
        else:
            self._waits.append(bucket.buffer.start_sum())

    def _keep_one_copy(self) -> None:
        """Before adding to a sum that every process holds, so that it counts once in the next."""
        with self._comm.tracked("the gradient reduction after a batch"):
            self.wait()
        if self._comm.rank != 0:
            for bucket in self.buckets:
                bucket.buffer.tensor.zero_()


def _on_gradient(reducer: "weakref.ref[Reducer]", index: int, parameter: Tensor) -> None:
    if (alive := reducer()) is not None:
        alive.on_gradient(index, parameter)


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
