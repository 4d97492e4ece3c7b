"""A rendezvous in a shared folder.

Each key is a folder of numbered versions. A hard link publishes the next one whole, and fails if
another machine was first. torch's file store locks its file instead, and so stops every machine
when one freezes at the wrong moment.
"""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from paceline.group.bootstrap.cluster import SECRET_VARIABLE, SHORTEST_SECRET
from paceline.launching.elastic.place import Place
from paceline.launching.messages import LaunchError

_KEPT_VERSIONS = 32
_LARGE_BYTES = 1 << 14
_OWNER_ONLY = 0o600


class FolderPlace(Place):
    def __init__(self, folder: str) -> None:
        self._root = Path(folder).expanduser().absolute()
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            _create(probe := self._root / f".probe-{secrets.token_hex(8)}", b"")
            probe.unlink()
        except OSError as error:
            raise LaunchError(
                f"The rendezvous folder {self._root} cannot be used: {error.strerror}. Give a "
                "folder that you may write to, on a file system with hard links, or use etcd."
            ) from None

    def secret(self) -> bytes:
        """The first launcher to ask makes it."""
        path = self._root / "secret"
        fix = f"Delete the folder while no job uses it, or set {SECRET_VARIABLE}."
        try:
            _create(path, secrets.token_hex(32).encode() + b"\n")
            os.listdir(self._root)  # NFS may still remember that there was no such file.
            with open(path, "rb") as file:
                status, secret = os.fstat(file.fileno()), file.read().strip()
        except OSError as error:
            raise LaunchError(
                f"This launcher was turned away, since it cannot read the job's secret in {path}: "
                f"{error.strerror}. Run it as the job's owner, or give it a folder of its own."
            ) from None
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise LaunchError(
                f"{path} has mode {status.st_mode & 0o777:o} and owner {status.st_uid}, so it is "
                f"no secret. It must have mode 600 and owner {os.geteuid()}. {fix}"
            )
        if len(secret) < SHORTEST_SECRET:
            raise LaunchError(f"{path} has fewer than {SHORTEST_SECRET} characters. {fix}")
        return secret

    def read(self, key: str) -> tuple[bytes, int]:
        folder, tried = self._folder(key), 0
        while (version := _newest(folder)) != tried:
            with contextlib.suppress(FileNotFoundError):
                if value := (folder / str(version)).read_bytes():
                    return value, version
            tried = version  # It was replaced meanwhile, unless it is damaged.
        return b"", version

    def replace(self, key: str, value: bytes, version: int) -> bool:
        folder = self._folder(key)
        if not version:
            folder.mkdir(parents=True, exist_ok=True)
        if _newest(folder) != version or not _create(folder / str(version + 1), value):
            return False
        # After a freeze just above, the name may have been free only because it was pruned.
        if _newest(folder) > version + _KEPT_VERSIONS:
            raise TimeoutError(f"{folder} changed too often during a write")
        (folder / str(version + 1 - _KEPT_VERSIONS)).unlink(missing_ok=True)
        if version and len(value) > _LARGE_BYTES:  # Only the old version's name is still needed.
            _draft(folder, b"").replace(folder / str(version))
        return True

    def remove(self, key: str) -> None:
        shutil.rmtree(self._folder(key), ignore_errors=True)

    def _folder(self, key: str) -> Path:
        return self._root / "keys" / key


def _newest(folder: Path) -> int:
    try:
        return max(map(int, filter(str.isdecimal, os.listdir(folder))), default=0)
    except FileNotFoundError:
        return 0


def _create(path: Path, value: bytes) -> bool:
    """False if it exists."""
    draft = _draft(path.parent, value)
    try:
        os.link(draft, path)
    except FileExistsError:
        return draft.stat().st_nlink > 1  # NFS repeats a request whose answer was lost.
    else:
        return True
    finally:
        draft.unlink(missing_ok=True)


def _draft(folder: Path, value: bytes) -> Path:
    path = folder / f".draft-{secrets.token_hex(8)}"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY), "wb") as file:
        file.write(value)
    return path
