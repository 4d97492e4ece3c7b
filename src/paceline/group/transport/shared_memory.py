"""Collectives between CPU processes of one Linux machine, through memory that they share.

The memory is an anonymous file whose descriptor is passed from process to process, so it has no
name for anyone else to open, and it goes when its last user does. Processes take turns by
`Signals`, whose system calls order their reads and writes on any processor.
"""

import functools
import mmap
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import torch
from torch import Tensor

from paceline.group.transport import COMBINE, AllReduceBuffer, Op, Transport, Wait
from paceline.group.transport.signals import Signals
from paceline.tensors.memory import as_bytes

Rows = tuple[Tensor, ...]

_REMEMBERED_SHAPES = 64  # Making a small message's views takes longer than sending it.
_WINDOW_BYTES = 1 << 19
_CACHED_BYTES = 1 << 18  # A piece this small is still in the cache when it is copied back out.


def open_shared_memory(
    setup: Transport, fallback: Transport, timeout: timedelta
) -> "SharedMemoryTransport | None":
    """All members call it, and all get None if any of them cannot share memory with the others."""

    def all_can(can: bool) -> bool:
        vote = torch.tensor([int(can)])
        setup.all_reduce(vote, "min")
        return bool(vote)

    if not all_can(sys.platform == "linux" and hasattr(os, "memfd_create")):
        return None
    secret = torch.tensor([secrets.randbits(63)])
    setup.broadcast(secret)
    signals = Signals(f"paceline-{int(secret):x}", setup.rank, setup.size, timeout)
    if all(all_can(stage()) for stage in (signals.listen, signals.connect, signals.accept)):
        windows = _share(signals, 2 * setup.size * _WINDOW_BYTES)
        if all_can(windows is not None) and windows is not None:
            return SharedMemoryTransport(signals, windows.view(2, setup.size, -1), fallback)
    signals.close()
    return None


class SharedMemoryTransport(Transport):
    """Sums are taken in rank order, so a restart repeats them bit for bit.

    Attributes:
        issued: grows with each collective, alike on all members.
    """

    def __init__(self, signals: Signals, windows: Tensor, fallback: Transport) -> None:
        self.rank = signals.rank
        self.size = signals.size
        self._signals = signals
        self._fallback = fallback
        # Two sets in turn: one meeting then proves both "written" and "the set before was read".
        self._turn = 0
        self._rows = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(_rows, windows))
        self._worker = ThreadPoolExecutor(1, "paceline-sum")
        self._background: Future[None] | None = None

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        flat = tensor if tensor.dim() == 1 else tensor.view(-1)
        for piece, (first, second, *others) in self._publish(flat, writers=None):
            COMBINE[op](first, second, out=piece)
            for row in others:
                COMBINE[op](piece, row, out=piece)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        for piece, rows in self._publish(as_bytes(tensor), writers=source):
            if self.rank != source:
                piece.copy_(rows[source])

    def start_all_gather(self, tensor: Tensor, rows: Tensor) -> Wait:
        """At once, as the next one too: copying needs this core, so nothing would overlap."""
        start = 0
        for piece, published in self._publish(tensor, writers=None):
            for target, row in zip(rows, published, strict=True):
                target[start : start + len(piece)] = row
            start += len(piece)
        return lambda: None

    def start_all_to_all(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._take_turn()
        sent = tensor.view(self.size, -1)
        received = torch.empty_like(sent)
        width = _WINDOW_BYTES // (tensor.itemsize * self.size)
        for piece, targets in zip(sent.split(width, 1), received.split(width, 1), strict=True):
            self._turn ^= 1
            rows = self._rows(self._turn, tensor.dtype, piece.numel())
            rows[self.rank].view(piece.shape).copy_(piece)
            self._signals.meet(tensor.nbytes, may_spin=True)
            for target, row in zip(targets, rows, strict=True):
                target.copy_(row.view(piece.shape)[self.rank])
        return lambda: received

    def all_to_all_uneven(self, message: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        """Each message goes by in its sender's window, and the others copy out their parts."""
        table = self.all_gather(torch.tensor(lengths, device="cpu")).tolist()
        starts = [sum(row[: self.rank]) for row in table]
        received = [message.new_empty(row[self.rank]) for row in table]
        longest = max(map(sum, table))
        for at in range(0, longest, _WINDOW_BYTES):
            self._turn ^= 1
            rows = self._rows(self._turn, torch.uint8, _WINDOW_BYTES)
            piece = message[at : at + _WINDOW_BYTES]
            rows[self.rank][: len(piece)] = piece
            self._signals.meet(longest, may_spin=True)
            for target, row, start in zip(received, rows, starts, strict=True):
                first, end = max(start, at), min(start + len(target), at + _WINDOW_BYTES)
                if first < end:
                    target[first - start : end - start] = row[first - at : end - at]
        return received

    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        self._take_turn()
        stride = -(-max(1, count) * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = _share(self._signals, self.size * stride)
        vote = torch.tensor([int(memory is not None)])
        self.all_reduce(vote, "min")
        if memory is None or not vote:
            return self._fallback.allocate(count, dtype)
        rows = memory.view(self.size, -1).view(dtype)[:, :count]
        mine = rows.tensor_split(self.size, dim=1)[self.rank]
        pieces = [piece.unbind() for piece in mine.split(_CACHED_BYTES // dtype.itemsize, dim=1)]

        # A storage of its own, so that saving a gradient does not save the other processes' too.
        own = torch.from_numpy(memory.view(self.size, -1)[self.rank].numpy()).view(dtype)[:count]
        is_small = self.size * own.nbytes <= _WINDOW_BYTES

        def sum_now() -> None:
            if is_small:  # A copy then costs less than a second meeting.
                self.all_reduce(own)
            else:
                self._take_turn()
                self._sum_in_place(pieces, count, may_spin=True)

        def start_sum() -> Wait:
            self.issued += 1
            # Spinning would hold the interpreter's lock against the thread that computes.
            self._background = self._worker.submit(self._sum_in_place, pieces, count, False)
            return self._background.result

        # Summing is this process's own work, so a thread gains nothing once all else is done.
        return AllReduceBuffer(own, start_sum, lambda: sum_now)

    def abort(self) -> None:
        self._signals.abort()

    def close(self) -> None:
        self._signals.close()

    def _sum_in_place(self, pieces: list[Rows], count: int, may_spin: bool) -> None:
        """Each process sums its own columns of everyone's buffer, and writes them back to all."""
        self._signals.meet(-count, may_spin)
        for total, *others in pieces:
            for row in others:
                total.add_(row)
            for row in others:
                row.copy_(total)
        self._signals.meet(-count, may_spin)

    def _publish(self, flat: Tensor, writers: int | None) -> Iterator[tuple[Tensor, Rows]]:
        """Each piece of `flat`, with every process's copy of that piece as rows."""
        self._take_turn()
        limit = _WINDOW_BYTES // flat.itemsize
        for piece in flat.split(limit) if flat.numel() > limit else (flat,):
            self._turn ^= 1
            rows = self._rows(self._turn, flat.dtype, piece.numel())
            if writers in (None, self.rank):
                rows[self.rank].copy_(piece)
            self._signals.meet(flat.nbytes, may_spin=True)
            yield piece, rows

    def _take_turn(self) -> None:
        """Before a collective in the caller's thread: the background's come first."""
        self.issued += 1
        background, self._background = self._background, None
        if background is not None:
            background.result()


def _rows(windows: Tensor, turn: int, dtype: torch.dtype, count: int) -> Rows:
    with torch.inference_mode(False):
        return windows[turn].view(dtype)[:, :count].unbind()


def _share(signals: Signals, size: int) -> Tensor | None:
    """`size` zero bytes that all members map, or None where memory is short."""
    descriptor = signals.pass_on(_reserve(size) if signals.rank == 0 else None)
    if descriptor is None:
        return None
    try:
        memory = mmap.mmap(descriptor, size)
    except OSError:
        return None
    finally:
        os.close(descriptor)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def _reserve(size: int) -> int | None:
    try:
        descriptor = os.memfd_create("paceline")
    except OSError:
        return None
    try:
        os.fchmod(descriptor, 0o600)
        # Take the pages now: running out later would be a SIGBUS, not an error.
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
