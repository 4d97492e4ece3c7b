"""A job of many processes, of which only the first of each stage runs.

Each of the others is taken to send what its stage's first one sends.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._torch.dispatch import start_fake_groups, without_modes
from paceline.group import Communicator
from paceline.group.context import DistributedContext
from paceline.group.subgroups import build_world
from paceline.group.transport import AllReduceBuffer, LoneTransport, Op, Transport, Wait
from paceline.planning.memory import Ledger
from paceline.planning.traffic import Traffic

_MOST_REAL_BYTES = 1 << 15  # Of a message between devices: enough for a step's totals.
_TIMEOUT = 3600.0


class PlannedContext(DistributedContext):
    def __init__(
        self, folder: Path, stage: int, stages: int, size: int, ledger: Ledger, traffic: Traffic
    ) -> None:
        self._width, self._ledger, self._traffic = size // stages, ledger, traffic
        store = dist.FileStore(str(folder / "store"), -1)
        super().__init__(torch.device("cpu"), "fake", _TIMEOUT, store, stage * self._width, size)

    def start(self) -> Communicator:
        start_fake_groups(self.rank, self.size)
        return build_world(self, [list(range(self.size))])

    def open_gloo(self, name: str, ranks: list[int]) -> Transport:
        firsts = [rank - rank % self._width for rank in ranks]
        running = sorted(set(firsts))
        real = super().open_gloo(name, running) if running[1:] else LoneTransport(self.device)
        self._last = _Mirror(real, ranks, self.rank, list(map(running.index, firsts)))
        return self._last

    def private_group(self, ranks: Iterable[int]) -> Any:
        return None

    def open_devices(self, group: dist.ProcessGroup) -> Transport:
        return _Counting(self._last, self._ledger, self._traffic)


class _Mirror(Transport):
    """`places` has, for each member, the member of `real` that stands for it."""

    def __init__(self, real: Transport, ranks: list[int], rank: int, places: list[int]) -> None:
        self.rank, self.size, self.ranks = ranks.index(rank), len(ranks), ranks
        self._real, self._places = real, places

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        with without_modes():
            if op == "sum":
                tensor.mul_(self.size // self._real.size)
            self._real.all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        with without_modes():
            self._real.broadcast(tensor, self._places[source])

    def start_all_gather(self, tensor: Tensor, rows: Tensor) -> Wait:
        with without_modes():
            rows.copy_(self._real.all_gather(tensor)[self._places])
        return _done

    def start_all_to_all(self, tensor: Tensor) -> Callable[[], Tensor]:
        return tensor.view(self.size, -1).clone

    def all_to_all_uneven(self, message: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        return message.split_with_sizes(lengths)

    def allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        tensor = torch.zeros(count, dtype=dtype)
        add_up = functools.partial(self.all_reduce, tensor)
        return AllReduceBuffer(tensor, lambda: add_up, lambda: add_up)

    def abort(self) -> None:
        self._real.abort()

    def close(self) -> None:
        self._real.close()


class _Counting(_Mirror):
    """For the devices' tensors. Only small ones travel."""

    def __init__(self, host: _Mirror, ledger: Ledger, traffic: Traffic) -> None:
        vars(self).update(vars(host))
        self._ledger, self._traffic = ledger, traffic

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        if self._travels("all_reduce", tensor.nbytes, tensor):
            super().all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self._travels("broadcast", tensor.nbytes * (self.rank == source), tensor):
            super().broadcast(tensor, source)

    def start_all_gather(self, tensor: Tensor, rows: Tensor) -> Wait:
        if self._travels("all_gather", tensor.nbytes, rows):
            super().start_all_gather(tensor, rows)
        return _done

    def start_all_to_all(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._traffic.add("all_to_all", self.ranks, tensor.nbytes)
        return super().start_all_to_all(tensor)

    def all_to_all(self, message: Tensor, sent: Sequence[int], coming: Sequence[int]) -> Tensor:
        self._traffic.add("exchange", self.ranks, sum(sent) - sent[self.rank])
        received = message.new_empty(sum(coming))
        self._ledger.block(received).is_fake = True
        return received

    def _travels(self, collective: str, sent: int, filled: Tensor) -> bool:
        self._traffic.add(collective, self.ranks, sent)
        if is_large := filled.nbytes > _MOST_REAL_BYTES:
            self._ledger.block(filled).is_fake = True
        return not is_large


def _done() -> None:
    pass
