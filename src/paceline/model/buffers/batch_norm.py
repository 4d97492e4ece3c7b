"""BatchNorm's running statistics, as one process would have left them.

While its momentum stays the same, a layer turns a statistic r into a*r + b, where a follows from
the momentum and the number of runs. Every rank notes its statistics at the end of each such
segment of its microbatches. Put in the step's order, the maps compose into one sum.

With `bitwise`, each microbatch starts from the step's first statistics, even on a lone rank. Its b
is then rounded alike wherever it runs, and the sum is taken in the microbatches' order.
"""

import contextlib
import functools
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, groupby, pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from paceline._torch.autograd import version
from paceline._torch.compile import eager
from paceline._torch.modules import BatchNorm, set_pre_hook
from paceline.group import Communicator
from paceline.group.ordered_sum import OrderedSums, count_positions, padded
from paceline.tensors.device import to_device

# A microbatch's runs of a layer are counted by phase: with a momentum, without one, with one, ...
_PHASES = 7
_NOTED, _WATCHER = "_paceline_momentum", "_paceline_watcher"
_Note = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def norm_layers(model: nn.Module) -> list[BatchNorm]:
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        if layer.running_mean is not None and layer.num_batches_tracked is not None
    ]


class _KnownLayers:
    """The layers of every model on one group, numbered alike on all of its ranks."""

    def __init__(self) -> None:
        self.numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        # It decides whether messages are sent, and layers die at different times on different
        # ranks. So it only grows.
        self.ever = 0


class _Values(NamedTuple):
    statistics: Tensor  # Each layer's means, and then its variances.
    counts: Tensor


class _Segment(NamedTuple):
    """A part of a microbatch in which no momentum changed. The lists go by layer."""

    microbatch: int
    momenta: list[float | None]
    resets: list[bool]
    end: _Values


class RunningStatistics:
    """Of the layers of every model on this group, since one engine's loss may run another's."""

    def __init__(self, comm: Communicator, model: nn.Module, *, bitwise: bool) -> None:
        self._comm = comm
        self._bitwise = bitwise
        self._known = comm.context.attachment(_KnownLayers, comm.name)
        self._numbers = self._known.numbers
        own = norm_layers(model)
        self._numbers.update({layer: number for number, layer in enumerate(own, self._known.ever)})
        self._known.ever += len(own)
        self._own_count = len(own)
        self.layers: list[BatchNorm] = []
        self._first = _Values(torch.empty(0), torch.empty(0))
        self._first_versions: list[int] = []
        self._segments: list[_Segment] = []
        self._running: int | None = None
        self._momenta: list[float | None] = []
        self._reset: set[nn.Module] = set()
        self._layout: tuple[list[int], Tensor] | None = None

    @property
    def exist(self) -> bool:
        """The same on all ranks."""
        return self._known.ever > 0

    def begin(self) -> None:
        known = sorted(self._numbers.items(), key=lambda pair: pair[1])
        self.layers = [layer for layer, _ in known if _is_ready(layer)]  # type: ignore[misc]
        self._segments, self._running = [], None
        self._first_versions = self.versions()
        if self.layers:
            self._first = self._read()

    def versions(self) -> list[int]:
        """A layer's changes when it runs in training mode, is reset or is loaded."""
        return [version(_counter(layer)) for layer in self.layers]

    def changed_since(self, versions: list[int] | None = None) -> set[int]:
        """The layers' numbers, since `versions()` or else since `begin`."""
        rows = zip(self.layers, versions or self._first_versions, self.versions(), strict=True)
        return {self._numbers[layer] for layer, then, now in rows if then != now}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The hooks are there only meanwhile, so the model can be pickled or scripted as ever."""
        layers = [layer for layer in self.layers if _WATCHER not in vars(layer)]
        watcher = _Watcher(self)
        for layer in layers:
            vars(layer)[_WATCHER] = watcher
            vars(layer)["reset_running_stats"] = functools.partial(_reset, layer)
            set_pre_hook(layer, _before_run, True)
        try:
            yield
        finally:
            for layer in layers:
                set_pre_hook(layer, _before_run, False)
                for name in (_WATCHER, _NOTED, "reset_running_stats"):
                    vars(layer).pop(name, None)

    def start_microbatch(self, index: int | None, spare: Collection[int] = ()) -> None:
        """Its index, or None if it is empty. The layers with the numbers in `spare` stay as is."""
        self._start(index)
        if self._bitwise and self._segments:
            kept = [self._numbers[layer] not in spare for layer in self.layers]
            if any(kept):
                first, _ = _only(kept, self.layers, self._first, [])
                _write(list(compress(self.layers, kept)), first, unnoticed=True)

    def _start(self, index: int | None) -> None:
        self.stop()
        self._running, self._reset = index, set()
        self._momenta = [layer.momentum for layer in self.layers]
        for layer, momentum in zip(self.layers, self._momenta, strict=True):
            vars(layer)[_NOTED] = momentum

    def stop(self, *, on_host: bool = False) -> None:
        """After a microbatch, whose backward pass may have run the layers again."""
        index, self._running = self._running, None
        if self.layers and index is not None:
            end = _Values(*map(Tensor.cpu, self._read())) if on_host else self._read()
            resets = [layer in self._reset for layer in self.layers]
            self._segments.append(_Segment(index, self._momenta, resets, end))

    def discard(self) -> None:
        """In place of `stop`, where no layer has changed."""
        self._running = None

    def cut(self) -> None:
        self._start(self._running)

    def note_reset(self, layer: nn.Module) -> None:
        self._reset.add(layer)

    def combine_step(self, counts: Sequence[int]) -> None:
        """Every member calls it, with each rank's number of microbatches."""
        chosen = None
        if self._known.ever > self._own_count:
            # Only a layer that ran on some process is sure to be alive on all.
            mine = self.changed_since()
            chosen = set().union(*self._comm.all_gather("the combining of BatchNorm", mine))
        self.combine(counts, chosen)

    @torch.no_grad()
    def combine(self, counts: Sequence[int], numbers: Collection[int] | None) -> None:
        """Every member calls it, for the layers with these numbers, or for all."""
        layers, segments, first = self.layers, self._segments, self._first
        self.layers, self._segments = [], []
        kept = [numbers is None or self._numbers[layer] in numbers for layer in layers]
        if not any(kept):
            return
        if not all(kept):
            first, segments = _only(kept, layers, first, segments)
            layers = list(compress(layers, kept))
        widths = [2 * layer.num_features for layer in layers]
        if self._layout is None or self._layout[0] != widths:
            layer_of = torch.repeat_interleave(torch.tensor(widths, device="cpu"))
            self._layout = widths, layer_of.to(self._comm.device)
        layer_of = self._layout[1]
        _write(layers, _composed(self._comm, first, segments, counts, layer_of, self._bitwise))

    def _read(self) -> _Values:
        counters = torch.stack([_counter(layer) for layer in self.layers])
        return _Values(torch.cat(_statistics(self.layers)).detach(), counters)


class _Watcher:
    """On a layer. A copy of the layer gets one that tells nobody."""

    def __init__(self, statistics: RunningStatistics | None = None) -> None:
        self.statistics = statistics

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watcher, ()


def _before_run(layer: Any, args: Any) -> None:
    # Compiled code leaves its graph only where the momentum has changed.
    if layer.training and layer.momentum != getattr(layer, _NOTED, layer.momentum):
        _cut(layer)


@eager
def _cut(layer: nn.Module) -> None:
    if statistics := _watching(layer):
        statistics.cut()


@eager
def _reset(layer: BatchNorm) -> None:
    type(layer).reset_running_stats(layer)
    if layer.track_running_stats and (statistics := _watching(layer)):
        statistics.note_reset(layer)


def _watching(layer: nn.Module) -> RunningStatistics | None:
    watcher: _Watcher = vars(layer).get(_WATCHER, _Watcher())
    return watcher.statistics


def _composed(
    comm: Communicator,
    first: _Values,
    segments: list[_Segment],
    counts: Sequence[int],
    layer_of: Tensor,
    bitwise: bool,
) -> _Values:
    """`counts` has each rank's number of microbatches, and `layer_of` each statistic's layer."""
    added = torch.zeros_like(first.statistics, dtype=torch.float64)
    starts = [first] + [
        first if bitwise and earlier.microbatch != later.microbatch else earlier.end
        for earlier, later in pairwise(segments)
    ]
    # For each microbatch of the step and each layer: runs by phase, resets, and what a statistic
    # loses to momentum. Without a momentum the loss depends on the runs that came before.
    table = added.new_zeros(count_positions(counts), _PHASES + 2, len(first.counts))
    notes: list[_Note] = []
    for segment, start, settings in zip(segments, starts, _settings(segments), strict=False):
        keep, phase, counted, reset = to_device(settings, comm.device)
        count = to_device(start.counts, comm.device) * (1 - reset)
        runs = to_device(segment.end.counts, comm.device) - count
        keep = keep**runs
        row = table[segment.microbatch * comm.size + comm.rank]
        row.scatter_add_(0, phase.long()[None], (runs * counted)[None])
        row[-2] += reset
        row[-1] = 1 - (1 - row[-1]) * keep
        notes.append((count, runs, keep, (phase % 2) * runs > 0, reset))
    comm.tensors.all_reduce(table)

    by_phase, unreset = table[:, :_PHASES], table[:, -2] == 0
    # As whole numbers, since a GPU has no deterministic running sum of floats.
    total = by_phase.sum(1).long().cumsum(0)
    before = total - by_phase.sum(1)
    forgotten = torch.where(unreset, -first.counts.double(), before).cummax(0).values
    edges = (before - forgotten)[:, None] + by_phase.long().cumsum(1)  # As each phase ends.
    entered, left = edges[:, :-1:2], edges[:, 1::2]
    decay = torch.where(left > entered, entered / left, 1.0).prod(1) * (1 - table[:, -1]) * unreset
    decay_since = torch.cat([decay, torch.ones_like(decay[:1])]).flip(0).cumprod(0).flip(0)

    by_microbatch: dict[int, list[tuple[_Values, _Values, _Note]]] = {}
    for segment, start, note in zip(segments, starts, notes, strict=False):
        by_microbatch.setdefault(segment.microbatch, []).append((start, segment.end, note))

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
    return _Values(added.addcmul_(first.statistics, decay_since[0][layer_of]), edges[-1, -1])


def _settings(segments: list[_Segment]) -> list[Tensor]:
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


def _only(
    kept: list[bool], layers: list[BatchNorm], first: _Values, segments: list[_Segment]
) -> tuple[_Values, list[_Segment]]:
    widths = [2 * layer.num_features for layer in layers]

    def pick(values: _Values) -> _Values:
        parts = values.statistics.split(widths), values.counts.split(1)
        return _Values(*(torch.cat([*compress(some, kept)]) for some in parts))

    return pick(first), [
        _Segment(index, [*compress(momenta, kept)], [*compress(resets, kept)], pick(end))
        for index, momenta, resets, end in segments
    ]


def _write(layers: list[BatchNorm], values: _Values, *, unnoticed: bool = False) -> None:
    """`unnoticed` keeps the versions, which say whether a layer ran."""
    buffers, counters = _statistics(layers), list(map(_counter, layers))
    if unnoticed:
        buffers, counters = ([one.data for one in some] for some in (buffers, counters))
    torch._foreach_copy_(buffers, values.statistics.split([one.numel() for one in buffers]))
    torch._foreach_copy_(counters, values.counts.long().unbind())


def _is_ready(layer: nn.Module) -> bool:
    mean = layer._buffers["running_mean"]
    return mean is not None and not mean.is_meta


def _statistics(layers: list[BatchNorm]) -> list[Tensor]:
    buffers = (layer._buffers[name] for layer in layers for name in ("running_mean", "running_var"))
    return [buffer for buffer in buffers if buffer is not None]


def _counter(layer: BatchNorm) -> Tensor:
    counter = layer._buffers["num_batches_tracked"]
    assert counter is not None
    return counter
