"""BatchNorm's running statistics, as one process would have left them.

Each batch turns a statistic r into a*r + b, where a follows from the momentum and the number of
times that the layer ran. Every process notes its own batches' a and b; put in the step's order,
the maps compose into one sum.
"""

import itertools
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from paceline._torch.autograd import version
from paceline._torch.modules import BatchNorm
from paceline.group import Communicator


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

    def __init__(self, comm: Communicator, model: nn.Module) -> None:
        self._comm = comm
        self._known = comm.context.attachment(_KnownLayers, comm.name)
        self._numbers = self._known.numbers
        own = norm_layers(model)
        self._numbers.update({layer: number for number, layer in enumerate(own, self._known.ever)})
        self._known.ever += len(own)
        self._own_count = len(own)
        self._layers: list[BatchNorm] = []
        self._versions: list[int] = []
        self._start = (torch.empty(0), torch.empty(0))
        self._after: dict[int, tuple[Tensor, Tensor]] = {}
        self._running: int | None = None
        self._maps: dict[tuple[tuple[int, float | None], ...], tuple[Tensor, Tensor]] = {}

    def begin(self) -> None:
        self._after, self._running = {}, None
        if self._known.ever:
            known = sorted(self._numbers.items(), key=lambda pair: pair[1])
            self._layers = [layer for layer, _ in known if _is_ready(layer)]  # type: ignore[misc]
            self._versions = [version(_counter(layer)) for layer in self._layers]
            if self._layers:
                self._start = self._read()

    def start(self, index: int | None) -> None:
        """Before each microbatch: its index, or None if it is empty. It notes the one before.

        By now that one's backward pass may have run the layers again, as it would on one rank.
        """
        if self._layers and self._running is not None:
            self._after[self._running] = self._read()
        self._running = index

    @torch.no_grad()
    def combine(self, microbatches: int) -> None:
        """Every member calls it."""
        ever = self._known.ever
        if not ever:
            return
        self.start(None)
        layers, self._layers = self._layers, []
        notes = {-1: self._start} | self._after
        if ever > self._own_count:
            layers, notes = self._those_that_ran(layers, notes)
        if layers:
            statistics, counts = self._composed(layers, notes, microbatches)
            buffers = _statistics(layers)
            torch._foreach_copy_(buffers, statistics.split([len(buffer) for buffer in buffers]))
            torch._foreach_copy_([_counter(layer) for layer in layers], counts.long().unbind())

    def _read(self) -> tuple[Tensor, Tensor]:
        counters = torch.stack([_counter(layer) for layer in self._layers])
        return torch.cat(_statistics(self._layers)).double(), counters.double()

    def _those_that_ran(
        self, layers: list[BatchNorm], notes: dict[int, tuple[Tensor, Tensor]]
    ) -> tuple[list[BatchNorm], dict[int, tuple[Tensor, Tensor]]]:
        """Only a layer that ran on some process is sure to be alive on all."""
        pairs = zip(layers, self._versions, strict=True)
        mine = [self._numbers[layer] for layer, was in pairs if version(_counter(layer)) != was]
        ran = set().union(*self._comm.all_gather("the combining of BatchNorm's statistics", mine))
        kept = [index for index, layer in enumerate(layers) if self._numbers[layer] in ran]
        if not kept or len(kept) == len(layers):
            return [layers[index] for index in kept], notes
        widths = [2 * layer.num_features for layer in layers]

        def pick(flat: Tensor, sizes: list[int] | int) -> Tensor:
            parts = flat.split(sizes)
            return torch.cat([parts[index] for index in kept])

        picked = {at: (pick(flat, widths), pick(counts, 1)) for at, (flat, counts) in notes.items()}
        return [layers[index] for index in kept], picked

    def _composed(
        self, layers: list[BatchNorm], notes: dict[int, tuple[Tensor, Tensor]], microbatches: int
    ) -> tuple[Tensor, Tensor]:
        comm = self._comm
        layer_of, keep = self._layout(layers)
        first, first_counts = notes[-1]
        mine = sorted(notes)
        runs = first.new_zeros(microbatches, comm.size, len(layers))
        for before, index in itertools.pairwise(mine):
            runs[index, comm.rank] = notes[index][1] - notes[before][1]
        comm.tensors.all_reduce(runs)
        runs = runs.flatten(0, 1)
        total = runs.sum(0)
        decay_since = keep ** (total - runs.cumsum(0))

        # Without a momentum the statistic is a plain mean, so count times statistic is a sum.
        flags = [layer.momentum is None for layer in layers]
        averaged = torch.tensor(flags, device=first.device) if any(flags) else None

        def summable(statistics: Tensor, counts: Tensor) -> Tensor:
            if averaged is None:
                return statistics
            return statistics * torch.where(averaged, counts, 1.0)[layer_of]

        added = torch.zeros_like(first)
        for before, index in itertools.pairwise(mine):
            position = index * comm.size + comm.rank
            left = (keep ** runs[position])[layer_of] * summable(*notes[before])
            added.addcmul_(summable(*notes[index]) - left, decay_since[position][layer_of])
        comm.tensors.all_reduce(added)
        counts = first_counts + total
        final = added.addcmul_(summable(first, first_counts), (keep**total)[layer_of])
        if averaged is not None:
            final = final / summable(torch.ones_like(final), counts)
            final = torch.where((total > 0)[layer_of], final, first)
        return final, counts

    def _layout(self, layers: list[BatchNorm]) -> tuple[Tensor, Tensor]:
        """Each flattened statistic's layer, and how much of a statistic each layer's run keeps."""
        key = tuple((layer.num_features, layer.momentum) for layer in layers)
        if key not in self._maps:
            if len(self._maps) > 8:  # Momentum may follow a schedule.
                self._maps.clear()
            device = self._comm.device
            widths = torch.tensor([2 * features for features, _ in key])
            keep = torch.tensor([1 - (momentum or 0) for _, momentum in key], dtype=torch.float64)
            self._maps[key] = torch.repeat_interleave(widths).to(device), keep.to(device)
        return self._maps[key]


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
