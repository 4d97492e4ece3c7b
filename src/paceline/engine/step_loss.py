"""`backward(fn, step, step_loss=whole)`: a loss over all of a step's outputs, as a contrastive one.

1. `fn` runs on each microbatch, and its outputs go to every rank.
2. Every rank runs `whole` on them, and takes its gradient with respect to its own outputs.
3. An ordinary step follows, with the same draws. A microbatch's loss is its outputs times those
   gradients. The last one's also has `whole`, for the parameters and buffers that only that uses.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.engine.loss import Loss, Result, read_loss, read_metrics
from paceline.group.ordered_sum import count_positions
from paceline.model.buffers import SavedBuffers
from paceline.model.placement import all_gather_batches
from paceline.optim.gradients import HALF
from paceline.parallel.backend import Backend
from paceline.parallel.registry import ForwardContext
from paceline.parallel.trials import rounding
from paceline.tensors.device import Number, is_readable, scalar_number
from paceline.tensors.nested import map_tensors
from paceline.tensors.rng import Generators, derive_seed

_UNREPEATABLE = (
    "With step_loss, the function runs twice on each batch, and it gave other outputs the second "
    "time, so the gradient is wrong. It must not change its batch or weights, keep state, or draw "
    "from a generator of its own."
)


class StepLoss:
    """Of one call. Every rank calls `prepare`, has `microbatch_loss` run, and calls `result`."""

    def __init__(
        self,
        backend: Backend,
        fn: Callable[[Any], Any],
        whole: Callable[[list[Any]], Any],
        counts: list[int],
        seed: int,
    ) -> None:
        self._backend = backend
        self._data = backend.axes.data
        self._fn = fn
        self._whole = whole
        self._counts = counts
        self._seed = derive_seed(seed, "step_loss")
        self._outputs: list[Any] = []  # The whole step's.
        self._mine: list[list[tuple[Tensor, Tensor | None]]] = []  # Outputs and their gradients.
        self._runs_on_all = False
        self._strays: Tensor | None = None

    def prepare(self, first_passes: Iterator[Any], loss_scale: Number) -> None:
        """`first_passes` runs `detached_outputs` for each of this rank's microbatches."""
        data = self._data
        with self._buffers_restored():
            by_rank = all_gather_batches(data, "the outputs for step_loss", list(first_passes))
            absent = object()
            turns = itertools.chain(*itertools.zip_longest(*by_rank, fillvalue=absent))
            self._outputs = [one for one in turns if one is not absent]
            mine = list(map(_tensors_of, by_rank[data.rank]))
            leaves = [one for one in itertools.chain(*mine) if one.requires_grad]
            with contextlib.closing(ForwardContext(data, None, uneven=False)) as context:
                run = functools.partial(self._differentiate, leaves, loss_scale)
                found = context.run(functools.partial(self._backend.forward, run))
                self._runs_on_all = bool(context.sharded) or context.reads_shards
        by_leaf = dict(zip(map(id, leaves), found, strict=True))
        self._mine = [[(one.detach(), by_leaf.get(id(one))) for one in some] for some in mine]

    def detached_outputs(self, batch: Any) -> Any:
        """Copies, so that no activation stays alive behind a view."""
        outputs = self._fn(batch)
        if isinstance(outputs, Loss) or not _tensors_of(outputs):
            raise TypeError(
                f"With step_loss, the function returns tensors, not a {type(outputs).__name__}: "
                "one, or a tuple, list or dict of them. The loss is step_loss's to return."
            )
        return map_tensors(_own_leaf, outputs)

    def microbatch_loss(self, index: int, batch: Any) -> Loss:
        """Each has weight 1, so the step's mean is undone by the number of microbatches."""
        data, outputs = self._data, _tensors_of(self._fn(batch))
        if index < len(self._mine):
            self._check_repeated(outputs, [earlier for earlier, _ in self._mine[index]])
            slopes = [slope for _, slope in self._mine[index]]
        else:  # A dummy batch, whose backward pass must go the same way.
            slopes = [torch.zeros_like(one) if one.requires_grad else None for one in outputs]
        pairs = zip(outputs, slopes, strict=True)
        terms = [(one * slope.conj()).real.sum() for one, slope in pairs if slope is not None]
        is_last = index * data.size + data.rank == count_positions(self._counts) - 1
        if is_last:
            terms.append(self._run_whole()[0])
        elif self._runs_on_all and index == max(self._counts) - 1:
            with self._buffers_restored():
                terms.append(0 * self._run_whole()[0])
        anchor = torch.zeros((), device=data.device, requires_grad=True)  # `whole` may use none.
        return Loss(sum(terms, anchor) * sum(self._counts), weight=1.0)

    def result(self) -> Result:
        if self._strays is not None:
            self._data.context.late_checks.put_off(StepLoss, self._strays, _refuse_stray)
        return self._result

    def _differentiate(
        self, leaves: list[Tensor], scale: Number, batch: None
    ) -> list[Tensor | None]:
        value, returned = self._run_whole()
        _, weight, output = read_loss(_with_weight(returned), None)
        outputs = [output] if output is not None and self._data.rank == 0 else []
        self._result = Result(scalar_number(value), weight, outputs, read_metrics(returned))
        if not isinstance(weight, Tensor) and not weight:
            raise ValueError(
                "step_loss gave weight=0. It is the step's only loss, so leave that out."
            )
        # All of them, so that every rank's pass goes through the same sharded units.
        inputs = [one for one in _tensors_of(self._outputs) if one.requires_grad]
        scaled = _widened(value) * scale  # Or fp16's would underflow.
        found = torch.autograd.grad(scaled, inputs, allow_unused=True) if inputs else ()
        slopes = dict(zip(map(id, inputs), found, strict=True))
        mine = (slopes[id(leaf)] for leaf in leaves)
        return [None if slope is None else _widened(slope) / scale for slope in mine]

    def _run_whole(self) -> tuple[Tensor, Any]:
        """On copies, which it may change in place as it could the outputs themselves."""
        with Generators() as generators:
            generators.seed(self._seed)
            copies = map_tensors(
                lambda one: one.clone() if isinstance(one, Tensor) else one, self._outputs
            )
            returned = self._whole(copies)
        return read_loss(_with_weight(returned), None)[0], returned

    def _check_repeated(self, outputs: Sequence[Tensor], earlier: Sequence[Tensor]) -> None:
        if [one.shape for one in outputs] != [one.shape for one in earlier]:
            raise RuntimeError(_UNREPEATABLE)
        for now, then in zip(outputs, earlier, strict=True):
            if not now.requires_grad:
                continue
            is_narrow = self._backend.precision is not None or now.dtype in HALF
            now, then = (_widened(one.detach()).nan_to_num(0, 0, 0) for one in (now, then))
            strays = (now - then).norm() > then.norm() * rounding(is_narrow)
            if is_readable(strays):
                _refuse_stray(bool(strays))
            else:
                self._strays = strays if self._strays is None else self._strays | strays

    @contextlib.contextmanager
    def _buffers_restored(self) -> Iterator[None]:
        saved = SavedBuffers(self._backend.registry.models)
        try:
            yield
        finally:
            saved.restore()


def _refuse_stray(strays: bool) -> None:
    if strays:
        raise RuntimeError(_UNREPEATABLE)


def _with_weight(returned: Any) -> Loss:
    if not isinstance(returned, Loss):
        return Loss(returned, weight=1.0)
    return Loss(
        returned.value, 1.0 if returned.weight is None else returned.weight, returned.output
    )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _own_leaf(part: Any) -> Any:
    if not isinstance(part, Tensor):
        return part
    return (
        part.detach()
        .clone(memory_format=torch.contiguous_format)
        .requires_grad_(part.requires_grad)
    )


def _tensors_of(outputs: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(part: Any) -> Any:
        found.extend([part] if isinstance(part, Tensor) else [])
        return part

    map_tensors(note, outputs)
    return found
