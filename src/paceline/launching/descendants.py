"""Keeping hold of every process that a job starts, so that none is left behind.

The caller leads its own process group and blocks SIGTERM. On Linux it also adopts orphans, and so
finds even those that left the group.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TIDYING_SECONDS = 0.5
_DYING_SECONDS = 30.0


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_parent_ends(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def reap() -> Iterator[tuple[int, int]]:
    """The id and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def sweep(known: Collection[int], *, spare: int | None = None) -> None:
    """Kill the `known` children, and then every other descendant but `spare`."""
    for pid in known:
        os.kill(pid, signal.SIGKILL)
    # Loaders' workers end at this. Helpers that ignore it remove shared files and then exit.
    os.killpg(0, signal.SIGTERM)
    started, left = time.monotonic(), set(known)
    while (waited := time.monotonic() - started) < _DYING_SECONDS:
        left -= {pid for pid, _ in reap()}
        left |= _children() - {spare}
        if not left:
            return
        if waited > _TIDYING_SECONDS:
            for pid in left:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _children() -> set[int]:
    me, found = os.getpid(), set()
    with contextlib.suppress(FileNotFoundError):
        return set(map(int, Path(f"/proc/{me}/task/{me}/children").read_text().split()))
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == me:
                found.add(int(status.parent.name))
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
