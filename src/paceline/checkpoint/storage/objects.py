"""Checkpoints in an object store, which has neither renames nor locks.

Each save writes under a name of its own, so no object is ever written twice. The manifest comes
last and is the commit. Of one step's saves, the highest with a manifest is the checkpoint.
"""

import errno
import secrets
from collections.abc import Mapping

from paceline.checkpoint.storage.base import Storage, Version, name_of, version_of
from paceline.checkpoint.storage.lease import Lease, Sighting, lease_folder, sighting
from paceline.checkpoint.storage.pinning import MANIFEST
from paceline.group import Communicator
from paceline.urls import Url, at_once


class ObjectStorage(Storage):
    folder: Url
    has_block_checksums = True

    def __init__(self, folder: Url) -> None:
        self.folder = folder
        self._lease: Lease | None = None
        self._sighting: Sighting | None = None
        self._is_tidy = False

    def check(self, is_main: bool) -> None:
        self.folder.check()
        if is_main:  # A killed job's lease can then run out while this one trains.
            self._sighting = sighting(self.folder)

    def saved_steps(self) -> dict[int, str]:
        whole, _ = self._survey()
        return {step: whole[step].name for step in reversed(whole)}

    def unfinished_steps(self) -> list[int]:
        whole, others = self._survey()
        begun = (one for one in others if one.step not in whole or one > whole[one.step])
        # Some stores go on listing a folder whose files have been removed.
        return sorted({one.step for one in begun if (self.folder / one.name).sizes()})

    def is_seen_by_all(self, comm: Communicator, what: str, name: str) -> bool:
        """A store has no caches to wait for. `publish` finds a process that uses another store."""
        return True

    def claim(self) -> None:
        lease = lease_folder(self.folder, self._sighting, self.fence)
        if lease is not self._lease or not self._is_tidy:
            self._lease = lease
            _, leftovers = self._survey()
            self._check_lease()  # Or they might be another job's save in progress.
            for leftover in leftovers:
                self.remove(leftover.name)
            self._is_tidy = True

    def begin(self, step: int) -> str:
        number = max((one.number for one in self._versions() if one.step == step), default=0) + 1
        return f"{name_of(step)}.{number}-{secrets.token_hex(4)}"

    def enter(self, name: str) -> Url:
        return self.folder / name

    def publish(self, name: str, step: int, sizes: Mapping[str, int], manifest: bytes) -> None:
        self._check_lease()
        found = (self.folder / name).sizes()
        for file in (file for file, size in sizes.items() if found.get(file) != size):
            words = "It was uploaded, but is not there. Every machine must use the same store"
            raise OSError(errno.EIO, words, str(self.folder / name / file))
        (self.folder / name / MANIFEST).create(manifest)
        try:
            self._check_lease()  # This process may have stood still since the first check.
        except RuntimeError:
            self.remove(name)
            raise
        for other in (one for one in self._versions() if one.step == step):
            if other.name == name:
                break
            self.remove(other.name)

    def discard(self, name: str) -> None:
        """The store may be away. And if the manifest did arrive, the checkpoint is whole."""
        self._is_tidy = False

    def remove(self, name: str) -> None:
        (self.folder / name / MANIFEST).unlink()
        (self.folder / name).remove_files()

    def _check_lease(self) -> None:
        if self._lease is None or not self._lease.is_held():
            raise RuntimeError(f"Another job has taken over {self.folder}.")

    def _versions(self) -> list[Version]:
        return sorted(filter(None, (version_of(one.name) for one in self.folder.iterdir())))

    def _survey(self) -> tuple[dict[int, Version], list[Version]]:
        """The checkpoints by rising step, and what is unfinished or has been replaced."""
        versions = self._versions()
        while True:
            are_whole = at_once(lambda one: (self.folder / one.name / MANIFEST).exists(), versions)
            # Another job may have saved a new one, and removed the only one that was listed.
            earlier, versions = versions, versions if all(are_whole) else self._versions()
            if earlier == versions:
                break
        whole = {one.step: one for one, it_is in zip(versions, are_whole, strict=True) if it_is}
        return whole, [one for one in versions if whole.get(one.step) != one]
