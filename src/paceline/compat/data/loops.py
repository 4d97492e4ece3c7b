"""Where the loops over prepared loaders stand, and what to do when one comes out uneven.

Here a global batch is one batch for each rank. With `even_batches=False` or `exact`, some ranks
have no part in the last. Such a rank waits to hear whether the others make a collective call for
it. If they do, it runs the loop's body on a dummy batch that counts for nothing; if not, its loop
just ends.
"""

import contextlib
import itertools
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from paceline.compat.utils import environment
from paceline.compat.utils.structures import tensors_in
from paceline.group import Communicator, Group, comm_of, init
from paceline.group.bootstrap.startup import started_world
from paceline.group.late_checks import user_level
from paceline.tensors.nested import refill

_WORD = "the end of an uneven global batch"
_LABELS = ("labels", "shift_labels")


@dataclass(frozen=True)
class BatchLayout:
    sizes: tuple[int, ...] | None = None  # Each process's number of samples, where known.
    keep: int | None = None  # After this many samples, in rank order, the rest are padding.
    repeats: tuple[int, ...] = ()  # The ranks whose whole batch is a repeat.
    dummies: bool = False  # Whether those get their batch only if they are needed.
    # Under `exact`: the seed of the epoch's draws, and how many of its batches came before.
    seed: int | None = None
    start: int = 0


@dataclass(eq=False)
class Turn:
    """One batch that a loop has given out. A script may take several before it runs the first.

    Attributes:
        has_graph: whether a model has run on it for a backward pass, with no update since.
        is_left: whether the script has gone on to other work, in which a dummy's rank counts again.
    """

    layout: BatchLayout
    is_last: bool = False
    has_run: bool = False
    has_graph: bool = False
    is_left: bool = False
    is_blank: bool = False  # Whether it is a dummy whose labels count no token.
    tensors: list[weakref.ref[Tensor]] = field(default_factory=list)

    def is_held(self) -> bool:
        """By the script. One that it has skipped is not."""
        return bool(self.tensors) and all(one() is not None for one in self.tensors)

    def is_among(self, inputs: set[int]) -> bool:
        return any(id(tensor) in inputs for one in self.tensors if (tensor := one()) is not None)


class Watcher(Protocol):
    def begin_turn(self, loop: "Loop") -> None: ...
    def end_loop(self, loop: "Loop") -> None: ...


class Loop:
    """One pass over a prepared loader.

    Attributes:
        width: how many neighbouring ranks get the same batch. A layout counts each such group once.
        turn: the one that the script is working on. It is the newest, unless `use` says otherwise.
        counts_itself: whether the script gathers something, such as its tokens, ahead of a step.
    """

    def __init__(
        self, loader: Any, width: int, drawing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.loader = loader
        self._drawing = drawing
        self._reads_ahead = self._trains = False
        self.width = width
        self.number = next(_numbers)
        self.turn = Turn(BatchLayout())
        self.counts_itself = False
        self._waiting: deque[Turn] = deque()  # Those that have not run, where that is tracked.
        self._is_tracked = False
        self._may_move_on = False
        self._others_wait = False
        self._calls_in_batch = True  # So that a first batch counts as following a busy one.
        self._calls_in_previous = True
        self._calls_ever = False

    @property
    def layout(self) -> BatchLayout:
        return self.turn.layout

    @property
    def is_last(self) -> bool:
        return self.turn.is_last

    @property
    def is_on_dummy(self) -> bool:
        return self.layout.dummies and world().rank // self.width in self.layout.repeats

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        with self._drawing():
            _loops.append(self)
            try:
                yield self
            except GeneratorExit:
                self.end_batch()
                raise
            finally:
                _loops.remove(self)
                for watcher in list(watchers):
                    watcher.end_loop(self)
        _ended[:] = [self] * (self._reads_ahead and bool(self._unrun()))

    def begin_batch(self, found: BatchLayout, is_last: bool) -> bool:
        """Whether this process runs the loop's body."""
        self.turn = Turn(found, is_last)
        self._calls_in_previous, self._calls_in_batch = self._calls_in_batch, False
        self.make_current()
        self._reads_ahead |= bool(_readers_ahead)
        is_needed = self._reads_ahead or self._trains or (self._calls_ever and not is_last)
        if not found.dummies or is_needed:
            return True
        if self.is_on_dummy:
            return self._exchange_word(None)
        self._others_wait = True
        return True

    def make_current(self) -> None:
        if _loops[-1] is not self:
            _loops.remove(self)
            _loops.append(self)
        for turn in (loop.turn for loop in _loops[:-1]):
            turn.is_left |= turn.has_run and not turn.has_graph

    def track(self, batch: Any) -> Any:
        """The batch to give out, for a loop that is to tell its batches apart later."""
        while self._waiting and not self._waiting[0].is_held():
            self._waiting.popleft()
        if self.is_on_dummy and self.counts_itself:
            blank = without_labels(batch)
            batch, self.turn.is_blank = blank, blank is not batch
        self.turn.tensors = list(map(weakref.ref, tensors_in(batch)))
        self._waiting.append(self.turn)
        self._may_move_on = True
        self.use(self.turn)
        return batch

    def use(self, turn: Turn) -> None:
        """A loop that has run out while the script held its batches runs again, until an update."""
        if self not in _loops:
            _revived.enter_context(self.running())
        self._reads_ahead |= turn is not self.turn
        self.turn, self._is_tracked = turn, True
        for watcher in list(watchers):
            watcher.begin_turn(self)

    def choose(self, inputs: Any = ()) -> Turn | None:
        """The turn that is about to run, if that is not the present one.

        It is the one whose tensors these are, or else the oldest.
        """
        waiting, present = self._unrun(), self.turn if self in _loops else None
        if not waiting or waiting == [present]:
            return None
        given = set(map(id, tensors_in(inputs)))
        named = (one for one in (self.turn, *waiting) if one.is_among(given))
        found = next(named, waiting[0] if self._may_move_on else present)
        return None if found is present else found

    def note_run(self, *, is_backward: bool) -> None:
        self.turn.has_run, self._may_move_on = True, is_backward
        self.turn.has_graph |= is_backward or torch.is_grad_enabled()
        self.turn.is_left = False
        self._trains |= is_backward and self.layout.seed is not None
        if self.turn in self._waiting:
            self._waiting.remove(self.turn)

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
        if not self.layout.dummies or self.turn.is_left:
            return ()
        if self._is_tracked and not self.turn.has_run and len(self._unrun()) > 1:
            if self.is_on_dummy and not self.turn.is_blank:
                _warn_of_counted_dummy("exact=True")
            return ()
        if not (self._is_tracked or self._calls_in_previous):
            _warn_of_counted_dummy("even_batches=False")
            return ()
        repeats, width = self.layout.repeats, self.width
        return tuple(rank for one in repeats for rank in range(one * width, (one + 1) * width))

    def _unrun(self) -> list[Turn]:
        self._waiting = deque(one for one in self._waiting if one.is_held())
        return list(self._waiting)

    def _exchange_word(self, needed: bool | None) -> bool:
        self._others_wait = False
        comm = comm_of(world())
        speaker = min(set(range(comm.size // self.width)) - set(self.layout.repeats))
        return bool(comm.broadcast(_WORD, needed, speaker * self.width))


def without_labels(batch: Any) -> Any:
    """A copy whose `labels` transformers' losses ignore, or else the batch itself."""
    names = [name for name in _LABELS if isinstance(batch, Mapping) and name in batch]
    blank = {n: torch.full_like(batch[n], -100) for n in names if isinstance(batch[n], Tensor)}
    return refill(batch, {**batch, **blank}) if blank else batch


def _warn_of_counted_dummy(setting: str) -> None:
    warnings.warn(
        f"{setting}: this loop handles several batches at a time, so the repeated batch that "
        "keeps the processes in step cannot be left out of its result. Gather and call backward "
        "once for every batch, or give the loader a number of batches that the processes divide.",
        stacklevel=user_level(),
    )


_loops: list[Loop] = []  # By when each last gave out a batch.
_ended: list[Loop] = []
_revived = contextlib.ExitStack()
_readers_ahead: list[None] = []
_numbers = itertools.count()
watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


@contextlib.contextmanager
def reading_ahead() -> Iterator[None]:
    """For a caller that takes several batches at once, so that no rank waits to be fetched."""
    _readers_ahead.append(None)
    try:
        yield
    finally:
        _readers_ahead.pop()


def note_update() -> None:
    _revived.close()
    for turn in (loop.turn for loop in _loops):
        turn.has_run, turn.has_graph = True, False


def leave_batches() -> None:
    """For work that is about none of them."""
    for loop in _loops:
        loop.turn.is_left = True


def loop_with_work(inputs: Any = ()) -> Loop | None:
    """That whose batch this is, or the current one, or one that has ended with batches to run."""
    given = set(map(id, tensors_in(inputs))) if len(_loops) > 1 else set()
    if owner := next((loop for loop in reversed(_loops) if loop.turn.is_among(given)), None):
        owner.make_current()
    return next(reversed(_loops or _ended), None)


def open_loops() -> list[Loop]:
    return list(_loops)


def current_loop() -> Loop | None:
    """The loop that last handed out a batch, of those still running."""
    return _loops[-1] if _loops else None


def newest_loop() -> Loop | None:
    """The one that began last. In Accelerate, its end is the one that ends a step."""
    return max(_loops, key=lambda loop: loop.number, default=None)


def idle_ranks() -> tuple[int, ...]:
    return _loops[-1].idle_ranks() if _loops else ()


def idle_in_any() -> set[int]:
    """For a loss, which may come from the batches of several loaders."""
    return {rank for loop in _loops for rank in loop.idle_ranks()}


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
