"""Composing the ranks' updates of BatchNorm's statistics, in the order of the microbatches.

While its momentum stays the same, a layer turns a statistic r into a*r + b, where a follows from
the momentum and the number of runs. Every rank notes its statistics at the end of each such
segment of its microbatches. Put in the step's order, the maps compose into one sum.

With `bitwise`, each microbatch starts from the step's first statistics, even on a lone rank. Its b
is then rounded alike wherever it runs, and the sum is taken in the microbatches' order.
"""

import warnings
from collections.abc import Sequence
from itertools import compress, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.group import Communicator
from paceline.group.ordered_sum import OrderedSums, count_positions, padded
from paceline.tensors.device import to_device

# A microbatch's runs of a layer are counted by phase: with a momentum, without one, with one, ...
_PHASES = 7
_Note = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Values(NamedTuple):
    statistics: Tensor  # Each layer's means, and then its variances.
    counts: Tensor


class Segment(NamedTuple):
    """A part of a microbatch in which no momentum changed. The lists go by layer."""

    microbatch: int
    momenta: list[float | None]
    resets: list[bool]
    end: Values


class Runs(NamedTuple):
    """What this rank's microbatches did to the layers.

    Attributes:
        table: for each microbatch of the step and each layer: runs by phase, resets, and what a
            statistic loses to momentum. It is summed over the ranks.
        segments: by microbatch, each one's start, end and note.
    """

    table: Tensor
    segments: dict[int, list[tuple[Values, Values, _Note]]]


def count_runs(
    comm: Communicator, first: Values, segments: list[Segment], positions: int, bitwise: bool
) -> Runs:
    found = Runs(new_table(first, positions), {})
    starts = [first] + [
        first if bitwise and earlier.microbatch != later.microbatch else earlier.end
        for earlier, later in pairwise(segments)
    ]
    for segment, start, settings in zip(segments, starts, _settings(segments), strict=False):
        keep, phase, counted, reset = to_device(settings, comm.device)
        count = to_device(start.counts, comm.device) * (1 - reset)
        runs = to_device(segment.end.counts, comm.device) - count
        keep = keep**runs
        row = found.table[segment.microbatch * comm.size + comm.rank]
        row.scatter_add_(0, phase.long()[None], (runs * counted)[None])
        row[-2] += reset
        row[-1] = 1 - (1 - row[-1]) * keep
        note = count, runs, keep, (phase % 2) * runs > 0, reset
        found.segments.setdefault(segment.microbatch, []).append((start, segment.end, note))
    return found


def new_table(first: Values, positions: int) -> Tensor:
    return first.statistics.new_zeros(
        positions, _PHASES + 2, len(first.counts), dtype=torch.float64
    )


def composed(
    comm: Communicator,
    first: Values,
    summed: Runs,
    counts: Sequence[int],
    layer_of: Tensor,
    bitwise: bool,
) -> Values:
    """`counts` has each rank's number of microbatches, and `layer_of` each statistic's layer."""
    added = torch.zeros_like(first.statistics, dtype=torch.float64)
    table, by_microbatch = summed.table[: count_positions(counts)], summed.segments
    # Without a momentum, what a statistic loses depends on the runs that came before.
    by_phase, unreset = table[:, :_PHASES], table[:, -2] == 0
    # As whole numbers, since a GPU has no deterministic running sum of floats.
    total = by_phase.sum(1).long().cumsum(0)
    before = total - by_phase.sum(1)
    forgotten = torch.where(unreset, -first.counts.double(), before).cummax(0).values
    edges = (before - forgotten)[:, None] + by_phase.long().cumsum(1)  # As each phase ends.
    entered, left = edges[:, :-1:2], edges[:, 1::2]
    decay = torch.where(left > entered, entered / left, 1.0).prod(1) * (1 - table[:, -1]) * unreset
    decay_since = torch.cat([decay, torch.ones_like(decay[:1])]).flip(0).cumprod(0).flip(0)

    def add(total: Tensor, microbatch: int) -> None:
        """Each segment's b, times what the later ones leave of it."""
        position = microbatch * comm.size + comm.rank
        weight, true_count = decay_since[position + 1], edges[position, -1]
        for start, end, (count, runs, keep, averaged, reset) in by_microbatch[microbatch][::-1]:
            begun, ended = to_device([start.statistics, end.statistics], comm.device)
            # Without a momentum the statistic is a plain mean, so count times statistic is a sum.
            divisor = true_count.clamp(min=1)
            of_start = torch.where(averaged, count / divisor, keep)
            of_end = torch.where(averaged, (count + runs) / divisor, 1)
            total.addcmul_(ended, (weight * of_end)[layer_of])
            total.addcmul_(begun, (weight * of_start * (1 - reset))[layer_of], value=-1)
            true_count = true_count - runs
            weight = weight * torch.where(averaged, true_count / divisor, keep) * (1 - reset)

    if bitwise:
        sums, length = OrderedSums(comm), len(added)
        for microbatch in range(max(counts)):
            term = added.new_zeros(padded(length, comm.size))
            added = term[:length]
            if microbatch in by_microbatch:
                add(added, microbatch)
            sums.add(None, term, gather=microbatch == max(counts) - 1)
        sums.wait()
    else:
        for microbatch in reversed(by_microbatch):
            add(added, microbatch)
        comm.tensors.all_reduce(added)
    return Values(added.addcmul_(first.statistics, decay_since[0][layer_of]), edges[-1, -1])


def _settings(segments: list[Segment]) -> list[Tensor]:
    """By layer: what a run keeps, its phase, whether no reset follows, and whether one came."""
    found: list[Tensor] = []
    for _, group in groupby(segments, key=lambda segment: segment.microbatch):
        some = list(group)
        last_resets = [0] * len(some[0].resets)
        for number, segment in enumerate(some[1:], 1):
            for layer in compress(range(len(last_resets)), segment.resets):
                last_resets[layer] = number
        phases = [0] * len(last_resets)
        for number, segment in enumerate(some):
            counted = [number >= last for last in last_resets]
            rows = zip(phases, segment.momenta, counted, strict=True)
            phases = [
                _next_phase(phase, momentum) if counts else 0 for phase, momentum, counts in rows
            ]
            keep = [1 - float(momentum or 0) for momentum in segment.momenta]
            found.append(torch.from_numpy(np.array([keep, phases, counted, segment.resets], float)))
    return found


def _next_phase(phase: int, momentum: float | None) -> int:
    phase += (phase + (momentum is None)) % 2
    if phase < _PHASES:
        return phase
    warnings.warn(
        f"A BatchNorm's momentum was set to None more than {_PHASES // 2} times in one microbatch, "
        "so its running statistics depend on the number of processes. Switch it less often.",
        stacklevel=1,
    )
    return phase - 2
