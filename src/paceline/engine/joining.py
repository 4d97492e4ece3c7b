"""Running a user's function on a round of batches, in which some processes may have none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paceline.group import OutOfStepError
from paceline.group.communicator import Link
from paceline.group.monitor.diagnosis import processes
from paceline.model.buffers import buffers_restored
from paceline.parallel.backend import Backend
from paceline.parallel.registry import Visit
from paceline.tensors.nested import to_device

NO_BATCH: Any = object()
_ASKING = "a round in which some processes have no batch"


class Turn(NamedTuple):
    returned: Any
    real: bool  # False for a stand-in batch.
    sharded: bool  # Whether the function ran a sharded model.


@contextlib.contextmanager
def take_turn(
    backend: Backend, function: Callable[[Any], Any], batch: Any, uneven: bool
) -> Iterator[Turn | None]:
    """Call `function` on `batch`, or on a stand-in where the others need this process to.

    Gives None where this process may rest. Any backward pass belongs inside the block.
    """
    roster, link = backend.roster, backend.link
    asks = uneven and roster.has_sharded
    real = batch is not NO_BATCH
    if not real and (not asks or (batch := _ask(link, None, NO_BATCH)) is NO_BATCH):
        yield None
        return
    visit = Visit(backend, (lambda runs: _ask(link, runs, batch)) if asks and real else None)
    outer, roster.visit = roster.visit, visit

    def call() -> Any:
        with backend.autocast():
            return function(batch)

    try:
        with contextlib.nullcontext() if real else buffers_restored(roster.models):
            returned = backend.run(call)
            if visit.announce is not None:
                visit.announce(False)
            yield Turn(returned, real, bool(visit.sharded))
    finally:
        roster.visit = outer
        for model in visit.sharded:
            if outer is None or model not in outer.sharded:
                model.release()


def _ask(link: Link, runs_sharded: bool | None, batch: Any) -> Any:
    """Those with a batch say whether they run a sharded model. If so, the others get a copy."""
    answers = link.all_gather(_ASKING, runs_sharded)
    if True not in answers:
        return NO_BATCH
    if False in answers:
        without = processes(rank for rank, answer in enumerate(answers) if answer is False)
        raise OutOfStepError(
            f"{without} did not run a sharded model that others ran for their batches. "
            "Within one call, a sharded model must run equally often on all processes."
        )
    # Not one of its own earlier batches: a copy takes the same path through the model.
    return to_device(link.broadcast(_ASKING, batch, answers.index(True)), link.connection.device)
