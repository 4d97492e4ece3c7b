"""Where checkpoints lie, and how one appears there whole or not at all."""

from pathlib import Path

from paceline.checkpoint.storage.base import Storage
from paceline.checkpoint.storage.folder import FolderStorage
from paceline.checkpoint.storage.objects import ObjectStorage
from paceline.urls import Location

__all__ = ["Storage", "storage_at"]


def storage_at(folder: Location) -> Storage:
    return FolderStorage(folder) if isinstance(folder, Path) else ObjectStorage(folder)
