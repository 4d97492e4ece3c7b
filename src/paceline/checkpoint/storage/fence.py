"""Which of one job's writers may write: the latest, and only while its launcher agrees.

A frozen machine keeps its lock, and may wake in the middle of a save. So the lock names its
holder's job and turn, a later turn of that job takes it over, and each writer asks to commit.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from paceline.group import membership
from paceline.group.context import DistributedContext

_LABEL = re.compile(rb'^job ("[^\n]*") round (\d+) turn (\d+)$', re.MULTILINE)


@dataclass(frozen=True)
class Fence:
    """Without a `job`, a writer takes nothing over.

    Attributes:
        turn: 1 for the survivors of a round, who come after its rank 0 and before the next round.
    """

    job: str = ""
    round: int = 0
    turn: int = 0
    may_write: Callable[[], bool] = lambda: True

    @classmethod
    def of(cls, context: DistributedContext) -> "Fence":
        told = membership.current()
        if told is None or not told.job:
            return cls(context.start_id)
        return cls(told.job, told.round, may_write=told.may_write)

    @property
    def label(self) -> str:
        """A line for the lock."""
        return f"job {json.dumps(self.job)} round {self.round} turn {self.turn}\n"

    def for_survivors(self) -> "Fence":
        return replace(self, turn=1)

    def supersedes(self, lock: bytes) -> bool:
        """Whether a lock with these contents is held by an earlier writer of this job."""
        found = _LABEL.search(lock)
        if not self.job or found is None or found[1].decode() != json.dumps(self.job):
            return False
        return (int(found[2]), int(found[3])) < (self.round, self.turn)

    def check(self) -> None:
        if not self.may_write():
            raise RuntimeError(
                "This machine has been dropped from the job or cannot reach it, so it must not "
                "write beside the others."
            )


NO_FENCE = Fence()
