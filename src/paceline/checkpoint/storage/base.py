"""What saving and loading need of the place that holds a run's checkpoints."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

from paceline.checkpoint.storage.fence import NO_FENCE
from paceline.group import Communicator
from paceline.urls import Location

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(?:\.([0-9]+)-[0-9a-f]{8})?")


class Version(NamedTuple):
    """One save of a step. An object store numbers them from 1; a plain `step-N` counts as 0."""

    step: int
    number: int
    name: str


def name_of(step: int) -> str:
    return f"step-{step:08}"


def version_of(name: str) -> Version | None:
    found = _NAME.fullmatch(name)
    return Version(int(found[1]), int(found[2] or 0), name) if found else None


class Storage(ABC):
    """It deals in the names of subfolders, since machines may see `folder` under other paths.

    A save is `claim` and `begin` on the main process, `enter` and the writing of files on all, and
    then `publish` or `discard` on the main one.
    """

    folder: Location
    has_block_checksums: bool  # Whether a load verifies as it reads, and not before.
    fence = NO_FENCE

    @abstractmethod
    def check(self, is_main: bool) -> None:
        """At the start of the script. Raises where nothing could be loaded or saved."""

    @abstractmethod
    def saved_steps(self) -> dict[int, str]:
        """Each checkpoint's step and name, the newest first."""

    @abstractmethod
    def unfinished_steps(self) -> list[int]: ...

    @abstractmethod
    def is_seen_by_all(self, comm: Communicator, what: str, name: str) -> bool:
        """Every process calls it. False if it has gone; raises if some cannot see it."""

    @abstractmethod
    def claim(self) -> None:
        """Become the only job that writes here, and clear up after killed saves."""

    @abstractmethod
    def begin(self, step: int) -> str:
        """A new name to write under, which no reader takes for a checkpoint."""

    @abstractmethod
    def enter(self, name: str) -> Location: ...

    @abstractmethod
    def publish(self, name: str, step: int, sizes: Mapping[str, int], manifest: bytes) -> None:
        """Make these files the checkpoint of `step`, in place of any earlier one."""

    @abstractmethod
    def discard(self, name: str) -> None:
        """After a failure. What cannot be removed now is left for the next `claim`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A checkpoint, without ever showing a part of it."""

    def claim_if_allowed(self) -> None:
        """Clearing up would remove what the job's other machines are writing."""
        self.fence.check()
        self.claim()

    def prune(self, step: int, keep: int, damaged: Collection[int]) -> None:
        """Leave `keep` checkpoints up to `step`, not counting damaged ones, and any later ones."""
        steps = self.saved_steps()
        self.fence.check()
        kept = [one for one in steps if one == step or (one < step and one not in damaged)]
        for other, name in steps.items():
            if len(kept) >= keep and other < kept[keep - 1]:
                self.remove(name)
