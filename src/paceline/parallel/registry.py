"""What one engine's function may do to other engines' models, as a GAN's or a student's does.

Engines share no settings and no state. But a sharded model needs all of its ranks, whichever
engine's function runs it. So each call of a user's function has a `ForwardContext`, which the
sharded models find here, and join before their first collective.
"""

from collections.abc import Callable, Collection
from typing import Any, Literal, Protocol
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn

from paceline._torch.tensors import operands_of
from paceline.group import Communicator, OutOfStepError
from paceline.group.monitor.diagnosis import processes
from paceline.model.buffers import SavedBuffers
from paceline.model.placement import broadcast_batch
from paceline.tensors.device import to_device
from paceline.tensors.rng import derive_seed

NO_BATCH: Any = object()
# A "probe" looks for weights that the function writes to. If it finds any, it runs "again".
Attempt = Literal["usual", "probe", "again"]

_ASKING = "a microbatch that some processes lack"
_EVENTS = 1 << 32  # Of one model, in a request to a `GatherQueue`.


class Sharded(Protocol):
    """A sharded model, as a `ForwardContext` sees it."""

    comm: Communicator

    def store_writes(self, attempt: Attempt) -> bool:
        """Keep what the function wrote to gathered weights. Gives whether a probe found any."""

    def unshared(self, value: Any) -> Any:
        """`value`, with copies in place of the tensors whose memory `release` frees."""

    def release(self) -> None:
        """Free what is gathered."""


class ModelRegistry:
    """The process's models.

    Attributes:
        has_bitwise: whether a bitwise engine was ever built. Its results may depend on any sharded
            model or tensor, so from then on all of them round as whole ones do.
        in_pipeline: whether a pipeline's step is under way, with each stage at another microbatch.
    """

    def __init__(self) -> None:
        self.has_bitwise = False
        self.in_pipeline = False
        self.models: WeakSet[nn.Module] = WeakSet()
        self.current: ForwardContext | None = None
        # It decides whether messages are sent, and models die at different times on different
        # ranks. So it only grows.
        self._sharded_over: set[frozenset[int]] = set()

    @property
    def has_sharded(self) -> bool:
        """On this rank. Others may have none."""
        return bool(self._sharded_over)

    def add_sharded(self, comm: Communicator) -> None:
        if comm.size > 1:
            self._sharded_over.add(frozenset(comm.ranks))

    def covers(self, comm: Communicator) -> bool:
        """Whether one model is sharded over all of these ranks, which all of them then know."""
        return any(ranks.issuperset(comm.ranks) for ranks in self._sharded_over)

    def needs_lockstep(self, comm: Communicator) -> bool:
        """Whether any member has a sharded model. Every member calls it."""
        if self.covers(comm) or comm.recorder.groups.keys() <= {"world", "alone"}:
            return self.has_sharded
        return any(comm.all_gather(_ASKING, self.has_sharded))


def registry_of(comm: Communicator) -> ModelRegistry:
    return comm.context.attachment(ModelRegistry)


class GatherQueue:
    """Lets the ranks run a group's sharded models unequally often, as in generating text.

    Before an all-gather the ranks say which they need, and all take part in the highest of those.
    Later units have higher numbers, so a rank that is inside the model finishes its pass, and the
    next passes run side by side.
    """

    comm: Communicator

    def __init__(self) -> None:
        self._servers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._count = 0

    def add(self, server: Any) -> int:
        """Its `serve(event)` joins a gather that another rank needs. Gives its number."""
        self._count += 1
        self._servers[self._count] = server
        return self._count

    def wait_for(self, server: int, event: int) -> None:
        """Serve the others until it is this request's turn."""
        self._serve_above(server * _EVENTS + event)

    def drain(self) -> None:
        """Serve the others until none has a request left."""
        if self._count:
            self._serve_above(0)

    def _serve_above(self, mine: int) -> None:
        while True:
            with self.comm.agreed("predict with a sharded model", mine) as highest:
                pass
            if highest == mine:
                return
            self._servers[highest // _EVENTS].serve(highest % _EVENTS)


def queue_of(comm: Communicator) -> GatherQueue:
    queue = comm.context.attachment(GatherQueue, comm.name)
    queue.comm = comm
    return queue


class ForwardContext:
    """One call of a user's function. It is current inside `with`, and ends with `close`.

    Where some ranks of `comm` are idle (`uneven`), they wait to hear whether the function runs a
    sharded model. If it does, they get a dummy batch, so that they can join its collectives. Until
    then, a collective of the script's that needs one of the ranks in `idle` ends the job.

    Attributes:
        batch: `NO_BATCH` on an idle rank, unless it has received a dummy.
        queue: in `predict`, for the models that are sharded over the ranks that call it.
        sharded: the sharded models that the function has run.
        trace: a hash of the order in which their units ran, for the ranks to compare.
        outputs: of those units and of split experts, until the function's loss has been read.
        is_running: whether the function has yet to return.
        reads_shards: whether it has read a sharded weight from outside its unit.
    """

    def __init__(
        self,
        comm: Communicator,
        batch: Any,
        uneven: bool,
        queue: GatherQueue | None = None,
        *,
        idle: Collection[int] = (),
    ) -> None:
        self.comm = comm
        self.batch = batch
        self.is_idle = batch is NO_BATCH
        self.queue = queue
        self.sharded: list[Sharded] = []
        self.trace = 0
        self.outputs: list[tuple[Tensor]] = []  # Not bare, or a `LeakCheck` would find them.
        self.is_running = True
        self.reads_shards = False
        self._registry = registry_of(comm)
        self._outer = self._registry.current
        self._idle_ranks_wait = uneven
        self._idle = () if self.is_idle else idle
        self._buffers: SavedBuffers | None = None

    def __enter__(self) -> None:
        self._registry.current = self
        if self._idle:
            self.comm.recorder.collectives.set_idle(self._idle)

    def __exit__(self, *_: object) -> None:
        self._registry.current = self._outer
        self._refuse_collectives()

    def _refuse_collectives(self) -> None:
        """Where one blocks the host, the watchdog finds it first. Either way it tells all ranks."""
        if not self._idle:
            return
        recorder = self.comm.recorder
        try:
            if recorder.collectives.left_out():
                with recorder.reopened():
                    recorder.investigate()
        finally:
            recorder.collectives.set_idle(())

    def is_within(self, comm: Communicator) -> bool:
        return comm is self.comm or set(comm.ranks).issuperset(self.comm.ranks)

    def join(self, model: Sharded, *, on_all: bool) -> None:
        """A model calls it before its first collective. `on_all`: every rank must run it."""
        self.settle_idle_ranks("on all" if on_all else "on some")
        if model not in self.sharded:
            self.sharded.append(model)

    def settle_idle_ranks(self, runs: Literal["on all", "on some", "none"] | None) -> None:
        """Busy ranks say what sharded model they run, and idle ones None. It acts once."""
        if not self._idle_ranks_wait:
            return
        self._idle_ranks_wait = False
        answers = self.comm.all_gather(_ASKING, runs)
        running = [rank for rank, answer in enumerate(answers) if answer not in (None, "none")]
        if not running:
            return
        if "none" in answers and "on all" in answers:
            without = processes(rank for rank, answer in enumerate(answers) if answer == "none")
            raise OutOfStepError(
                f"{without} did not run a sharded model that others ran for their batches. "
                "Within one call, a sharded model must run equally often on all processes."
            )
        self._refuse_collectives()
        self._idle = ()
        # Not one of the rank's own earlier batches: a copy takes the same path through the model.
        dummy = broadcast_batch(self.comm, _ASKING, self.batch, running[0])
        if self.is_idle:
            self.batch = to_device(dummy, self.comm.device)
            self._buffers = SavedBuffers(self._registry.models)

    def run(self, forward: Callable[[Any], Any]) -> Any:
        """What it returns for the batch. An idle rank runs it only if it is sent a dummy batch."""
        if self.is_idle:
            self.settle_idle_ranks(None)
        with self:
            returned = None if self.batch is NO_BATCH else forward(self.batch)
            self.is_running = False
            self.settle_idle_ranks("none")  # Unless a sharded model has said otherwise.
            if self.queue is not None:
                self.queue.drain()
        return returned

    def note_output(self, value: Any) -> None:
        """Of a module whose backward pass has collectives."""
        if self.is_running and torch.is_grad_enabled():
            found = (one for one in operands_of(value) if isinstance(one, Tensor))
            self.outputs += [(one,) for one in found if one.requires_grad]

    def with_graph(self, loss: Any) -> Any:
        """A batch of weight 0 may return a constant, and its pass must still make those."""
        outputs, self.outputs = self.outputs, []
        if not (outputs and isinstance(loss, Tensor)) or loss.requires_grad:
            return loss
        return sum((one.flatten()[:0].sum().real for (one,) in outputs), loss.to(self.comm.device))

    def unshared(self, value: Any) -> Any:
        """For what outlives the call."""
        for model in self.sharded if value is not None else ():
            value = model.unshared(value)
        return value

    def store_writes(self, attempt: Attempt = "usual") -> bool:
        return sum(model.store_writes(attempt) for model in self.sharded) > 0

    def close(self) -> None:
        """Undo what a dummy batch did to buffers, and free what was gathered. It acts once."""
        buffers, sharded = self._buffers, self.sharded
        self.batch, self._buffers, self.sharded, self.outputs = NO_BATCH, None, [], []
        if buffers is not None:
            buffers.restore()
        for model in sharded:
            if self._outer is None or model not in self._outer.sharded:
                model.release()


def extend_trace(trace: int, event: object) -> int:
    return derive_seed(trace, event) >> 40
