"""A snapshot's way to the disk, in a thread that the process neither abandons nor forgets."""

import threading
from collections.abc import Callable

from paceline.checkpoint.agreement import on_main, together
from paceline.checkpoint.format.manifest import (
    STATE,
    Manifest,
    process_file,
    tensor_file,
    write_json,
)
from paceline.checkpoint.format.tensor_files import Contents, Written, write_tensors
from paceline.checkpoint.format.uploaded import block_checksums
from paceline.checkpoint.staging import Snapshot
from paceline.checkpoint.storage import Storage
from paceline.group import Communicator
from paceline.group.exiting import before_exit
from paceline.group.transport import is_transport_error
from paceline.urls import Location


def write_checkpoint(comm: Communicator, snapshot: Snapshot, step: int, storage: Storage) -> None:
    """Raises on every process where it fails on any."""
    what, begun = f"the writing of step {step}'s checkpoint", []

    def begin() -> str:
        storage.claim_if_allowed()
        begun.append(storage.begin(step))
        return begun[0]

    try:
        name = on_main(comm, what, begin)
        shares = together(
            comm, what, lambda: write_share(snapshot, storage, name, comm.rank, comm.rank == 0)
        )
        on_main(comm, what, lambda: commit_shares(storage, name, step, shares))
    except Exception as error:
        for name in begun:
            storage.discard(name)
        raise _explained(error, comm, step, storage.folder) from error


def _explained(error: Exception, comm: Communicator, step: int, folder: Location) -> Exception:
    where = f"saved to {folder}; earlier checkpoints are whole."
    if error is comm.recorder.failure:  # The job's, such as a write that outlasted the timeout.
        return type(error)(f"Step {step} may not have been {where} {error}")
    if is_transport_error(error):
        return RuntimeError(f"A process was lost, so step {step} may not have been {where}")
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"Step {step} was not {where} {error.strerror}", error.filename)
    return RuntimeError(f"Step {step} was not {where} {error}")


def write_share(
    snapshot: Snapshot, storage: Storage, name: str, rank: int, with_state: bool
) -> dict[str, Written]:
    partial, process = storage.enter(name), snapshot.process
    if storage.has_block_checksums:
        process = process | {"blocks": block_checksums(Contents(snapshot.tensors))}
    files = {tensor_file(rank): write_tensors(partial / tensor_file(rank), snapshot.tensors)}
    files[process_file(rank)] = write_json(partial / process_file(rank), process)
    if with_state:
        files[STATE] = write_json(partial / STATE, snapshot.state)
    return files


def commit_shares(storage: Storage, name: str, step: int, shares: list[dict[str, Written]]) -> None:
    """There is one for each rank."""
    files = {file: written for share in shares for file, written in share.items()}
    sizes = {file: written.size for file, written in files.items()}
    storage.fence.check()
    storage.publish(name, step, sizes, Manifest(step, len(shares), files).encoded())


class Write:
    def __init__(
        self, folder: Location, work: Callable[[], None], open_writes: list["Write"]
    ) -> None:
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
    """What all of a process's `Checkpoints` share: the unfinished writes."""

    def __init__(self) -> None:
        self._writes: list[Write] = []  # Running, or failed without anyone having been told.
        before_exit(self._finish)

    def start(self, folder: Location, work: Callable[[], None]) -> Write:
        return Write(folder, work, self._writes)

    def join(self, folder: Location) -> None:
        """Wait for writes to `folder`, whichever object began them."""
        for write in list(self._writes):
            if write.folder == folder:
                write.join()

    def _finish(self) -> list[BaseException]:
        for write in list(self._writes):
            write.join()
        errors = [write.error for write in self._writes if write.error is not None]
        self._writes.clear()
        return errors
