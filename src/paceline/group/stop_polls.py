"""Where `Stop` and a save on failure meet, since neither part may import the other."""

from collections.abc import Callable

Guard = Callable[[Callable[[], bool], bool], bool]


class StopPolls:
    """A poll finds out whether any rank has asked to stop. A `guard` may answer one that fails."""

    def __init__(self) -> None:
        self.guard: Callable[[], Guard | None] = lambda: None  # A weak reference.

    def run(self, poll: Callable[[], bool], has_asked: bool) -> bool:
        return poll() if (guard := self.guard()) is None else guard(poll, has_asked)
