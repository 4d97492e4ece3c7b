"""Checkpoints in a folder of a POSIX file system, where a rename is the commit."""

import os
from collections.abc import Mapping
from pathlib import Path

from paceline.checkpoint.storage import commit
from paceline.checkpoint.storage.base import Storage, name_of, version_of
from paceline.checkpoint.storage.lock import Lock, lock_folder
from paceline.checkpoint.storage.pinning import MANIFEST
from paceline.group import Communicator
from paceline.group.shared_files import await_on_all, await_path, refresh


class FolderStorage(Storage):
    folder: Path
    has_block_checksums = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock: Lock | None = None

    def check(self, is_main: bool) -> None:
        """The first save makes the folder."""

    def saved_steps(self) -> dict[int, str]:
        refresh(self.folder)  # The last start may have saved from another machine.
        try:  # Twice, since a listing may miss a name that another job is changing.
            paths = {*self.folder.iterdir(), *self.folder.iterdir()}
        except FileNotFoundError:
            return {}
        versions = sorted(filter(None, (version_of(commit.target_of(one).name) for one in paths)))
        # A copy from an object store has numbered names. What was saved here since then is newer.
        copied = (one for one in versions if one.number)
        steps = {
            one.step: one.name for one in copied if (self.folder / one.name / MANIFEST).exists()
        }
        for one in (one for one in versions if not one.number):
            steps[one.step] = commit.current(self.folder / one.name).name
        return dict(sorted(steps.items(), reverse=True))

    def unfinished_steps(self) -> list[int]:
        found = commit.leftovers(self.folder) if self.folder.is_dir() else ()
        begun = (version_of(target.name) for target, kind, _ in found if kind == "partial")
        return sorted({one.step for one in begun if one})

    def is_seen_by_all(self, comm: Communicator, what: str, name: str) -> bool:
        return await_on_all(comm, what, self.folder / name)

    def claim(self) -> None:
        refresh(self.folder)
        commit.make_folder(self.folder)
        self._lock = lock_folder(self.folder, self.fence)
        for target in {target for target, _, _ in commit.leftovers(self.folder)}:
            if version_of(target.name):
                commit.tidy(target)

    def begin(self, step: int) -> str:
        staging = commit.staging_path(self.folder / name_of(step))
        staging.mkdir()
        return staging.name

    def enter(self, name: str) -> Path:
        await_path(self.folder / name)
        return self.folder / name

    def publish(self, name: str, step: int, sizes: Mapping[str, int], manifest: bytes) -> None:
        with open(self.folder / name / MANIFEST, "xb") as file:
            file.write(manifest)
            file.flush()
            os.fsync(file.fileno())
        self._lock = lock_folder(self.folder, self.fence)  # Raises if it has been taken over.
        commit.publish(self.folder / name, self.folder / name_of(step))
        for copied in self.folder.glob(f"{name_of(step)}.*"):
            if version_of(copied.name):
                commit.remove(copied)

    def discard(self, name: str) -> None:
        commit.remove(self.folder / name)

    def remove(self, name: str) -> None:
        commit.remove(self.folder / name)
