"""Where the loops over prepared loaders stand, and what to do when one comes out uneven.

Here a global batch is one batch for each rank. With `even_batches=False`, some ranks have no part
in the last. Such a rank waits to hear whether the others make a collective call for it. If they do,
it runs the loop's body on a dummy batch that counts for nothing; if not, its loop just ends.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paceline.compat.utils import environment
from paceline.group import Communicator, Group, comm_of, init
from paceline.group.bootstrap.startup import started_world

_WORD = "the end of an uneven global batch"


@dataclass(frozen=True)
class BatchLayout:
    sizes: tuple[int, ...] | None = None  # Each process's number of samples, where known.
    keep: int | None = None  # After this many samples, in rank order, the rest are padding.
    repeats: tuple[int, ...] = ()  # The ranks whose whole batch is a repeat.
    dummies: bool = False  # Whether those get their batch only if they are needed.


class Loop:
    """One pass over a prepared loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.layout = BatchLayout()
        self.is_last = False
        self._others_wait = False
        self._calls_in_batch = True  # So that a first batch counts as following a busy one.
        self._calls_in_previous = True
        self._calls_ever = False

    def begin_batch(self, found: BatchLayout, is_last: bool) -> bool:
        """Whether this process runs the loop's body."""
        self.layout, self.is_last = found, is_last
        self._calls_in_previous, self._calls_in_batch = self._calls_in_batch, False
        if _loops[-1] is not self:
            _loops.remove(self)
            _loops.append(self)
        if not found.dummies or (self._calls_ever and not is_last):
            return True
        if world().rank in found.repeats:
            return self._exchange_word(None)
        self._others_wait = True
        return True

    def end_batch(self) -> None:
        if self._others_wait:
            self._exchange_word(False)

    def note_call(self) -> None:
        self._calls_in_batch = self._calls_ever = True
        self.fetch_idle()

    def fetch_idle(self) -> None:
        if self._others_wait:
            self._exchange_word(True)

    def idle_ranks(self) -> tuple[int, ...]:
        """Those on a dummy batch, provided that it can be told from their real ones."""
        if not self.layout.dummies:
            return ()
        if not self._calls_in_previous:
            warnings.warn(
                "even_batches=False: this loop handles several batches at a time, so the repeated "
                "batch that keeps the processes in step cannot be left out of its result. Drop "
                "the last batches, or gather and call backward once for every batch.",
                stacklevel=2,
            )
            return ()
        return self.layout.repeats

    def _exchange_word(self, needed: bool | None) -> bool:
        self._others_wait = False
        comm = comm_of(world())
        speaker = min(set(range(comm.size)) - set(self.layout.repeats))
        return bool(comm.broadcast(_WORD, needed, speaker))


_loops: list[Loop] = []


@contextlib.contextmanager
def looping(loader: Any) -> Iterator[Loop]:
    loop = Loop(loader)
    _loops.append(loop)
    try:
        yield loop
    except GeneratorExit:
        loop.end_batch()
        raise
    finally:
        _loops.remove(loop)


def current_loop() -> Loop | None:
    """The loop that last handed out a batch, of those still running."""
    return _loops[-1] if _loops else None


def idle_ranks() -> tuple[int, ...]:
    return _loops[-1].idle_ranks() if _loops else ()


def world() -> Group:
    return started_world() or init(device="cpu" if environment.flag("ACCELERATE_USE_CPU") else None)


def together() -> Communicator:
    """Comes before every call that all processes make, and fetches any that lack a batch."""
    for loop in _loops:
        loop.note_call()
    return comm_of(world())


def fetch_idle() -> Communicator:
    """`together` for traffic that says nothing about how the body of a loop treats its batch."""
    for loop in _loops:
        loop.fetch_idle()
    return comm_of(world())
