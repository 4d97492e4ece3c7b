"""`Engine.backward`, from top to bottom: the gradient of the weighted mean over a global batch.

1. `TrainStep.backward` gives this rank's microbatches to the back end's schedule.
2. Each `Microbatch` runs the loss function, and adds its gradient times its weight.
3. `StepStats` sums the weights and losses, and checks that all ranks are at the same step.
4. The summed gradient is divided by the total weight, and buffers are brought into agreement.

`optim/update.py` goes on from there, with `Engine.step`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.data import Step
from paceline.engine.loss import Result, checked_weight, read_loss, read_metrics
from paceline.engine.rng_tracker import RNGTracker
from paceline.engine.step_loss import StepLoss
from paceline.engine.step_stats import StepStats
from paceline.group import OutOfStepError
from paceline.model.buffers import BufferSync
from paceline.model.replicas import ReplicaSync, warn_of_late_hooks
from paceline.optim.optimizers import KnownParameters
from paceline.optim.update import LossScale
from paceline.parallel.backend import Backend
from paceline.parallel.bitwise import refusing_writes_to_others
from paceline.parallel.registry import NO_BATCH, ForwardContext, extend_trace
from paceline.tensors.determinism import refusal
from paceline.tensors.device import Number, scalar_number, to_device
from paceline.tensors.rng import Generators, derive_seed

_METRICS_RULE = "Give every batch of a step the same names, even one of weight 0."
_UNITS_RULE = (
    "In training, all processes must run a sharded model's units in one order. Where a batch "
    "chooses between modules, make the module around them the unit, with FSDP(units=...)."
)


class LocalBatch(NamedTuple):
    """This rank's part of a global batch, and the function to run on each of `batches`."""

    loss_fn: Callable[[Any], Any]
    batches: Sequence[Any]
    counts: list[int]  # How many microbatches each rank of the data axis has.
    seed: int
    lockstep: bool  # Whether idle ranks may have to run a sharded model.
    step_loss: StepLoss | None  # If there is one, `loss_fn` returns its inputs.


class TrainStep:
    """The total weight is known only once gradients are summed, so it divides them then.

    Attributes:
        expected_weight: of a step, as found in the first one. Dividing by it beforehand keeps fp16
            in range, and saves the later division wherever it is right.
    """

    def __init__(self, backend: Backend, rng: RNGTracker, loss_scale: LossScale | None) -> None:
        self.backend = backend
        self.expected_weight: float | None = None
        self.generators = Generators()
        self.stats = StepStats(backend.axes, bitwise=backend.bitwise)
        self.data = data = backend.axes.data
        model, bitwise = backend.model, backend.bitwise
        # For the same bits, a lone rank does all that several do.
        self.buffers = (
            BufferSync(data, model, bitwise=bitwise) if data.size > 1 or bitwise else None
        )
        self.replicas = ReplicaSync(data, model, backend.replicated(), bitwise=bitwise)
        self._rng = rng
        self._loss_scale = loss_scale
        parameters = [*backend.parameters, *backend.model.parameters()]  # They differ under ZeRO.
        self._known = KnownParameters(parameters, backend.optimizers)

    @property
    def loss_scale(self) -> Number:
        return 1.0 if self._loss_scale is None else self._loss_scale.value

    def backward(
        self,
        loss_fn: Callable[[Any], Any],
        step: Step[Any] | Sequence[Any],
        whole: Callable[[list[Any]], Any] | None,
    ) -> Result:
        backend, comm = self.backend, self.backend.comm
        what = f"backward of step {step.index}" if isinstance(step, Step) else "backward"
        self._known.check()
        batches, counts, seed = self._local_batches(step)
        lockstep = min(counts) < max(counts) and backend.registry.needs_lockstep(self.data)
        seed = self._rng.next_backward(seed)
        step_loss = None if whole is None else StepLoss(backend, loss_fn, whole, counts, seed)
        local = LocalBatch(loss_fn, batches, counts, seed, lockstep, step_loss)
        microbatches = [Microbatch(self, local, index) for index in range(max(counts))]
        self.replicas.begin()
        backend.begin()
        try:
            if step_loss is not None:
                self._prepare(what, step_loss, microbatches)
            watching = contextlib.nullcontext() if self.buffers is None else self.buffers.watching()
            with watching, self._waiting(what), self._watching_others(), self.generators:
                backend.forward_backward(microbatches)
            with comm.tracked(f"the gradient reduction in {what}"):
                result = self._reduce(what, microbatches, counts)
            self.replicas.end(counts)
            return result if step_loss is None else step_loss.result()
        except BaseException as error:
            if isinstance(error, OutOfStepError) and "sharded unit" in str(error):
                error.add_note(_UNITS_RULE)
            if isinstance(error, OutOfStepError) and "with the metrics" in str(error):
                error.add_note(_METRICS_RULE)
            try:
                for microbatch in microbatches:
                    microbatch.context.close()
            finally:
                backend.abandon()
            raise

    def _prepare(self, what: str, step_loss: StepLoss, microbatches: list["Microbatch"]) -> None:
        if self.buffers is not None:
            self.buffers.settle()  # Or what `predict` wrote would be mixed with these passes'.
        passes = (one.run_ahead(step_loss.detached_outputs) for one in microbatches)
        with self._waiting(what), self.generators:
            step_loss.prepare((one for one in passes if one is not None), self.loss_scale)

    def _metric_names(self, microbatches: list["Microbatch"], counts: list[int]) -> list[str]:
        """A rank without any batch is told them. The others compare theirs by the step's hash."""
        first, *others = [list(one.metrics) for one in microbatches[: counts[self.data.rank]]] or [
            []
        ]
        for names in others:
            if names != first:
                raise ValueError(
                    f"One batch has the metrics {first}, and one {names}. {_METRICS_RULE}"
                )
        if all(counts):
            return first
        busy = next(rank for rank, count in enumerate(counts) if count)
        told: list[str] = self.data.broadcast("the names of the step's metrics", first, busy)
        return first if counts[self.data.rank] else told

    def _waiting(self, what: str) -> contextlib.AbstractContextManager[object]:
        """Only a sharded model makes a rank wait before the gradients are summed."""
        registry, comm = self.backend.registry, self.backend.comm
        if registry.covers(comm):
            return comm.tracked(what)
        return comm.recorder.reopened() if registry.has_sharded else contextlib.nullcontext()

    def _watching_others(self) -> contextlib.AbstractContextManager[None]:
        if not self.backend.bitwise:
            return contextlib.nullcontext()
        return refusing_writes_to_others(self.backend.model, self.backend.registry.models)

    def _local_batches(self, step: Any) -> tuple[Sequence[Any], list[int], int | None]:
        """This rank's batches, how many each rank has, and the seed that came with them."""
        data = self.data
        if isinstance(step, Step):
            ranks, counts, seed, reads_own = step._assignment
            if reads_own and self.backend.bitwise:
                raise refusal(
                    "each process reads its own share of this loader, so the steps hold other "
                    "batches on another number of them",
                    "Give Steps the whole loader, with reading='all' or 'main'",
                )
            if ranks != data.ranks:
                raise ValueError(
                    f"These Steps are dealt over processes {ranks}, but this Engine works over "
                    f"{data.ranks}. Give both the same group."
                )
            if len(step.batches) != counts[data.rank]:
                raise ValueError(
                    f"Step {step.index} was made with {counts[data.rank]} batches here and now "
                    f"has {len(step.batches)}. To change their number, pass a plain list."
                )
            return step.batches, counts, seed
        if not isinstance(step, list | tuple):
            raise TypeError(
                f"backward takes a Step or a list of batches, not a {type(step).__name__}. "
                "For one batch, pass [batch]."
            )
        counts = data.all_gather(f"backward (call {self._rng.backward_calls + 1})", len(step))
        if not any(counts):
            raise ValueError("backward got no batch on any process. A step needs at least one.")
        return [to_device(batch, data.device) for batch in step], counts, None

    def _reduce(self, what: str, microbatches: list["Microbatch"], counts: list[int]) -> Result:
        backend, buffers = self.backend, self.buffers
        if not backend.knows_used_early:
            backend.wait()
        names = self._metric_names(microbatches, counts)
        rows = [[one.weight, one.weighted_loss, *one.weighted(names)] for one in microbatches]
        columns = [self.stats.terms(list(column), counts) for column in zip(*rows, strict=True)]
        # The ranks compare a hash of `what`, so it names all that must be alike on them.
        call = what = f"{what} (the engine's call {self._rng.backward_calls})"
        if traces := [one.context.trace for one in microbatches if one.context.trace]:
            what += f" through the sharded units {functools.reduce(extend_trace, traces):x}"
        if names:
            what += f" with the metrics {', '.join(names)}"
        changes = "" if buffers is None else buffers.changes()
        writes = None if buffers is None else buffers.evidence()
        runs = None if buffers is None else buffers.statistics.early_table(counts)
        more = [one for one in (writes, runs) if one is not None]
        (weight, loss, *sums), used = self.stats.all_reduce(
            what + changes, columns, backend.used() + backend.flags(), more
        )
        if backend.knows_used_early:
            backend.wait()
        if changes:  # NCCL does not notice messages of different sizes.
            self.stats.check_now()
        outputs = [one.output for one in microbatches if one.output is not None]
        own = weight, loss, dict(zip(names, sums, strict=True)), outputs, self.expected_weight
        weight, loss, totals, outputs, self.expected_weight = backend.from_last_stage(call, own)
        if not backend.computes_loss and isinstance(own[0], Tensor):
            weight = weight + own[0]  # NaN where this stage's ranks are out of step.
        total = torch.where(weight == 0, 1, weight) if isinstance(weight, Tensor) else weight or 1.0
        backend.finish((self.expected_weight or 1.0) / (total * self.loss_scale), used)
        if buffers is not None:
            buffers.agree(counts, writes)
        metrics = {name: one / total for name, one in totals.items()}
        return Result(loss / total, weight, outputs, metrics)


class Microbatch:
    """Every rank has one for each index. In a short step, the last has no batch on some."""

    def __init__(self, step: TrainStep, local: LocalBatch, index: int) -> None:
        self.weight: Number = 0.0
        self.weighted_loss: Number = 0.0
        self.metrics: dict[str, Number] = {}
        self.output: Any = None
        self._step = step
        self._local = local
        self._index = index
        self._loss: Any = None
        self.context = self._new_context()

    def forward(self) -> None:
        step, local = self._step, self._local
        earlier = step.backend.parameters if self._index else ()
        has_grad = next((parameter for parameter in earlier if parameter.grad is not None), None)
        if step.replicas.is_probing and not self._index and step.buffers is not None:
            returned = self._probe(step.buffers)
        else:
            returned = self._run()
            self.context.store_writes()
        context = self.context
        if has_grad is not None and has_grad.grad is None:
            raise RuntimeError(
                "The loss function cleared the gradients, and with them this step's earlier "
                "batches. Leave zero_grad() out: engine.step() clears them. For an input's "
                "gradient, use torch.autograd.grad."
            )
        if context.is_idle or not step.backend.computes_loss:
            self._loss = getattr(returned, "value", returned)
        else:
            self._loss, self.weight, output = read_loss(returned, context.batch)
            self.output, self.metrics = context.unshared(output), read_metrics(returned)
        self._loss = context.with_graph(self._loss)
        if step.expected_weight is None and step.backend.computes_loss:
            # From the run's first batch that has weight, which is the same on any number of ranks.
            weights = step.data.all_gather("the first backward", checked_weight(self.weight))
            first = next(filter(None, weights), None)
            step.expected_weight = first and first * sum(local.counts)

    def run_ahead(self, function: Callable[[Any], Any]) -> Any:
        """With the draws that `forward` will have, and no trace. None on an idle rank."""
        try:
            returned = self._call(function)
            return None if self.context.is_idle else returned
        finally:
            self.context.close()
            self.context = self._new_context()

    def weighted(self, names: list[str]) -> list[Number]:
        return [_times(self.metrics.get(name, 0.0), self.weight) for name in names]

    def _new_context(self) -> ForwardContext:
        local, index = self._local, self._index
        batch = local.batches[index] if index < len(local.batches) else NO_BATCH
        data, uneven = self._step.data, index >= min(local.counts)
        pairs = zip(data.ranks, local.counts, strict=True) if uneven else ()
        idle = [rank for rank, count in pairs if count <= index]
        return ForwardContext(data, batch, local.lockstep and uneven, idle=idle)

    def _run(self) -> Any:
        step, local = self._step, self._local
        if step.buffers is not None:
            step.buffers.start(None if self.context.is_idle else self._index)
        if local.step_loss is None:
            return self._call(local.loss_fn)
        return self._call(functools.partial(local.step_loss.microbatch_loss, self._index))

    def _call(self, function: Callable[[Any], Any]) -> Any:
        step, local = self._step, self._local
        # Draws follow the position in the global batch, whichever rank has it.
        position = self._index * step.data.size + step.data.rank
        step.generators.seed(derive_seed(local.seed, position))
        return self.context.run(functools.partial(step.backend.forward, function))

    def _probe(self, buffers: BufferSync) -> Any:
        """Where the function begins to change a weight, all take rank 0's model and run again.

        That gives every rank what a model initialises from its first batch. It also shows whether
        the change builds on the last one, and so depends on how many batches a rank runs.
        """
        step, statistics = self._step, buffers.saved_statistics()
        if step.replicas.steps == 1:
            warn_of_late_hooks(step.backend.model, step.data)
        returned = self._run()
        wrote = self.context.store_writes("probe") | step.replicas.adopt_new_writes()
        if not any(step.data.all_gather("the search for written weights", wrote)):
            return returned
        del returned
        self.context.close()
        buffers.start_again(statistics)
        self.context = self._new_context()
        returned = self._run()
        self.context.store_writes("again")
        step.replicas.merge(ran=not self.context.is_idle, repeats=step.data.rank == 0)
        step.replicas.hold()
        return returned

    def backward(self, *, sync: bool) -> None:
        step, backend, loss, self._loss = self._step, self._step.backend, self._loss, None
        with self.context:
            weight = self.weight
            factor = weight / (step.expected_weight or 1.0) * step.loss_scale
            if (repeats := backend.axes.context.size) > 1:  # Each of them has the whole loss.
                factor = factor / repeats
            if backend.has_received_gradients:  # The last stage has scaled them.
                backend.backward(loss, 1.0, sync=sync)
            elif isinstance(weight, Tensor):  # Only the device knows whether the batch counts.
                with backend.masking(weight == 0):
                    backend.backward(loss, factor, sync=sync)
                self.weighted_loss = _times(scalar_number(loss), weight)
            elif weight:
                backend.backward(loss, factor, sync=sync)
                self.weighted_loss = scalar_number(loss) * weight
            elif loss is not None and (self.context.sharded or self.context.reads_shards):
                backend.dummy_backward(loss, sync=sync)
            else:
                backend.backward(None, 0.0, sync=sync)
        self.context.close()


def _times(mean: Number, weight: Number) -> Number:
    """Weight 0 gives 0, even where the mean is NaN."""
    if isinstance(weight, Tensor):
        return (mean * weight).masked_fill_(weight == 0, 0)
    return mean * weight if weight else 0.0
