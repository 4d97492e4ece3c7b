"""Collectives on tensors, behind one interface: torch.distributed's, and shared memory's."""

import contextlib
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._torch.distributed import GroupBackend, backends
from paceline.group.threads import start_daemon
from paceline.tensors.memory import as_bytes

Op = Literal["sum", "min", "max"]
Wait = Callable[[], object]

# Transports time out this many seconds after the watchdog, which can say who is late.
TRANSPORT_GRACE = 30

_SLICE = timedelta(seconds=1)
_NEVER = timedelta(days=3650)
_LARGE_BYTES, _FEW_RANKS = 1 << 18, 4
_MOST_DIRECT_BYTES = 1 << 20  # Of all ranks' copies together. Above it, gloo's ring is faster.
_UNUSED_TAG = 0x70616365
COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}
_TORCH_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class TransportError(RuntimeError):
    """A peer is gone, or is doing something else."""


@dataclass(frozen=True)
class AllReduceBuffer:
    """A tensor that is summed over the processes again and again, in place."""

    tensor: Tensor
    start_sum: Callable[[], Wait]  # Sums in the background; call what it returns to wait.
    start_last_sum: Callable[[], Wait]  # The same, where no computing is left to overlap with.


class Transport(ABC):
    """Every member makes the same calls in the same order, on contiguous tensors of one shape."""

    rank: int
    size: int
    issued = 0  # Of those collectives that it counts, alike on all members.

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None: ...

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The members' one-dimensional tensors, as rows."""
        rows = tensor.new_empty(self.size, tensor.numel())
        self.start_all_gather(tensor, rows)()
        return rows

    @abstractmethod
    def start_all_gather(self, tensor: Tensor, rows: Tensor) -> Wait:
        """The same into `rows`, once what it returns has been called. `tensor` may be its row."""

    @abstractmethod
    def start_all_to_all(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Send each member its equal part of a flat tensor. What it returns waits for the rows."""

    @abstractmethod
    def all_to_all_uneven(self, message: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        """The same for bytes on the CPU, in parts of any `lengths`. It gives each sender's part."""

    def all_to_all(self, message: Tensor, sent: Sequence[int], coming: Sequence[int]) -> Tensor:
        """For bytes on the device, where each member knows how many come from each."""
        return torch.cat(list(self.all_to_all_uneven(message, sent)))

    @abstractmethod
    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        """`count` zeros on the device, wherever this transport sums them fastest."""

    @abstractmethod
    def abort(self) -> None:
        """From any thread: make waiting and later calls raise."""

    @abstractmethod
    def close(self) -> None: ...


class LoneTransport(Transport):
    """For a group of one, so that it can run the very code that larger ones do."""

    rank, size = 0, 1

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        pass

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        pass

    def start_all_gather(self, tensor: Tensor, rows: Tensor) -> Wait:
        rows[0].copy_(tensor)
        return _done

    def start_all_to_all(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor[None]

    def all_to_all_uneven(self, message: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        return [message]

    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        tensor = torch.zeros(count, dtype=dtype, device=self._device)
        return AllReduceBuffer(tensor, lambda: _done, lambda: _done)

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass


def _done() -> None:
    pass


class TorchTransport(Transport):
    """On NCCL, a call orders the current stream after the collective and does not block.

    `timeout` replaces that of a gloo group, which runs on while the job is suspended.
    """

    def __init__(
        self, process_group: Any, device: torch.device, timeout: timedelta | None = None
    ) -> None:
        self.rank = process_group.rank()
        self.size = process_group.size()
        self._group = process_group
        self._device = device
        self._timeout = timeout
        self._held: list[Tensor] = []
        if timeout is not None:
            process_group.set_timeout(_NEVER)

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        if self._held and op == "sum" and self._goes_direct(tensor):
            self._sum_held(tensor)
        else:
            self._start_reduce(tensor, op)()

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._start_broadcast(tensor, source)()

    def start_all_gather(self, tensor: Tensor, rows: Tensor) -> Wait:
        if tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES and self.size <= _FEW_RANKS:
            # gloo's own copies all of it twice. Among few ranks, that outweighs its better route.
            rows[self.rank].copy_(tensor)
            if self.size == 2:
                return self._start_swap(rows[self.rank], rows[1 - self.rank])
            waits = list(map(self._start_broadcast, rows, range(self.size)))
            return lambda: [wait() for wait in waits]
        work = self._group.allgather([list(map(as_bytes, rows))], [as_bytes(tensor)])
        return functools.partial(self._wait, work)

    def start_all_to_all(self, tensor: Tensor) -> Callable[[], Tensor]:
        received = torch.empty_like(tensor)
        options = dist.AllToAllOptions()
        work = self._group.alltoall_base(as_bytes(received), as_bytes(tensor), [], [], options)

        def rows() -> Tensor:
            self._wait(work)
            return received.view(self.size, -1)

        return rows

    def all_to_all_uneven(self, message: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        coming = self.start_all_to_all(torch.tensor(lengths, device="cpu"))().view(-1).tolist()
        return self.all_to_all(message, lengths, coming).split_with_sizes(coming)

    def all_to_all(self, message: Tensor, sent: Sequence[int], coming: Sequence[int]) -> Tensor:
        received, options = message.new_empty(sum(coming)), dist.AllToAllOptions()
        self._wait(self._group.alltoall_base(received, message, list(coming), list(sent), options))
        return received

    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        tensor = torch.zeros(count, dtype=dtype, device=self._device)
        start = functools.partial(self._start_reduce, tensor, "sum")
        last = functools.partial(self._hold, tensor) if self._goes_direct(tensor) else start
        return AllReduceBuffer(tensor, start, last)

    def abort(self) -> None:
        if isinstance(self._group, dist.ProcessGroupGloo):
            _break_gloo(self._group)  # `break_process_groups` does the rest.

    def close(self) -> None:
        self._group = None

    def _start_broadcast(self, tensor: Tensor, source: int) -> Wait:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return functools.partial(self._wait, self._group.broadcast([as_bytes(tensor)], options))

    def gather_shards(self, whole: Tensor, shard: Tensor) -> None:
        """Into a flat tensor, of which `shard` may be a part."""
        self.issued += 1
        self.start_all_gather(shard, whole.view(self.size, -1))()

    def reduce_scatter(self, total: Tensor, parts: Tensor) -> None:
        """Sum each member's equal part of a flat tensor there. gloo's own all-reduces a copy."""
        self.issued += 1
        rows = parts.view(self.size, -1)
        if self.size == 2:
            self._start_swap(rows[1 - self.rank], total)()
            total.add_(rows[self.rank])
        else:
            torch.sum(self.start_all_to_all(parts)(), 0, out=total)

    def _start_swap(self, sent: Tensor, received: Tensor) -> Wait:
        """Between two members."""
        lengths = [sent.nbytes * (rank != self.rank) for rank in range(2)]
        message, options = (as_bytes(received), as_bytes(sent)), dist.AllToAllOptions()
        work = self._group.alltoall_base(*message, lengths, lengths, options)
        return functools.partial(self._wait, work)

    def _goes_direct(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and 0 < tensor.nbytes * self.size <= _MOST_DIRECT_BYTES

    def _hold(self, tensor: Tensor) -> Wait:
        """Unless it is awaited first, its sum travels with the next small all-reduce."""
        self._held.append(tensor)
        return self._sum_held

    def _sum_held(self, *more: Tensor) -> None:
        tensors, self._held = [*self._held, *more], []
        if tensors:
            self._start_direct(tensors, "sum")()

    def _start_direct(self, tensors: list[Tensor], op: Op) -> Wait:
        """In one hop. gloo's ring takes two for each member, which is all a small tensor costs."""
        flats = sorted((one.view(-1) for one in tensors), key=Tensor.element_size, reverse=True)
        parts = list(map(as_bytes, flats))
        if spare := -sum(one.nbytes for one in flats) % flats[0].element_size():
            parts.append(parts[0][:spare])  # So that every part of every row is aligned.
        arrive = self.start_all_to_all(torch.cat(parts * self.size))

        def finish() -> None:
            rows, start = arrive(), 0
            for flat in flats:
                first, second, *others = rows[:, start : start + flat.nbytes].view(flat.dtype)
                COMBINE[op](first, second, out=flat)
                for row in others:
                    COMBINE[op](flat, row, out=flat)
                start += flat.nbytes

        return finish

    def _start_reduce(self, tensor: Tensor, op: Op) -> Wait:
        if self._goes_direct(tensor):
            return self._start_direct([tensor], op)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(_TORCH_OPS[op])
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return functools.partial(self._wait, self._group.allreduce([real], options))

    def _wait(self, work: Any) -> object:
        if self._timeout is None:
            return work.wait()
        # A suspension of any length uses up one slice.
        for _ in range(math.ceil(self._timeout / _SLICE)):
            try:
                return work.wait(_SLICE)
            except RuntimeError:
                if work.is_completed():
                    return work.wait()
        # As after gloo's own timeout. The collective would otherwise hold up the exit for good.
        self.abort()
        for one in backends():
            if one.group is self._group:
                _break_gloo(one.backend)
        raise TransportError(f"A collective did not end in {self._timeout.total_seconds():g} s.")


def is_transport_error(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors, which only their text tells from the user's."""
    if isinstance(error, TransportError | dist.DistError):
        return True
    marks = ("gloo/transport", "Application timeout caused pair closure")
    return type(error) is RuntimeError and any(mark in str(error) for mark in marks)


def is_asynchronous(one: GroupBackend) -> bool:
    """Whether, as under NCCL, waiting for a collective only orders a stream after it."""
    return one.device_type != "cpu" and not isinstance(one.backend, dist.ProcessGroupGloo)


def break_process_groups() -> list[threading.Thread]:
    """Wake whatever waits in any of torch's process groups: FSDP's, DeepSpeed's or the user's.

    NCCL's abort waits for other ranks and for other communicators' kernels, so each gets a thread.
    """
    threads = []
    for backend in {one.backend for one in backends()}:
        if isinstance(backend, dist.ProcessGroupGloo):
            _break_gloo(backend)
        else:
            with contextlib.suppress(RuntimeError):  # At exit, which ends the kernels too.
                threads.append(start_daemon("abort", _abort, backend))
    return threads


def _abort(backend: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The job has failed already.
        backend.abort()


def _break_gloo(gloo: Any) -> None:
    # gloo's `abort` does nothing, but a receive that times out closes all of its connections.
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
