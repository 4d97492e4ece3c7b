"""FSDP's gradient reduction for `bitwise=True`, in place of torch's reduce-scatter."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline._torch.dtensor import rewrap
from paceline._torch.fsdp import FSDPInternals, Record
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.group.ordered_sum import OrderedSums, padded
from paceline.model.placement import MESSAGE_BYTES

_ALIGNMENT = 16  # Elements. Fused optimizers are slower on a gradient that is not aligned.


class OrderedUnits:
    """Each microbatch's gradient is sent once, a unit at a time. Every rank makes the same calls.

    `axes` are as `axes_for` gives them. Replicas of a shard divide the work of summing it.
    """

    def __init__(
        self, comm: Communicator, axes: Mapping[str, Communicator], internals: FSDPInternals
    ) -> None:
        self._shards = axes["shard"]
        self._replicas = axes.get("replicate", comm.alone)
        self._internals = internals
        self._sums = OrderedSums(comm)
        self._units: list[list[Record]] = []

    def begin(self) -> None:
        self._sums.take()  # After an error.
        self._units = [
            [record for record in records if record.sharded.requires_grad]
            for records in self._internals.units
        ]

    @contextlib.contextmanager
    def sending(self, others: Mapping[Tensor, Tensor] | None) -> Iterator[None]:
        """Put around a backward pass. `others` will hold, by shard, gradients to send instead.

        A unit that ran once is sent as its backward pass ends. Any other waits for the pass.
        """
        ran_once = [] if others is not None else self._internals.ran_once()
        early, ended = deque(reversed(ran_once)), set()

        def on_end(number: int) -> None:
            ended.add(number)
            while early and early[0] in ended:
                self._send(early.popleft(), {})

        with self._internals.telling_ends(on_end):
            yield
        for number in (*early, *(n for n in range(len(self._units)) if n not in ran_once)):
            self._send(number, others or {})
        if self._internals.holds_gradients():
            raise RuntimeError(
                "A weight got a gradient after its unit's was sent, so the loss must have used it "
                "outside that unit. Make a module around both uses the unit, with FSDP(units=...)."
            )

    @torch.no_grad()
    def finish(self) -> None:
        """Give each shard its gradient."""
        totals = self._sums.take()
        for number, records in enumerate(self._units):
            if records:
                total = totals.pop(number)
                if self._replicas.size > 1:
                    with self._replicas.tracked("the sharing of a shard's gradient"):
                        total = self._replicas.tensors.all_gather(total).view(-1)
                for record, start in zip(records, _starts(records), strict=False):
                    shard: Any = record.sharded
                    values = total[start:][: local(shard).numel()].view(local(shard).shape)
                    shard.grad = rewrap(type(shard), values, shard)

    def whole_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each gradient, flat and with its shard, on one rank of those that share a copy."""
        size, rank = self._shards.size, self._shards.rank
        records = [
            record
            for record in self._internals.records
            if record.sharded.requires_grad or record.sharded.grad is not None
        ]
        for hands in _dealt(records, size):
            starts = list(map(_starts, hands))
            like = local(hands[0][0].sharded)
            rows = like.new_zeros(size, max(some[-1] for some in starts))
            for row, hand, places in zip(rows, hands, starts, strict=True):
                for record, start in zip(hand, places, strict=False):
                    if (gradient := record.sharded.grad) is not None:
                        row[start:][: local(gradient).numel()] = local(gradient).reshape(-1)
            with self._shards.tracked("the gathering of gradients for their norm"):
                rows = self._shards.tensors.start_all_to_all(rows.view(-1))()
            for record, start in zip(hands[rank], starts[rank], strict=False):
                whole = rows[:, start : start + record.width]
                flat = whole.clone(memory_format=torch.contiguous_format).view(-1)
                yield record.sharded, flat[: record.count]

    @torch.no_grad()
    def _send(self, number: int, others: Mapping[Tensor, Tensor]) -> None:
        if not (records := self._units[number]):
            return
        starts, replicas = _starts(records), self._replicas.size
        like = local(records[0].sharded)
        rows = like.new_zeros(self._shards.size, padded(starts[-1], replicas))
        for record, start in zip(records, starts, strict=False):
            gradient, other = record.take_gradient(), others.get(record.sharded)
            if other is not None:
                gradient = other if gradient is None else other + gradient
            if gradient is not None:
                _spread(gradient.reshape(-1), rows[:, start : start + record.width])
        # The ranks come one replica after another.
        self._sums.add(number, rows.view(len(rows), replicas, -1).transpose(0, 1).reshape(-1))


def _starts(records: list[Record]) -> list[int]:
    """Where each shard begins in a rank's row, and last the row's length."""
    return [0, *itertools.accumulate(padded(record.width, _ALIGNMENT) for record in records)]


def _spread(flat: Tensor, rows: Tensor) -> None:
    full, rest = divmod(len(flat), rows.shape[1])
    rows[:full] = flat[: len(flat) - rest].view(full, rows.shape[1])
    if rest:
        rows[full, :rest] = flat[-rest:]


def _dealt(records: list[Record], size: int) -> Iterator[list[list[Record]]]:
    """Messages of one dtype, each with a hand of weights for every rank. Like sizes go together."""
    ordered = sorted(records, key=lambda record: (str(record.sharded.dtype), -record.width))
    for dtype, alike in itertools.groupby(ordered, key=lambda record: record.sharded.dtype):
        hands: list[list[Record]] = [[] for _ in range(size)]
        filled = 0
        for turn, record in enumerate(alike):
            if not turn % size:
                if filled and filled + record.count * dtype.itemsize > MESSAGE_BYTES:
                    yield hands
                    hands, filled = [[] for _ in range(size)], 0
                filled += record.count * dtype.itemsize
            hands[turn % size].append(record)
        yield hands
