"""One job's sole right to write to a folder."""

import contextlib
import errno
import fcntl
import os
import secrets
import socket
import struct
import sys
import warnings
import weakref
from pathlib import Path

from paceline.checkpoint.storage.fence import NO_FENCE, Fence
from paceline.checkpoint.storage.pinning import names_open_file

_NAME = ".paceline.lock"
_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def lock_folder(folder: Path, fence: Fence = NO_FENCE) -> "Lock":
    """The one that this process has already, or a new one. It lasts while it is referred to."""
    if held := next((lock for lock in list(_held) if lock.is_of(folder)), None):
        return held
    try:
        return Lock(folder / _NAME, fence)
    except _Taken as taken:
        if not fence.supersedes(taken.contents):
            holder = taken.contents.decode(errors="replace").partition("\n")[0][:200]
            raise RuntimeError(
                f"Another job ({holder or 'just starting'}) is saving checkpoints to {folder}. "
                "Give each job a folder of its own, or wait for that one to end."
            ) from None
    # Nothing takes a lock from a frozen process, but its file can be replaced.
    lock = Lock(fresh := folder / f"{_NAME}.{secrets.token_hex(4)}", fence)
    os.rename(fresh, folder / _NAME)
    return lock


class _Taken(Exception):
    def __init__(self, contents: bytes) -> None:
        self.contents = contents


class Lock:
    """It belongs to the open file, so the job may read or copy that file without losing it."""

    def __init__(self, path: Path, fence: Fence) -> None:
        self._descriptor = descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._release = weakref.finalize(self, _release, descriptor)
        _held.add(self)
        try:
            _set(descriptor, locked=True)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL):
                contents = os.read(descriptor, 4096)
                _held.discard(self)
                self._release()
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                raise _Taken(contents) from None
            warnings.warn(
                f"The file system of {path.parent} has no locks, so a second job that saves there "
                "would go unnoticed.",
                stacklevel=1,
            )
        holder = f"process {os.getpid()} on {socket.gethostname()}\n{fence.label}"
        os.ftruncate(descriptor, 0)
        os.write(descriptor, holder.encode())
        os.fsync(descriptor)  # Or over NFS, only this machine would know who holds it.

    def is_of(self, folder: Path) -> bool:
        """False once someone has deleted the folder, or put another in its place."""
        return names_open_file(folder / _NAME, self._descriptor)

    def disown(self) -> None:
        if self._release.detach():
            os.close(self._descriptor)


def _set(descriptor: int, *, locked: bool) -> None:
    """Either kind works over NFS, and excludes the record lock that earlier versions take."""
    if sys.platform == "linux":
        whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK if locked else fcntl.F_UNLCK, 0, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


def _release(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # A child that was forked just now may still share it.
        _set(descriptor, locked=False)
    os.close(descriptor)


def _disown_all() -> None:
    """A loader's worker may outlive a job that was killed, and must not keep out its restart."""
    while _held:
        _held.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
