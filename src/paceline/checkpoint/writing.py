"""A snapshot's way to the disk. Every process runs it, in the background."""

from collections.abc import Callable
from pathlib import Path

from paceline.checkpoint.agreement import on_main, together
from paceline.checkpoint.format.manifest import (
    STATE,
    Manifest,
    process_file,
    tensor_file,
    write_json,
)
from paceline.checkpoint.format.tensor_files import Written, write_tensors
from paceline.checkpoint.staging import Snapshot
from paceline.checkpoint.storage import commit
from paceline.checkpoint.storage.folder import await_path
from paceline.group.communicator import Communicator
from paceline.group.transport.base import is_transport_error


def write_checkpoint(
    comm: Communicator, snapshot: Snapshot, step: int, target: Path, claim: Callable[[], None]
) -> None:
    """Raises on every process where it fails on any. The main one first calls `claim`."""
    staging = commit.staging_path(target)

    def begin() -> str:
        claim()
        staging.mkdir()
        return staging.name

    def finish(shares: list[dict[str, Written]]) -> None:
        files = {name: file for share in shares for name, file in share.items()}
        Manifest(step, comm.size, files).write(staging)
        commit.publish(staging, target)

    try:
        shared = target.with_name(on_main(comm, "begin", begin))
        shares = together(comm, "write", lambda: _write_share(snapshot, shared, comm.rank))
        on_main(comm, "publish", lambda: finish(shares))
    except Exception as error:
        commit.remove(staging)  # Only the main process's exists.
        raise _explained(error, step, target.parent) from error


def _explained(error: Exception, step: int, folder: Path) -> Exception:
    where = f"saved to {folder}; earlier checkpoints are whole."
    if is_transport_error(error):
        return RuntimeError(f"A process was lost, so step {step} may not have been {where}")
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"Step {step} was not {where} {error.strerror}", error.filename)
    return RuntimeError(f"Step {step} was not {where} {error}")


def _write_share(snapshot: Snapshot, staging: Path, rank: int) -> dict[str, Written]:
    await_path(staging)
    files = {tensor_file(rank): write_tensors(staging / tensor_file(rank), snapshot.tensors)}
    files[process_file(rank)] = write_json(staging / process_file(rank), snapshot.process)
    if rank == 0:
        files[STATE] = write_json(staging / STATE, snapshot.state)
    return files
