"""BatchNorm's running statistics, as one process would have left them: watching the layers."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from paceline._torch.autograd import version
from paceline._torch.compile import eager
from paceline._torch.modules import BatchNorm, set_pre_hook
from paceline.group import Communicator
from paceline.group.ordered_sum import count_positions
from paceline.model.buffers.composition import (
    Runs,
    Segment,
    Values,
    composed,
    count_runs,
    new_table,
)

_NOTED, _WATCHER = "_paceline_momentum", "_paceline_watcher"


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
        self._first = Values(torch.empty(0), torch.empty(0))
        self._first_versions: list[int] = []
        self._segments: list[Segment] = []
        self._running: int | None = None
        self._momenta: list[float | None] = []
        self._reset: set[nn.Module] = set()
        self._layout: tuple[list[int], Tensor] | None = None
        self._early: Runs | None = None
        self._early_rows = 0

    @property
    def exist(self) -> bool:
        """The same on all ranks."""
        return self._known.ever > 0

    def begin(self) -> None:
        known = sorted(self._numbers.items(), key=lambda pair: pair[1])
        self.layers = [layer for layer, _ in known if _is_ready(layer)]  # type: ignore[misc]
        self._segments, self._running, self._early = [], None, None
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
            end = Values(*map(Tensor.cpu, self._read())) if on_host else self._read()
            resets = [layer in self._reset for layer in self.layers]
            self._segments.append(Segment(index, self._momenta, resets, end))

    def discard(self) -> None:
        """In place of `stop`, where no layer has changed."""
        self._running = None

    def cut(self) -> None:
        self._start(self._running)

    def note_reset(self, layer: nn.Module) -> None:
        self._reset.add(layer)

    @torch.no_grad()
    def early_table(self, counts: Sequence[int]) -> Tensor | None:
        """Summing it with the step's totals saves `combine_step` a message.

        The ranks are not yet known to be in step, so only earlier steps decide its size.
        """
        if not (self._early_rows and self.layers) or self._known.ever > self._own_count:
            return None
        if count_positions(counts) > self._early_rows:
            return new_table(self._first, self._early_rows)
        first, rows = self._first, self._early_rows
        self._early = count_runs(self._comm, first, self._segments, rows, self._bitwise)
        return self._early.table

    def combine_step(self, counts: Sequence[int]) -> None:
        """Every member calls it, with each rank's number of microbatches."""
        chosen, self._early_rows = None, max(self._early_rows, count_positions(counts))
        if self._known.ever > self._own_count:
            # Only a layer that ran on some process is sure to be alive on all.
            mine = self.changed_since()
            chosen = set().union(*self._comm.all_gather("the combining of BatchNorm", mine))
        self.combine(counts, chosen)

    @torch.no_grad()
    def combine(self, counts: Sequence[int], numbers: Collection[int] | None) -> None:
        """Every member calls it, for the layers with these numbers, or for all."""
        layers, segments, first, runs = self.layers, self._segments, self._first, self._early
        self.layers, self._segments, self._early = [], [], None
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
        comm, layer_of = self._comm, self._layout[1]
        if runs is None:
            runs = count_runs(comm, first, segments, count_positions(counts), self._bitwise)
            comm.tensors.all_reduce(runs.table)
        _write(layers, composed(comm, first, runs, counts, layer_of, self._bitwise))

    def _read(self) -> Values:
        counters = torch.stack([_counter(layer) for layer in self.layers])
        return Values(torch.cat(_statistics(self.layers)).detach(), counters)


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


def _only(
    kept: list[bool], layers: list[BatchNorm], first: Values, segments: list[Segment]
) -> tuple[Values, list[Segment]]:
    widths = [2 * layer.num_features for layer in layers]

    def pick(values: Values) -> Values:
        parts = values.statistics.split(widths), values.counts.split(1)
        return Values(*(torch.cat([*compress(some, kept)]) for some in parts))

    return pick(first), [
        Segment(index, [*compress(momenta, kept)], [*compress(resets, kept)], pick(end))
        for index, momenta, resets, end in segments
    ]


def _write(layers: list[BatchNorm], values: Values, *, unnoticed: bool = False) -> None:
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
