"""The boundary between two steps, at which a run could be resumed: the end of the loop's body.

`Steps` sees only that it is asked for another step. This tells whether the body has ended then.
"""

import dis
from collections import deque
from collections.abc import Iterable
from types import FrameType
from typing import Protocol

from paceline.data.progress import Progress, Site

_MOST_AHEAD = 1024  # Steps that a script may have fetched.
_LOOPING = {dis.opmap["FOR_ITER"], dis.opmap["SEND"]}

_NO_WORK = "no engine worked on that step"
_AHEAD = "the script fetches steps ahead of its work on them"
_ELSEWHERE = "the script asks for steps in more than one place"
_OTHER_STEPS = "other Steps were under way. In `state` and in a zip, put the main loop's first"


class Watcher(Protocol):
    def step_ended(self, index: int, doubt: str | None, is_last: bool) -> None:
        """`doubt` says why this may not be the end of the body. It is the same on every rank."""

    def loop_left(self) -> None:
        """By an exception, or by a `break`."""


class Boundaries:
    """Of one loop over one `Steps`, whose body begins where it asks for its `first` step."""

    def __init__(self, progress: Progress, first: Site) -> None:
        self._progress = progress
        self._tokens: deque[object] = deque(maxlen=_MOST_AHEAD)
        self._first = self._last = first
        self._is_ahead = self._has_other_sites = False

    def doubt(self, site: Site, asker: FrameType, others: Iterable[Progress]) -> str | None:
        """Once for each step, as `asker` asks for the next at `site`."""
        progress, given = self._progress, self._progress.last_given
        if given is progress.token:
            self._is_ahead = False
        elif given is not None and any(given is token for token in self._tokens):
            self._is_ahead = True
        elif not self._tokens and not progress.has_work:
            # Where the engines get plain lists, this is the only sign.
            self._is_ahead = True
        self._tokens.append(progress.token)
        # Beside other sites, one that asks twice in a row is a loop within the body.
        self._has_other_sites |= site != self._first
        is_within = site != self._first or (self._has_other_sites and site == self._last)
        self._last = site
        if not progress.has_work:
            return _NO_WORK
        if self._is_ahead:
            return _AHEAD
        if is_within:
            return _ELSEWHERE
        for other in filter(Progress.is_in_body, others):
            is_inner = other.given_at > progress.given_at and other.has_work
            if not (is_inner and asker.f_code.co_code[asker.f_lasti] in _LOOPING):
                return _OTHER_STEPS
        return None
