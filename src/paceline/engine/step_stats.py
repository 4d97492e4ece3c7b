"""The few numbers that are summed beside the gradients."""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from paceline.engine.loss import MOST_METRICS, WEIGHT_RULE
from paceline.group import Communicator, OutOfStepError
from paceline.group.ordered_sum import count_positions
from paceline.group.subgroups import background_comm
from paceline.group.transport import AllReduceBuffer, Wait
from paceline.parallel.axes import Axes
from paceline.tensors.device import Number, to_device
from paceline.tensors.rng import derive_seed

_SIGNATURES = 1 << 18  # Their squares add up exactly in float64, over 100,000 ranks.
_COLUMNS = 2 + MOST_METRICS  # With the weight and the loss.

Flags = Callable[[], list[bool]]


class StepStats:
    """One all-reduce adds a step's weights, losses and metrics.

    It includes a hash of what each rank takes this step to be, so that check costs no message. An
    accelerator makes the check itself: where it fails, the weight becomes NaN, and so no update is
    made. That also stops the unsummed gradients that an aborted collective leaves.
    """

    def __init__(self, axes: Axes, *, bitwise: bool) -> None:
        self._comm = axes.gradient
        self._data = axes.data
        self._bitwise = bitwise
        self._repeats = axes.gradient.size // axes.data.size  # The ranks that count each batch.
        self._host_flags = _HostFlags(axes.gradient)

    def terms(self, numbers: list[Number], counts: list[int]) -> list[Number]:
        """What this rank sends of its microbatches' numbers. `counts` has each rank's microbatches.

        It is their sum. With `bitwise`, each has a place of its own, and all are added afterwards.
        """
        if self._repeats > 1:
            numbers = [number / self._repeats for number in numbers]
        if not self._bitwise:
            return [functools.reduce(operator.add, numbers, 0.0)]
        numbers = [number + 0.0 for number in numbers]  # As other ranks' zeros would do to a -0.
        rank, places = self._data.rank, list[Number]([0.0] * count_positions(counts))
        places[rank : counts[rank] * len(counts) : len(counts)] = numbers[: counts[rank]]
        return places

    def all_reduce(
        self, what: str, columns: list[list[Number]], flags: list[bool], more: list[Tensor]
    ) -> tuple[list[Number], Flags]:
        """Each column's total over all ranks' `terms`, and the flags that any rank has set.

        The first column is the weights. All must give the same `what`. `more` are summed too.
        """
        comm, count = self._comm, len(columns[0])
        if comm.size == 1 and not self._bitwise:
            if isinstance(weight := columns[0][0], Tensor):
                comm.context.late_checks.put_off(
                    self, weight, functools.partial(_check_weight, what)
                )
            return [column[0] for column in columns], lambda: flags
        signature = derive_seed(what) % _SIGNATURES + 1
        # Always of one length, so that ranks with other metrics get to compare their signatures.
        spare = [0.0] * (count * (_COLUMNS - len(columns)))
        numbers = [signature, signature**2, *itertools.chain(*columns), *spare]
        if comm.device.type == "cpu":
            stats = torch.tensor([*numbers, *flags], dtype=torch.float64, device="cpu")
            sums = _with_totals(self._summed(stats, more), count).tolist()
            self._check(what, signature, sums[:3])
            return sums[2 : 2 + len(columns)], lambda: [one > 0 for one in sums[2 + _COLUMNS :]]
        anywhere = self._host_flags.start(flags)
        stats = _on_device(numbers, comm.device)
        if_alike = stats[:2] * comm.size
        stats = _with_totals(self._summed(stats, more), count)
        comm.context.late_checks.put_off(
            self, stats[:3], functools.partial(self._check, what, signature)
        )
        weight = torch.where((stats[:2] == if_alike).all(), stats[2], math.nan)
        return [weight, *stats[3 : 2 + len(columns)].unbind()], anywhere

    def check_now(self) -> None:
        """Make the check that the last `all_reduce` put off, which waits for the device."""
        self._comm.context.late_checks.make(self)

    def _summed(self, stats: Tensor, more: list[Tensor]) -> Tensor:
        if not more:
            self._comm.tensors.all_reduce(stats)
            return stats
        message = torch.cat([stats, *(one.view(-1) for one in more)])
        self._comm.tensors.all_reduce(message)
        stats, *sums = message.split([len(stats), *map(Tensor.numel, more)])
        for one, total in zip(more, sums, strict=True):
            torch.div(total.view_as(one), self._repeats, out=one)
        return stats

    def _check(self, what: str, signature: int, sums: list[float]) -> None:
        """Numbers all equal one of them exactly when their mean and their mean square do."""
        size = self._comm.size
        if sums[:2] != [signature * size, signature**2 * size]:
            self._comm.barrier(what)  # This names each rank's call and line.
            raise OutOfStepError(f"The processes are out of step in {what}.")
        _check_weight(what, sums[2])


class _HostFlags:
    """Which parameters have a gradient is the host's to act on, so it travels between the hosts.

    The sum runs in the background, and only a rank that lacks a gradient waits for it.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._buffer: AllReduceBuffer | None = None
        self._wait: Wait = lambda: None

    def start(self, flags: list[bool]) -> Flags:
        if self._buffer is None:
            self._buffer = background_comm(self._comm).host.allocate(len(flags), torch.int32)
        counts = self._buffer.tensor
        self._wait()
        counts.numpy()[:] = flags
        self._wait = self._buffer.start_sum()

        def anywhere() -> list[bool]:
            self._wait()
            return counts.bool().tolist()

        return anywhere


def _with_totals(stats: Tensor, count: int) -> Tensor:
    """After the two signatures, each column of `count` numbers becomes one."""
    if count == 1:
        return stats
    end = 2 + _COLUMNS * count
    return torch.cat([stats[:2], stats[2:end].view(_COLUMNS, count).sum(1), stats[end:]])


def _on_device(numbers: list[Number], device: torch.device) -> Tensor:
    known = [0.0 if isinstance(number, Tensor) else number for number in numbers]
    stats: Tensor = to_device(torch.tensor(known, dtype=torch.float64, device="cpu"), device)
    for index, number in enumerate(numbers):
        if isinstance(number, Tensor):
            stats[index] = number
    return stats


def _check_weight(what: str, weight: float) -> None:
    if math.isnan(weight):
        raise ValueError(
            f"A Loss.weight in {what} was negative or not finite, so that step made no update. "
            f"{WEIGHT_RULE.capitalize()}"
        )
