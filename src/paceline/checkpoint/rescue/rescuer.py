"""When to mark the state, and when to save a mark.

Each step's end is marked (`marks.py`). After a failure the survivors compare their marks
(`roll_call.py`), and save the newest that they hold whole (`saving.py`).
"""

import contextlib
import itertools
import logging
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Protocol

import torch.distributed as dist

from paceline.checkpoint.objects import Moment
from paceline.checkpoint.rescue.deposits import Deposits
from paceline.checkpoint.rescue.growth import Growth
from paceline.checkpoint.rescue.marks import Mark
from paceline.checkpoint.rescue.obstacles import obstacles
from paceline.checkpoint.rescue.roll_call import Meeting
from paceline.checkpoint.rescue.saving import ERRORS, NotSaved, Rescue
from paceline.checkpoint.rescue.settling import Settling
from paceline.checkpoint.staging import StagingBuffers, Survey
from paceline.checkpoint.storage import Storage
from paceline.group import Communicator, OutOfStepError, membership
from paceline.group.context import DistributedContext
from paceline.group.exiting import before_exit
from paceline.group.late_checks import user_level
from paceline.group.stop_polls import StopPolls
from paceline.group.transport import is_transport_error

logger = logging.getLogger("paceline")

_MARKS = 6  # At most. A host may be ahead of its device, and a step may have two.
_DOUBTS_TO_WARN = 10
_SETTLING_SECONDS = 2.0
_LOST = "The launcher has reported a lost process, or is ending the job."


class Saver(Protocol):
    """The part of `Checkpoints` that a rescue needs."""

    _comm: Communicator
    _objects: dict[str, Any]
    _storage: Storage
    _buffers: StagingBuffers

    def save(self, step: int) -> None: ...
    def wait(self) -> None: ...
    def _open_folder(self, step: int) -> None: ...
    def _survey(self, trees: Any, random: Any, left_out: Any, *, is_main: bool) -> Survey: ...
    def _prune(self, step: int) -> None: ...


class Rescuer:
    """Every rank builds it. The first `Steps` in the state keeps it alive, and calls it."""

    def __init__(self, saver: Saver) -> None:
        self._saver, self._comm, self._objects = saver, saver._comm, saver._objects
        self._context = context = self._comm.context
        self._steps = _main_steps(self._comm, self._objects)
        earlier = self._steps._watch(self, self._objects)
        if earlier is not None and earlier.folder != self.folder:
            self._steps._watch(earlier, earlier._objects)
            raise ValueError(
                f"save_on_failure=True, but these Steps are saved on failure to {earlier.folder} "
                "already. Pass it only to the Checkpoints that a restart loads."
            )
        if earlier is not None:
            earlier._is_over = True
        self._membership = membership.current()
        number = next(context.attachment(itertools.count, "rescuers"))
        self._open_store = partial(_store, context, f"rescue {number}")
        self._marks: deque[Mark] = deque(maxlen=_MARKS)
        self._serial = 0
        self._saved = 0  # The serial of the last mark that an ordinary save has stored.
        self._doubt: str | None = None
        self._doubts = 0  # How many steps in a row have ended with one.
        self._is_over = not context.launched  # Then there is nobody to lose.
        self._has_begun = False
        self._growth = Growth(self._open_store, self._comm.size)
        self._passed_over: TracebackType | None = None  # The failure's, in a poll for a stop.
        self._stopped: int | None = None  # The last mark before this rank asked to stop.
        # Paceline's own objects mark what differs.
        self._shared = [
            name for name, obj in self._objects.items() if not hasattr(obj, "_plan_load")
        ]
        if self._is_over:
            return
        # Connecting may take seconds, in which the first steps could not be saved.
        self._deposits = Deposits(self._open_store(), context.recorder, self._shared)
        weakref.finalize(self, self._deposits.close).atexit = False
        self._settling = Settling(context.device, context.recorder, partial(_has_loss, context))
        weakref.finalize(self, self._settling.close).atexit = False
        if self._membership is not None:
            self._membership.expect_rescue()
        before_exit(partial(_at_exit, weakref.ref(self)))

    @property
    def folder(self) -> object:
        return self._saver._storage.folder

    def step_ended(self, index: int, doubt: str | None, is_last: bool) -> None:
        self._doubt = doubt
        if doubt is None:
            self._mark(index, at_step_end=True)
        if self._is_told_of_loss():
            self._give_up()
        self._context.recorder.check()
        if doubt is not None:
            self._note_doubt(doubt)
            return
        self._doubts = 0
        if not self._has_begun:
            self._begin(index)
        told = self._membership
        if told is not None and self._growth.is_due(told.is_growing) and not is_last:
            self._saver.save(index)
            self._saver.wait()
            self._is_over = True
            told.leave()

    def loop_left(self) -> None:
        if self._context.recorder.told.is_set():
            self._rescue()

    def mark(self, step: int) -> Callable[[], None]:
        """A point that the script can resume from. Call the result once a save has stored it."""
        index = self._steps._step_under_way()
        if index is not None and abs(step - index) > 1:
            raise ValueError(
                f"step={step}, but the loop is at step {index}. A save on failure is numbered by "
                "the step's index, and load() takes the highest number. Pass step.index."
            )
        self._mark(step, at_step_end=False)
        return partial(setattr, self, "_saved", self._serial)

    def forget(self) -> None:
        """After a load, which the earlier marks would undo."""
        self._marks.clear()
        self._doubt = None

    @contextlib.contextmanager
    def on_failure(self) -> Iterator[None]:
        """Put around a save. Its background write may be the first to miss a process."""
        try:
            yield
        except Exception as error:
            if self._context.recorder.failure is not None or _is_for_a_loss(error):
                self._rescue()
            raise

    def at_exit(self) -> None:
        """The failure came outside the loop, or something kept the loop's iterator alive."""
        crash = getattr(sys, "last_value", None)
        follows_loss = self._is_told_of_loss() if crash is None else _is_for_a_loss(crash)
        if self._context.recorder.failure is not None or follows_loss:
            self._rescue()
        elif crash is not None:  # This is the process that the others will miss.
            self._deposits.catch_up()

    def _poll_for_stop(self, poll: Callable[[], bool], has_asked: bool) -> bool:
        """A loss is put off until the step has ended, which may be a few lines further on."""
        recorder = self._context.recorder
        if self._is_over or recorder.told.is_set() or self._steps._step_under_way() is None:
            return poll()
        settled = self._settling.here()
        try:
            return poll()
        except OutOfStepError as error:
            if has_asked:
                self._stopped = self._serial
            is_loss = error is recorder.failure and _has_loss(self._context)
            if has_asked or not (is_loss and settled.is_set()):
                raise
            self._passed_over = error.__traceback__
            return False

    def _mark(self, step: int, *, at_step_end: bool) -> None:
        self._serial += 1
        if self._is_over:
            return
        recorder, settle = self._context.recorder, self._settling.here
        if recorder.told.is_set() and recorder.failure is not None:
            # A script that has caught the job's failure has left out a part of its work.
            if self._passed_over is None or recorder.failure.__traceback__ is not self._passed_over:
                return
            settle = _settled_already
        moment = Moment(self._objects, for_mark=True, at_step_end=at_step_end)
        mark = Mark(self._serial, step, moment, self._objects, self._context, settle)
        self._marks.append(mark)
        # An old mark may keep tensors alive that the run has replaced.
        while len(self._marks) > 2 and self._marks[1].settled.is_set():
            self._marks.popleft()
        self._deposits.add(mark)
        self._context.attachment(StopPolls).guard = weakref.WeakMethod(self._poll_for_stop)

    def _begin(self, step: int) -> None:
        """Say now, and not after a failure, what would keep the survivors from saving."""
        self._has_begun = True
        moment = Moment(self._objects, for_mark=True, at_step_end=True)
        survey = self._saver._survey(moment.trees, {}, {}, is_main=False)
        self._saver.wait()  # Claiming the folder clears away what an unfinished save has written.
        self._saver._open_folder(step)
        for notice in obstacles(self._comm, survey, self._shared):
            warnings.warn(f"save_on_failure=True, but {notice}", stacklevel=user_level())

    def _note_doubt(self, doubt: str) -> None:
        self._doubts += 1
        if self._doubts == _DOUBTS_TO_WARN and self._comm.rank == 0:
            warnings.warn(
                f"save_on_failure=True, but the last {_DOUBTS_TO_WARN} steps could not have been "
                f"saved, since {doubt}. Nor can the job take in another machine. Use one "
                "`for step in steps` loop, and do each step's work in its body.",
                stacklevel=user_level(),
            )

    def _is_told_of_loss(self) -> bool:
        return self._membership is not None and self._membership.loss

    def _give_up(self) -> None:
        """Raises the job's failure. Others may be waiting for this rank in their next step."""
        if self._context.recorder.failure is None:
            if self._marks:
                self._marks[-1].settled.wait(_SETTLING_SECONDS)
            self._context.give_up(_LOST)
        if self._context.recorder.failure is None:  # A lone process has no watchdog to do it.
            self._context.recorder.fail(OutOfStepError(_LOST), interrupt=False)
        self._context.recorder.check()

    def _rescue(self) -> None:
        if self._is_over:
            return
        self._is_over = True
        with contextlib.suppress(*ERRORS):  # Once it has been raised, it interrupts nothing.
            self._give_up()
        try:
            if news := self._save_a_mark():
                logger.warning(f"The job has failed. {news}")
        except (NotSaved, *ERRORS) as error:
            doubt = f" The last step's end was not marked, since {self._doubt}." * bool(self._doubt)
            logger.warning(
                f"The job has failed, and nothing was saved to {self.folder}: "
                f"{str(error).removesuffix('.')}.{doubt} "
                "A restart resumes from the last checkpoint."
            )

    def _save_a_mark(self) -> str | None:
        saver, context = self._saver, self._context
        with contextlib.suppress(*ERRORS):  # Its error is logged, and its buffers are needed.
            saver.wait()
        saver._storage.fence = saver._storage.fence.for_survivors()
        meeting = Meeting(self._open_store, context.rank, context.size, lambda: context.lost)
        rescue = Rescue(
            meeting,
            {mark.serial: mark for mark in self._marks},
            self._deposits,
            saver._storage,
            saver._buffers,
            lambda mark: saver._survey(mark.trees, mark.own[0].value, {}, is_main=True),
            saver._prune,
            context.timeout,
        )
        offers = list(map(rescue.offer, self._marks))
        verdict = meeting.roll_call(offers, self._saved, self._stopped)
        return rescue.carry_out(verdict)


def _main_steps(comm: Communicator, objects: Mapping[str, Any]) -> Any:
    if comm.size < comm.context.size:
        raise ValueError(
            f"save_on_failure=True, but the group has {comm.size} of the job's "
            f"{comm.context.size} processes. Pass the group that paceline.init() returned."
        )
    loops = [obj for obj in objects.values() if hasattr(obj, "_watch")]
    if not loops or not any(hasattr(obj, "_bulk") for obj in objects.values()):
        raise ValueError(
            f"save_on_failure=True needs an Engine and its Steps, to know where a step ends, but "
            f"state holds {list(objects)}. Pass both, as in {{'engine': engine, 'steps': steps}}."
        )
    return loops[0]


def _store(context: DistributedContext, prefix: str) -> dist.Store:
    """Without a launcher there is only rank 0's."""
    told, own = membership.current(), context.store
    store = own.clone() if told is None else told.survivors_store()  # type: ignore[union-attr]
    return dist.PrefixStore(prefix, store)


def _settled_already() -> threading.Event:
    (settled := threading.Event()).set()
    return settled


def _is_for_a_loss(error: BaseException | None) -> bool:
    return error is not None and (is_transport_error(error) or _is_for_a_loss(error.__cause__))


def _has_loss(context: DistributedContext) -> bool:
    return bool(context.lost) or ((told := membership.current()) is not None and told.loss)


def _at_exit(weak: "weakref.ref[Rescuer]") -> list[BaseException]:
    if (rescuer := weak()) is not None:
        rescuer.at_exit()
    return []
