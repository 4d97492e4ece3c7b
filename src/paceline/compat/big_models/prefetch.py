"""Fetching the next modules' offloaded weights while this module runs.

A pass is one outermost call of a hooked module. Its thread, and whatever that has fetched, end with
it. So between calls there is nothing to go stale, to hold memory, or to be copied or forked.
"""

import collections
import contextlib
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from paceline.tensors import device as devices
from paceline.tensors.memory import as_bytes

Weights = dict[str, Tensor]


class Fetcher(Protocol):
    """An offloading hook, as a pass sees it."""

    def bytes_ahead(self, module: nn.Module) -> int:
        """How much fetching ahead would take. 0 if that would be of no use."""

    def fetch(self, module: nn.Module) -> Weights:
        """The module's weights, ready to be sent. Another thread may call it."""


class _Turn(NamedTuple):
    module: nn.Module
    fetcher: Fetcher
    size: int


def staged(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Read from the disk, cast, and pinned if it is bound for an accelerator."""
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.is_sparse:
        return tensor
    tensor = tensor.detach()
    if devices.has_own_memory(device):
        with torch.accelerator.device_index(device.index):  # A new thread starts on the first.
            return torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.numel():
        as_bytes(tensor).numpy()[:: mmap.PAGESIZE].max()  # A byte of each page brings it in.
    return tensor.to(dtype)


class Pass:
    """Expects the order of the module's last pass, or at first the order of its submodules.

    The running module and those fetched ahead take no more than the largest two that follow each
    other. A module that comes out of turn fetches for itself, and the pass goes on from there.
    """

    def __init__(self, root: nn.Module, find: Callable[[nn.Module], Fetcher | None]) -> None:
        self._root, self._find = root, find
        self._turns: list[_Turn] | None = None
        self._budget = 0
        self._next = 0  # The first turn that has not been started.
        self._ahead: collections.deque[tuple[_Turn, Future[Weights]]] = collections.deque()
        self._called: list[weakref.ref[nn.Module]] = []
        self._running: collections.deque[torch.Event] = collections.deque()
        self._thread: ThreadPoolExecutor | None = None

    def take(self, module: nn.Module, fetcher: Fetcher) -> Weights:
        """`fetcher.fetch(module)`, which has usually been done already."""
        if self._turns is None:
            self._turns = self._expect()
        self._called.append(weakref.ref(module))
        size, weights = fetcher.bytes_ahead(module), None
        if size:
            weights = self._claim(module, fetcher, self._turns)
        self._start_next(self._turns, self._budget - size)
        # The host would otherwise run ahead of the device, and send it the whole model.
        while len(self._running) > 1:
            self._running.popleft().synchronize()
        return fetcher.fetch(module) if weights is None else weights

    def leave(self, device: torch.device) -> None:
        """A module's kernels have all been queued."""
        if devices.has_own_memory(device):
            self._running.append(torch.accelerator.current_stream(device).record_event())

    def end(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
        self._ahead.clear()
        _orders[self._root] = self._called

    def _expect(self) -> list[_Turn]:
        last = _orders.get(self._root)
        turns = []
        for module in (one() for one in last) if last else self._root.modules():
            fetcher = None if module is None else self._find(module)
            if module is not None and fetcher and (size := fetcher.bytes_ahead(module)):
                turns.append(_Turn(module, fetcher, size))
        pairs = itertools.pairwise(turn.size for turn in turns)
        self._budget = max(map(sum, pairs), default=0)
        return turns

    def _claim(self, module: nn.Module, fetcher: Fetcher, turns: list[_Turn]) -> Weights | None:
        while self._ahead:
            turn, future = self._ahead.popleft()
            if turn.module is module and turn.fetcher is fetcher:
                # After a failure the module fetches again, so an error is raised by its own call.
                return None if future.cancel() or future.exception() else future.result()
            if not future.cancel():
                future.exception()  # Waits, since its memory counts until it is done.
        later_first = itertools.chain(range(self._next, len(turns)), range(self._next))
        self._next = next((at + 1 for at in later_first if turns[at].module is module), self._next)
        return None

    def _start_next(self, turns: list[_Turn], room: int) -> None:
        room -= sum(turn.size for turn, _ in self._ahead)
        while self._next < len(turns) and (turn := turns[self._next]).size <= room:
            self._thread = self._thread or ThreadPoolExecutor(1, "paceline-prefetch")
            try:
                future = self._thread.submit(turn.fetcher.fetch, turn.module)
            except RuntimeError:  # Python is exiting and starts no thread, but a call may go on.
                return
            self._ahead.append((turn, future))
            self._next += 1
            room -= turn.size


class _Current(threading.local):
    running: Pass | None = None


_current = _Current()
_orders: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]]
_orders = weakref.WeakKeyDictionary()
# A child that is forked inside a pass has none of its threads.
os.register_at_fork(after_in_child=lambda: setattr(_current, "running", None))


def current_pass() -> Pass | None:
    return _current.running


@contextlib.contextmanager
def new_pass(root: nn.Module, find: Callable[[nn.Module], Fetcher | None]) -> Iterator[None]:
    """`find` gives a module's offloading hook."""
    running = _current.running = Pass(root, find)
    try:
        yield
    finally:
        _current.running = None
        running.end()
