"""Reading a checkpoint while another job replaces or prunes it.

A reader holds the folder open, so it never sees the files of another that takes its name. It also
holds a shared lock on the manifest, which makes the saving job put off deleting the files.
"""

import contextlib
import errno
import fcntl
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path

MANIFEST = "manifest.json"


class Replaced(FileNotFoundError):
    """The folder has left its place."""


class PinnedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            raise Replaced(f"{path} has been removed.") from None
        held = contextlib.ExitStack()
        held.callback(os.close, self._folder)
        self._close = weakref.finalize(self, held.close)
        # A missing manifest is for its reader to report, and some file systems have no locks.
        with contextlib.suppress(OSError):
            manifest = held.enter_context(self.open(MANIFEST))
            fcntl.flock(manifest, fcntl.LOCK_SH | fcntl.LOCK_NB)
            held.callback(_unlock, manifest, os.getpid())
        if not self.is_in_place():
            self.close()
            raise Replaced(f"{path} has been removed.")

    def open(self, name: str) -> BufferedReader:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NONBLOCK, dir_fd=self._folder)  # It may be a pipe.

        return open(name, "rb", opener=opener)

    def expect(self, spans: Iterable[tuple[str, int, int]]) -> None:
        """The kernel reads ahead by itself."""

    def close(self) -> None:
        self._close()

    def is_in_place(self) -> bool:
        return names_open_file(self.path, self._folder)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[BufferedReader]:
        """`open`, with errors that give the whole path, and tell a removal from a fault."""
        try:
            with self.open(name) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise OSError(errno.EISDIR, "It is not a file")
                yield file
        except OSError as error:
            if not self.is_in_place():
                raise Replaced(
                    f"{self.path} was removed while it was being read. Try again, or read a copy."
                ) from None
            raise OSError(error.errno, error.strerror, str(self.path / name)) from None


def is_pinned(path: Path) -> bool:
    """Of a folder that has left its place. A reader that comes later sees that, and lets it go."""
    try:
        with open(path / MANIFEST, "r+b", buffering=0) as manifest:  # NFS wants this mode.
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def names_open_file(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False


def _unlock(file: BufferedReader, owner: int) -> None:
    """Closing alone would leave the lock with any process that was forked meanwhile."""
    if os.getpid() == owner:
        fcntl.flock(file, fcntl.LOCK_UN)
