"""How far the loop's body has got with a step, so that a save knows whether to give it again.

Nothing tells what the rest of the body would do. But the engines' calls in earlier steps show where
in the script the work is, and a save either stands before such a place or after it.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

from paceline.group import Communicator
from paceline.tensors.rng import global_rng_state

Site = tuple[tuple[int, int], ...]  # A call's stack, outermost first: each code's id, and line.
_TOP: Site = ()

SAVE_AT_THE_END = "Save at the end of the loop's body, after every engine.step()."


class Saved(NamedTuple):
    """What `_plan_save` returns to Checkpoints."""

    state: dict[str, Any]
    position: object  # It must be the same on every rank.
    notice: str | None = None
    random: dict[str, Any] | None = None  # For the global generators, in place of their own.


def has_others(objects: Mapping[str, Any]) -> bool:
    """Whether a save holds more than engines and `Steps`."""
    return not all(hasattr(one, "_plan_save") for one in objects.values())


def call_site() -> Site:
    frame: FrameType | None = sys._getframe(1)
    places = []
    while frame is not None:
        places.append((id(frame.f_code), frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(reversed(places))


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """The plain numbers of an optimizer's group, such as its learning rate."""
    return {name: value for name, value in group.items() if isinstance(value, float | tuple)}


def _comes_after(site: Site, other: Site) -> bool:
    for (code, line), (other_code, other_line) in zip(site, other, strict=False):
        if (code, line) != (other_code, other_line):
            return code == other_code and line > other_line
    return False


class Loops:
    """The process's `Steps`. An engine tells them all, since its batches may come from any."""

    def __init__(self) -> None:
        self.all: WeakSet[Progress] = WeakSet()
        self.optimizers: WeakSet[Any] = WeakSet()
        self.clock = itertools.count()

    def inside_steps(self) -> list["Progress"]:
        return [progress for progress in self.all if progress.step is not None]


class Progress:
    """Of one `Steps`.

    Attributes:
        step: the index of the step that is out, until the loop asks for the next.
        repeats: whether the run had begun that step before it was saved and resumed.
        random: the global generators' state as the step was given.
        work: each engine's own notes on the step.
        settings: each optimizer's groups, as the step was given.
        lags: whether the engines were last given the step before, as under prefetching.
        last_given: the token of the last step that an engine was given since then, from any Steps.
    """

    def __init__(self, comm: Communicator) -> None:
        self._device = comm.device
        self._loops = comm.context.attachment(Loops)
        self._loops.all.add(self)
        self.step: int | None = None
        self._tokens: tuple[object, object] = None, None
        self.begin_loop()

    def begin_loop(self) -> None:
        self._followers: defaultdict[Site, set[Site]] = defaultdict(set)
        self._endings: set[Site] = set()
        self._has_seen_update = False

    def give(self, step: int, repeats: bool, token: object) -> None:
        """`token` is the step's own."""
        self._tokens, self.lags = (token, self._tokens[0]), False
        self.last_given: object = None
        self.settings = {
            optimizer: [settings_of(group) for group in optimizer.param_groups]
            for optimizer in self._loops.optimizers
        }
        self.step, self.repeats, self.given_at = step, repeats, next(self._loops.clock)
        self.random = global_rng_state(self._device)
        self.work: dict[object, Any] = {}
        self._last = _TOP
        self._updated = self._is_left = self._saved_as_done = False
        self._left_at: Site | None = None
        self._exception = id(sys.exception())

    def finish(self) -> None:
        if self.step is not None:
            self._endings.add(self._last)
        self.step = None

    def leave(self, site: Site, asked_at: Site) -> None:
        """The loop has let go of its iterator, at the line of a `break` or of an exception."""
        has_run = bool(self._followers[_TOP] or self._endings)
        if site == asked_at and has_run:  # At the `for` itself: an `islice` or a `zip` has ended.
            self.finish()
        else:
            self._is_left, self._left_at = True, site

    def is_in_body(self) -> bool:
        return self.step is not None and not self._is_left

    @property
    def token(self) -> object:
        return self._tokens[0]

    @property
    def has_work(self) -> bool:
        """Whether an engine has finished a call since the step was given."""
        return self._last != _TOP

    def note_step(self, token: object) -> None:
        """An engine is given a step, of these `Steps` or of others."""
        self.last_given = token
        if token is self._tokens[0] or (token is self._tokens[1] and self._last == _TOP):
            self.lags = token is self._tokens[1]

    def note(self, site: Site, *, updates: bool) -> None:
        """An engine's call has finished."""
        if not self._is_left:
            self._followers[self._last].add(site)
        self._last, self._left_at = site, None
        self._updated |= updates
        self._has_seen_update |= updates

    def is_unfinished(self, *, pending: bool, has_others: bool) -> bool:
        """At a save: whether to give the step again.

        Args:
            pending: whether a gradient awaits its use.
            has_others: whether the save holds objects that a repeated step might change twice.
        """
        if self.step is None or self._updated:
            return False
        if self._last == _TOP:
            is_first = not (self._followers[_TOP] or _TOP in self._endings)
            return not has_others or is_first or self._precedes_work()
        return self._precedes_work() or (pending and not self._has_seen_update)

    def note_save_as_done(self, *, has_engine: bool) -> str | None:
        """Gives a warning, where more work may follow."""
        if self.step is None:
            return None
        if self.lags or (
            self._updated and self._last not in self._endings and self._precedes_work()
        ):
            return self._cut_short()
        if has_engine and self._last == _TOP:
            return (
                f"No engine has worked on step {self.step}, and a run that resumes from this save "
                f"goes on with the next step. If that work was yet to come: {SAVE_AT_THE_END}"
            )
        self._saved_as_done = not self._is_left
        return None

    def take_missed_by_save(self) -> str | None:
        """For an engine that works on this step: a warning, where a save took it for done."""
        missed, self._saved_as_done = self._saved_as_done and not self._is_left, False
        return self._cut_short() if missed else None

    def _precedes_work(self) -> bool:
        """A handler stands after the work that its exception has cut short."""
        is_handling = id(sys.exception()) not in (self._exception, id(None))
        here = self._left_at or (_TOP if is_handling else call_site())
        return not all(_comes_after(here, site) for site in self._followers[self._last])

    def _cut_short(self) -> str:
        return (
            f"A checkpoint was saved part-way through the work on step {self.step}. A run that "
            f"resumes from it goes on with the next step, and lacks the rest. {SAVE_AT_THE_END}"
        )
