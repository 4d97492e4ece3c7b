"""`Engine.backward`: the gradient of the weighted mean over a whole step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.data import Step
from paceline.engine.loss import read_loss
from paceline.engine.rng_tracker import RNGTracker
from paceline.group import OutOfStepError
from paceline.group.communicator import Communicator
from paceline.group.monitor.diagnosis import processes
from paceline.model.buffers import BufferSync, buffers_restored
from paceline.optim.loss_scale import LossScale
from paceline.optim.optimizers import KnownParameters
from paceline.parallel.backend import Backend
from paceline.parallel.registry import ForwardContext
from paceline.tensors.device import AsyncHostCopy, Number, scalar_tensor, to_device
from paceline.tensors.nested import map_tensors
from paceline.tensors.rng import Generators, derive_seed

_SIGNATURES = 1 << 18  # Their squares add up exactly in float64, over 100,000 processes.
NO_BATCH: Any = object()
_ASKING = "a round in which some processes have no batch"


class Result:
    """Of `Engine.backward`.

    Attributes:
        outputs: the `Loss.output`s of this process's batches, detached.
    """

    __slots__ = ("_loss", "_weight", "outputs")

    def __init__(self, loss: Number, weight: Number, outputs: list[Any]) -> None:
        self._loss = loss
        self._weight = weight
        self.outputs = outputs

    @property
    def loss(self) -> Tensor:
        """The weighted mean over the whole step, as a scalar tensor; 0 where nothing had weight."""
        return scalar_tensor(self._loss)

    @property
    def weight(self) -> float:
        """The total over the whole step."""
        return float(self._weight)

    def __repr__(self) -> str:
        return f"Result(loss={float(self._loss):g}, weight={self.weight:g})"


class Turn(NamedTuple):
    returned: Any
    real: bool  # False for a stand-in batch.
    sharded: bool  # Whether the function ran a sharded model.


@dataclass(slots=True)
class _Sums:
    """Over this process's batches."""

    loss: Number = 0.0
    weight: float = 0.0
    outputs: list[Any] = field(default_factory=list)


class TrainStep:
    """The step's total weight is known only once gradients are summed, so it divides them then.

    Attributes:
        unit: the weight that a step is expected to have, found in the first one. Dividing by it
            beforehand keeps fp16 in range, and saves the later division wherever it is right.
    """

    def __init__(self, backend: Backend, rng: RNGTracker, loss_scale: LossScale | None) -> None:
        self.unit: float | None = None
        self._backend = backend
        self._comm = comm = backend.comm
        self._rng = rng
        self._loss_scale = loss_scale
        self._generators = Generators(backend.device)
        self.stats = StepStats(comm)
        parameters = [*backend.parameters, *backend.model.parameters()]  # They differ under ZeRO.
        self._known = KnownParameters(parameters, backend.optimizers)
        self._buffers = BufferSync(comm, backend.model) if comm.size > 1 else None

    def run(self, loss_fn: Callable[[Any], Any], step: Step[Any] | Sequence[Any]) -> Result:
        backend, comm, registry = self._backend, self._comm, self._backend.registry
        what = f"backward of step {step.index}" if isinstance(step, Step) else "backward"
        self._known.check()
        batches, counts, seed = self._dealt(step)
        seed = self._rng.next_backward(seed)
        sums, rounds, registry.trace = _Sums(), max(counts), 0
        backend.begin()
        try:
            # Only a sharded model makes a process wait before the gradients are summed.
            with comm.tracked(what) if registry.has_sharded else _UNTRACKED, self._generators:
                if self._buffers is not None:
                    self._buffers.statistics.begin()
                for round in range(rounds):
                    self._generators.seed(derive_seed(seed, round * comm.size + comm.rank))
                    batch = batches[round] if round < len(batches) else NO_BATCH
                    witness = self._has_gradient() if round else None
                    with take_turn(backend, loss_fn, batch, round >= min(counts)) as turn:
                        if witness is not None and witness.grad is None:
                            raise RuntimeError(_CLEARED)
                        self._add(turn, batch, round, counts, sums)
            with comm.tracked(f"the gradient reduction in {what}"):
                backend.wait()
                call = f"{what} (the engine's call {self._rng.backward_calls})"
                call += f" through the sharded units {registry.trace:x}" * bool(registry.trace)
                changes = self._buffers.changes() if self._buffers is not None else ""
                loss, weight, used = self.stats.add_up(
                    call + changes, sums.loss, sums.weight, backend.used()
                )
                if changes:  # NCCL does not notice messages of different sizes.
                    self.stats.catch_up()
                divisor = _nonzero(weight)
                backend.finish((self.unit or 1.0) / (divisor * self._scale()), used)
                if self._buffers is not None:
                    self._buffers.agree(rounds)
        except BaseException:
            backend.abandon()
            raise
        return Result(loss / divisor, weight, sums.outputs)

    def _add(
        self, turn: Turn | None, batch: Any, round: int, counts: list[int], sums: _Sums
    ) -> None:
        backend = self._backend
        value, weight = None, 0.0
        if turn is not None and turn.real:
            value, weight, output = read_loss(turn.returned, batch)
            if weight and not value.requires_grad:
                raise ValueError(
                    "The loss does not depend on any trainable parameter. Check that it is not "
                    "detached or computed under no_grad; for a batch to ignore, give it weight=0."
                )
            if output is not None:
                sums.outputs.append(map_tensors(_detached, output))
        elif turn is not None:
            value = getattr(turn.returned, "value", turn.returned)
        if self.unit is None:
            self._find_unit(weight, sum(counts))
        sync = backend.sync_each_batch or round == max(counts) - 1
        if value is not None and weight:
            backend.backward(value, weight / (self.unit or 1.0) * self._scale(), sync=sync)
            sums.loss = sums.loss + _number(value) * weight
            sums.weight += weight
        elif value is not None and turn is not None and turn.sharded:
            backend.dummy_backward(value, sync=sync)
        else:
            backend.backward(None, 0.0, sync=sync)
        if self._buffers is not None and turn is not None and turn.real:
            self._buffers.statistics.note(round)

    def _has_gradient(self) -> Tensor | None:
        return next((one for one in self._backend.parameters if one.grad is not None), None)

    def _find_unit(self, weight: float, count: int) -> None:
        """From the run's first batch that has weight, which is the same on any process count."""
        first = next(filter(None, self._comm.all_gather("the first backward", weight)), None)
        self.unit = first and first * count

    def _scale(self) -> Number:
        return 1.0 if self._loss_scale is None else self._loss_scale.value

    def _dealt(self, step: Any) -> tuple[Sequence[Any], list[int], int | None]:
        """This process's batches, how many each process has, and the seed that came with them."""
        comm = self._comm
        if isinstance(step, Step):
            ranks, counts, seed = step._assignment
            if ranks != comm.ranks:
                raise ValueError(
                    f"These Steps are dealt over processes {ranks}, but this Engine works over "
                    f"{comm.ranks}. Give both the same group."
                )
            if len(step.batches) != counts[comm.rank]:
                raise ValueError(
                    f"Step {step.index} was dealt with {counts[comm.rank]} batches here and now "
                    f"has {len(step.batches)}. To change their number, pass a plain list."
                )
            return step.batches, counts, seed
        if not isinstance(step, list | tuple):
            raise TypeError(
                f"backward takes a Step or a list of batches, not a {type(step).__name__}. "
                "For one batch, pass [batch]."
            )
        counts = comm.all_gather(f"backward (call {self._rng.backward_calls + 1})", len(step))
        if not any(counts):
            raise ValueError("backward got no batch on any process. A step needs at least one.")
        return [to_device(batch, self._backend.device) for batch in step], counts, None


_UNTRACKED = contextlib.nullcontext()
_CLEARED = (
    "The loss function cleared the gradients, and with them this step's earlier batches. Leave "
    "zero_grad() out: engine.step() clears them. For an input's gradient, use torch.autograd.grad."
)


def _number(value: Tensor) -> Number:
    if value.is_cpu:
        return float(value.item())
    return value.detach().to(torch.float32 if value.is_mps else torch.float64)


def _nonzero(weight: Number) -> Number:
    return torch.where(weight > 0, weight, 1.0) if isinstance(weight, Tensor) else weight or 1.0


def _detached(part: Any) -> Any:
    return part.detach() if isinstance(part, Tensor) else part


class Totals(NamedTuple):
    loss: Number
    weight: Number
    used: Callable[[], list[bool]]


class StepStats:
    """It also carries each process's idea of which step this is, which costs no message."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._reads_late = comm.device.type != "cpu"
        self._unchecked: tuple[str, AsyncHostCopy] | None = None

    def add_up(self, what: str, loss: Number, weight: float, used: list[bool]) -> Totals:
        """Every member calls it, inside a guarded span, with the same `what`."""
        comm, device = self._comm, self._comm.device
        if comm.size == 1:
            return Totals(loss, weight, lambda: used)
        signature = derive_seed(what) % _SIGNATURES
        numbers = [signature, signature**2, weight, loss if isinstance(loss, float) else 0.0, *used]
        pinned = device.type == "cuda"
        stats = torch.tensor(numbers, dtype=torch.float64, device="cpu", pin_memory=pinned)
        if not self._reads_late:
            comm.tensors.all_reduce(stats)
            total, squares, weight, loss, *users = stats.tolist()
            self._check(what, total, squares)
            return Totals(loss, weight, lambda: [count > 0 for count in users])
        stats = stats.to(device, non_blocking=pinned)
        if not isinstance(loss, float):
            stats[3] = loss
        comm.tensors.all_reduce(stats)
        self.catch_up()  # The step before has long been computed, so the host waits for nothing.
        self._unchecked = what, AsyncHostCopy.of(stats[:2])
        return Totals(stats[3], stats[2], lambda: (stats[4:] > 0).tolist())

    def catch_up(self) -> None:
        """Make the check that the last `add_up` put off, which waits for the device."""
        unchecked, self._unchecked = self._unchecked, None
        if unchecked is not None:
            what, sums = unchecked
            self._check(what, *sums.read())

    def _check(self, what: str, total: float, squares: float) -> None:
        """Numbers are all equal exactly when the mean of their squares is their mean's square."""
        if not (total.is_integer() and squares.is_integer()):
            total, squares = 0, 1
        if int(total) ** 2 != int(squares) * self._comm.size:
            self._comm.barrier(what)  # This names each process's call and line.
            raise OutOfStepError(f"The processes are out of step in {what}.")


@contextlib.contextmanager
def take_turn(
    backend: Backend, function: Callable[[Any], Any], batch: Any, uneven: bool
) -> Iterator[Turn | None]:
    """Call `function` on `batch`, or on a stand-in where the others need this process to.

    Gives None where this process may rest. Any backward pass belongs inside the block.
    """
    registry, comm = backend.registry, backend.comm
    asks = uneven and registry.has_sharded
    real = batch is not NO_BATCH
    if not real and (not asks or (batch := _ask(comm, None, NO_BATCH)) is NO_BATCH):
        yield None
        return
    visit = ForwardContext(
        backend, (lambda runs: _ask(comm, runs, batch)) if asks and real else None
    )
    outer, registry.visit = registry.visit, visit

    def call() -> Any:
        with backend.autocast():
            return function(batch)

    try:
        with contextlib.nullcontext() if real else buffers_restored(registry.models):
            returned = backend.run(call)
            if visit.announce is not None:
                visit.announce(False)
            yield Turn(returned, real, bool(visit.sharded))
    finally:
        registry.visit = outer
        for model in visit.sharded:
            if outer is None or model not in outer.sharded:
                model.release()


def _ask(comm: Communicator, runs_sharded: bool | None, batch: Any) -> Any:
    """Those with a batch say whether they run a sharded model. If so, the others get a copy."""
    answers = comm.all_gather(_ASKING, runs_sharded)
    if True not in answers:
        return NO_BATCH
    if False in answers:
        without = processes(rank for rank, answer in enumerate(answers) if answer is False)
        raise OutOfStepError(
            f"{without} did not run a sharded model that others ran for their batches. "
            "Within one call, a sharded model must run equally often on all processes."
        )
    # Not one of its own earlier batches: a copy takes the same path through the model.
    return to_device(comm.broadcast(_ASKING, batch, answers.index(True)), comm.device)
