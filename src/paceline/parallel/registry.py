"""What one engine's function may do to other engines' models, as a GAN's or a student's does.

Engines share no settings and no state. But a sharded model needs every rank, whichever engine's
function runs it. So each call of a user's function has a `ForwardContext`, which the sharded models
find here, and join before their first collective.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import nn

from paceline.group import Communicator, OutOfStepError
from paceline.group.monitor.diagnosis import processes
from paceline.model.buffers import SavedBuffers
from paceline.tensors.device import to_device
from paceline.tensors.rng import derive_seed

NO_BATCH: Any = object()
_ASKING = "a microbatch that some processes lack"


class ModelRegistry:
    def __init__(self) -> None:
        self.models: WeakSet[nn.Module] = WeakSet()
        # It decides whether messages are sent, and models die at different times on different
        # ranks. So it never goes back to False.
        self.has_sharded = False
        self.current: ForwardContext | None = None


def registry_of(comm: Communicator) -> ModelRegistry:
    return comm.context.attachment(ModelRegistry)


class ForwardContext:
    """One call of a user's function. It is current inside `with`, and ends with `close`.

    Where some ranks of `comm` are idle (`uneven`), they wait to hear whether the function runs a
    sharded model. If it does, they get a dummy batch, so that they can join its collectives.

    Attributes:
        batch: `NO_BATCH` on an idle rank, unless it has received a dummy.
        releases: for each sharded model that the function has run, what frees its weights.
        trace: a hash of the order in which their units ran, for the ranks to compare.
    """

    def __init__(self, comm: Communicator, batch: Any, uneven: bool) -> None:
        self.batch = batch
        self.is_idle = batch is NO_BATCH
        self.releases: list[Callable[[], None]] = []
        self.trace = 0
        self._comm = comm
        self._registry = registry_of(comm)
        self._outer = self._registry.current
        self._idle_ranks_wait = uneven and self._registry.has_sharded
        self._buffers: SavedBuffers | None = None

    def __enter__(self) -> None:
        self._registry.current = self

    def __exit__(self, *_: object) -> None:
        self._registry.current = self._outer

    def join(self, release: Callable[[], None]) -> None:
        """A sharded model calls it before its first collective."""
        self.settle_idle_ranks(runs_sharded=True)
        if release not in self.releases:
            self.releases.append(release)

    def settle_idle_ranks(self, runs_sharded: bool | None) -> None:
        """Busy ranks say whether they run a sharded model, and idle ones None. It acts once."""
        if not self._idle_ranks_wait:
            return
        self._idle_ranks_wait = False
        answers = self._comm.all_gather(_ASKING, runs_sharded)
        if True not in answers:
            return
        if False in answers:
            without = processes(rank for rank, answer in enumerate(answers) if answer is False)
            raise OutOfStepError(
                f"{without} did not run a sharded model that others ran for their batches. "
                "Within one call, a sharded model must run equally often on all processes."
            )
        # Not one of the rank's own earlier batches: a copy takes the same path through the model.
        dummy = self._comm.broadcast(_ASKING, self.batch, answers.index(True))
        if self.is_idle:
            self.batch = to_device(dummy, self._comm.device)
            self._buffers = SavedBuffers(self._registry.models)

    def close(self) -> None:
        """Undo what a dummy batch did to buffers, and free what was gathered. It acts once."""
        buffers, sharded = self._buffers, self.releases
        self.batch, self._buffers, self.releases = NO_BATCH, None, []
        if buffers is not None:
            buffers.restore()
        for release in sharded:
            if self._outer is None or release not in self._outer.releases:
                release()


def extend_trace(trace: int, event: object) -> int:
    return derive_seed(trace, event) >> 40
