"""The folder of a run's checkpoints: what is in it, who may write to it, and what may go."""

import contextlib
import errno
import fcntl
import os
import re
import socket
import time
import warnings
import weakref
from collections.abc import Collection
from pathlib import Path

from paceline.checkpoint.storage import commit

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_LOCK = ".paceline.lock"
_VISIBLE_SECONDS = 10.0


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def saved_steps(folder: Path) -> dict[int, Path]:
    """Each checkpoint's step and where to read it, the newest first."""
    if not os.path.lexists(folder):
        return {}
    replaced = (target for target, kind, _ in commit.leftovers(folder) if kind == "replaced")
    steps = {_step_of(path) for path in (*folder.iterdir(), *replaced)}
    newest_first = sorted((step for step in steps if step is not None), reverse=True)
    return {step: commit.current(path_of(folder, step)) for step in newest_first}


def unfinished_steps(folder: Path) -> list[int]:
    found = commit.leftovers(folder) if folder.is_dir() else ()
    steps = {_step_of(target) for target, kind, _ in found if kind == "partial"}
    return sorted(step for step in steps if step is not None)


def tidy(folder: Path) -> None:
    """Clear up after killed saves. Only for the holder of the lock."""
    for target in {target for target, _, _ in commit.leftovers(folder)}:
        if _step_of(target) is not None:
            commit.tidy(target)


def prune(folder: Path, step: int, keep: int, damaged: Collection[int]) -> None:
    """Leave `keep` checkpoints up to `step`, not counting damaged ones, and any that are later."""
    steps = saved_steps(folder)
    kept = [other for other in steps if other == step or (other < step and other not in damaged)]
    for other, path in steps.items():
        if len(kept) >= keep and other < kept[keep - 1]:
            commit.remove(path)


def await_path(path: Path) -> None:
    """Return once this machine sees what the main process has made."""
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not os.path.lexists(path):
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"{socket.gethostname()} cannot see {path}, which the main process can. "
                "Checkpoints need a folder on a file system that all machines share."
            )
        for parent in reversed(path.parents[:3]):
            with contextlib.suppress(OSError):
                os.listdir(parent)  # Makes NFS forget that a name was missing.
        time.sleep(0.05)


class Lock:
    """This process's sole right to write to a folder, until it drops this object or ends.

    It is a POSIX record lock, which works over NFS and which a loader's forked workers do not
    inherit. Closing any descriptor of the file releases it, so a process must take it only once.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _LOCK
        self._descriptor = descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        close = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(descriptor, 200).decode(errors="replace").strip()
                close()
                raise RuntimeError(
                    f"Another job ({holder or 'just starting'}) is saving checkpoints to {folder}. "
                    "Give each job a folder of its own, or wait for that one to end."
                ) from None
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            warnings.warn(
                f"The file system of {folder} has no locks, so a second job that saves there "
                "would go unnoticed.",
                stacklevel=1,
            )
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def is_held(self) -> bool:
        """False once someone has deleted the folder, or put another in its place."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        return False


def _step_of(path: Path) -> int | None:
    found = _NAME.fullmatch(path.name)
    return int(found[1]) if found else None
