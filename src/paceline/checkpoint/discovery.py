"""Find the checkpoint to load: the newest that is whole, or the one that was asked for."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from paceline.checkpoint.agreement import on_main, together
from paceline.checkpoint.format.manifest import MANIFEST, STATE, Damaged, Manifest
from paceline.checkpoint.objects import listed
from paceline.checkpoint.storage.folder import await_path, saved_steps, unfinished_steps
from paceline.group.communicator import Communicator

_WHAT = "Checkpoints.load"


@dataclass
class Choice:
    found: tuple[Path, Manifest] | None = None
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


def choose(comm: Communicator, folder: Path, wanted: int | None) -> Choice:
    """Every process calls it. They divide the files between them to verify them."""
    steps, unfinished = on_main(comm, _WHAT, partial(_look, folder, wanted))
    choice = Choice(unfinished=unfinished)
    for step, name in steps.items():
        verdicts = together(comm, _WHAT, partial(_verify, comm, folder / name, step))
        if isinstance(verdicts[0], Manifest) and not any(verdicts[1:]):
            choice.found = folder / name, verdicts[0]
            return choice
        choice.damaged[step] = next(verdict for verdict in verdicts if isinstance(verdict, str))
    if choice.damaged:
        faults = "".join(f"\n  {how}" for how in choice.damaged.values())
        subject = "Every checkpoint" if wanted is None else f"Step {wanted}"
        raise ValueError(
            f"{subject} in {folder} is damaged:{faults}\n"
            "Restore the files, or move the damaged checkpoints away to go on without them."
        )
    return choice


def _look(folder: Path, wanted: int | None) -> tuple[dict[int, str], list[int]]:
    steps = {step: path.name for step, path in saved_steps(folder).items()}
    if not steps and (folder / MANIFEST).exists() and (folder / STATE).exists():
        raise ValueError(
            f"{folder} is one checkpoint. Give Checkpoints the folder that holds it, "
            "and pass its step to load()."
        )
    if wanted is None:
        return steps, unfinished_steps(folder)
    if wanted not in steps:
        raise FileNotFoundError(
            f"{folder} has no checkpoint of step {wanted}. It has {listed(list(steps))}."
        )
    return {wanted: steps[wanted]}, []


def _verify(comm: Communicator, path: Path, step: int) -> Manifest | str | None:
    """What is damaged, if anything; otherwise the manifest, from the main process."""
    if comm.rank > 0:
        await_path(path)
    try:
        manifest = Manifest.read(path)
        if manifest.step != step:
            raise Damaged(f"{path / MANIFEST} is that of step {manifest.step}")
        manifest.verify(path, comm.rank, comm.size)
    except Damaged as damage:
        return str(damage)
    return manifest if comm.rank == 0 else None
