"""Writes that go on beside training, and that the process neither abandons nor forgets."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from paceline.checkpoint.storage.folder import Lock


class Write:
    def __init__(self, folder: Path, work: Callable[[], None], open_writes: list["Write"]) -> None:
        self.folder = folder
        self.error: BaseException | None = None
        self._open_writes = open_writes
        # The launcher lets a thread of this name finish before it ends a failed job.
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="paceline-checkpoint", daemon=False
        )
        self._done = threading.Event()
        open_writes.append(self)
        try:
            self._thread.start()
        except RuntimeError:  # No more threads are allowed.
            open_writes.remove(self)
            raise

    def join(self) -> None:
        # An interrupted `Thread.join` can mark a running thread as ended; an Event cannot.
        self._done.wait()
        self._thread.join()

    def finish(self) -> None:
        """Wait, and raise its failure if it has not been raised yet."""
        self.join()
        error, self.error = self.error, None
        if error is not None:
            self._open_writes.remove(self)
            raise error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 (raised again by `finish`)
            self.error = error
        else:
            self._open_writes.remove(self)
        finally:
            self._done.set()


class Background:
    """What all of a process's `Checkpoints` share: folders' locks, and unfinished writes."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Path, Lock] = WeakValueDictionary()
        self._writes: list[Write] = []  # Running, or failed without anyone having been told.
        self._pid = os.getpid()
        # The first runs before any atexit handler; the second is for hosts that only run those.
        threading._register_atexit(self._at_exit, True)  # type: ignore[attr-defined]
        atexit.register(self._at_exit, False)

    def lock(self, folder: Path) -> Lock:
        lock = self._locks.get(folder)
        if lock is None or not lock.is_held():
            self._locks[folder] = lock = Lock(folder)
        return lock

    def start(self, folder: Path, work: Callable[[], None]) -> Write:
        return Write(folder, work, self._writes)

    def join(self, folder: Path) -> None:
        """Wait for writes to `folder`, whichever object began them."""
        for write in list(self._writes):
            if write.folder == folder:
                write.join()

    def _at_exit(self, before_handlers: bool) -> None:
        if os.getpid() != self._pid:
            return
        for write in list(self._writes):
            write.join()
        errors = [write.error for write in self._writes if write.error is not None]
        self._writes.clear()
        # After a crash the status is not 0 anyway, and the crash's traceback should stay last.
        if errors and getattr(sys, "last_value", None) is None:
            for error in errors:
                traceback.print_exception(error)
            # An exception raised this late would leave the exit status at 0.
            try:
                if before_handlers:
                    atexit._run_exitfuncs()
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(1)
