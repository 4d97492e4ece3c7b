"""Finding the newest checkpoint that is whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import xxhash

from paceline.checkpoint.agreement import on_main, together
from paceline.checkpoint.format.manifest import (
    MANIFEST,
    STATE,
    Damaged,
    Manifest,
    OpenFolder,
    noticing_damage,
)
from paceline.checkpoint.format.uploaded import UploadedFolder
from paceline.checkpoint.storage import Storage
from paceline.checkpoint.storage.pinning import PinnedFolder, Replaced
from paceline.group import Communicator
from paceline.tensors.nested import listed
from paceline.urls import Location, Url

ATTEMPTS = 20
_SHOWN = 6
_WHAT = "Checkpoints.load"


class Spoiled(Exception):
    """On every process: the checkpoint has turned out to be damaged, or else it has gone."""

    def __init__(self, damage: str | None) -> None:
        self.damage = damage


@dataclass
class Choice:
    found: tuple[OpenFolder, Manifest] | None = None
    damaged: dict[int, str] = field(default_factory=dict)
    unfinished: list[int] = field(default_factory=list)

    def notices(self) -> list[str]:
        """What the user should hear about the newer checkpoints that were passed over."""
        loaded = self.found[1].step if self.found else -1
        outcome = f"Loading step {loaded}." if self.found else "There is no earlier checkpoint."
        damaged = [f"Step {step} is damaged: {how}" for step, how in self.damaged.items()]
        later = [step for step in self.unfinished if step >= loaded]
        unfinished = [f"A save of step {step} was begun but not finished" for step in later]
        return [f"{notice}. {outcome}" for notice in (*unfinished, *damaged)]


def choose(
    comm: Communicator, storage: Storage, wanted: int | None, damaged: Mapping[int, str]
) -> Choice:
    """Every process calls it. They divide the files between them to verify them.

    `damaged`: how steps that were chosen before have turned out to be.
    """
    for _ in range(ATTEMPTS):
        if choice := _choose(comm, storage, wanted, damaged):
            return choice
    raise always_replaced(storage.folder)


def _choose(
    comm: Communicator, storage: Storage, wanted: int | None, damaged: Mapping[int, str]
) -> Choice | None:
    """None if another job has changed the folder meanwhile."""
    steps, unfinished = on_main(comm, _WHAT, partial(_look, storage, wanted))
    choice = Choice(unfinished=unfinished)
    for step, name in steps.items():
        found = damaged.get(step) or verified(comm, storage, name, step)
        if found is None:
            return None
        if not isinstance(found, str):
            choice.found = found
            return choice
        choice.damaged[step] = found
    if choice.damaged:
        faults = "".join(f"\n  {how}" for how in list(choice.damaged.values())[:_SHOWN])
        if len(choice.damaged) > _SHOWN:
            faults += f"\n  and {len(choice.damaged) - _SHOWN} more"
        subject = "Every checkpoint" if wanted is None else f"Step {wanted}"
        raise ValueError(
            f"{subject} in {storage.folder} is damaged:{faults}\n"
            "Restore the files, or move the damaged checkpoints away to go on without them."
        )
    return choice


def _look(storage: Storage, wanted: int | None) -> tuple[dict[int, str], list[int]]:
    folder, steps = storage.folder, storage.saved_steps()
    if not steps and (folder / MANIFEST).exists() and (folder / STATE).exists():
        raise ValueError(
            f"{folder} is one checkpoint. Give Checkpoints the folder that holds it, "
            "and pass its step to load()."
        )
    if wanted is None:
        return steps, storage.unfinished_steps()
    if wanted not in steps:
        raise FileNotFoundError(
            f"{folder} has no checkpoint of step {wanted}. It has {listed(list(steps))}."
        )
    return {wanted: steps[wanted]}, []


def verified(
    comm: Communicator, storage: Storage, name: str, step: int | None
) -> tuple[OpenFolder, Manifest] | str | None:
    """The open checkpoint, or what is damaged, or None if another job has moved it."""
    if not storage.is_seen_by_all(comm, _WHAT, name):
        return None
    opened: list[tuple[OpenFolder, Manifest]] = []

    def verify() -> int | str | None:
        try:
            opened.append(_open(comm, storage.folder / name, step))
        except Replaced:
            return None
        except Damaged as damage:
            return str(damage)
        return xxhash.xxh3_64_intdigest(repr(opened[0][1]).encode())

    verdicts = together(comm, _WHAT, verify)
    if damage := next((verdict for verdict in verdicts if isinstance(verdict, str)), None):
        return damage
    # Ranks that opened it before and after it was replaced have other manifests.
    return opened[0] if opened and len(set(verdicts)) == 1 else None


def read_together(comm: Communicator, storage: Storage, read: Callable[[], object]) -> None:
    """Raises `Spoiled` where reading finds what a folder's verification would have found first."""

    def attempt() -> str | None:
        try:
            read()
        except (Damaged, Replaced) as fault:
            if not storage.has_block_checksums:
                raise
            return str(fault) if isinstance(fault, Damaged) else ""
        return None

    if faults := [fault for fault in together(comm, _WHAT, attempt) if fault is not None]:
        raise Spoiled(max(faults) or None)


def always_replaced(folder: Location) -> RuntimeError:
    return RuntimeError(
        f"Another job replaced the checkpoint in {folder} during each of {ATTEMPTS} attempts to "
        "read it. Let that job keep more checkpoints, or save less often."
    )


def _open(comm: Communicator, path: Location, step: int | None) -> tuple[OpenFolder, Manifest]:
    with noticing_damage(path):
        folder = UploadedFolder(path) if isinstance(path, Url) else PinnedFolder(path)
    manifest = Manifest.read(folder)
    if step not in (None, manifest.step):
        raise Damaged(f"{path / MANIFEST} is that of step {manifest.step!s:.20}")
    if isinstance(folder, UploadedFolder):
        folder.verify(manifest, comm.rank)
    else:
        manifest.verify(folder, comm.rank, comm.size)
    return folder, manifest
