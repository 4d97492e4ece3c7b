"""One object whose state holds DTensors, saved and loaded by `Checkpoints` and its parts.

Every process makes these calls.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from paceline.checkpoint import Checkpoints
from paceline.checkpoint.agreement import together
from paceline.checkpoint.format.torch_folders import TorchReader, join_states
from paceline.checkpoint.loading import Load
from paceline.checkpoint.skipping import Skip
from paceline.checkpoint.storage import storage_at
from paceline.compat.checkpoint import files
from paceline.compat.data import loops
from paceline.group.shared_files import refresh
from paceline.tensors.rng import Generators

_WHAT = "the loading of a sharded state"
_OBJECT = "state"


def is_saved(folder: Path) -> bool:
    refresh(folder)
    return folder.is_dir() and bool(storage_at(folder).saved_steps())


def save(folder: Path, name: str, part: Any) -> None:
    loops.together()
    checkpoints = Checkpoints(loops.world(), folder, {name: part})
    checkpoints.save(0)
    checkpoints.wait()
    loops.together().barrier("the saving of a sharded state")


def load(folder: Path, name: str, part: Any) -> None:
    """From a folder for which `is_saved` holds."""
    loops.together()
    with Generators():  # Checkpoints would restore them, which is the caller's to do.
        Checkpoints(loops.world(), folder, {name: part}).load(0)


def load_tree(name: str, read: Callable[[], tuple[Path, Any, Any]]) -> None:
    """`read` gives a path, the tree in torch's files there, and the object that is to load it.

    If the tree does not fit, nothing changes.
    """
    comm, loads = loops.together(), []

    def plan() -> None:
        origin, tree, part = read()
        objects = {name: part}
        loads.append(Load(TorchReader(origin, {name: tree}), objects, Skip.of((), objects)))
        loads[0].plan()

    with Generators():
        together(comm, _WHAT, plan)
        together(comm, _WHAT, loads[0].read)
        together(comm, _WHAT, partial(loads[0].hand_over, loops.world().device))


def save_in_place_of(file: Path, part: Any) -> None:
    save(_folder_for(file), _OBJECT, part)


def restorer(
    file: Path, part: Any, options: dict[str, Any], *, may_hold_shards: bool
) -> Callable[[], object]:
    """Reads `file`, or finds the folder in its place. The result gives the state to `part`."""
    if not file.is_file():
        if is_saved(folder := _folder_for(file)):
            return partial(load, folder, _OBJECT, part)
        raise FileNotFoundError(
            f"{file.parent} has no {file.name}. Prepare and register the same objects as the run "
            "that saved it, before load_state."
        )
    state = files.load(file, **options)
    if files.holds_shards(state) or (may_hold_shards and files.holds_shards(part.state_dict())):
        try:
            tree = join_states([state], file)
        except ValueError as error:
            fix = "To resume without it, move the file away and register that object afterwards."
            raise ValueError(f"{error} {fix}") from None
        return partial(load_tree, _OBJECT, lambda: (file, tree, part))
    return partial(part.load_state_dict, state)


def _folder_for(file: Path) -> Path:
    """Always numbered, as FSDP's folders are: diffusers has a `scheduler` folder of its own."""
    return file.with_name(file.stem if re.search(r"_\d+$", file.stem) else f"{file.stem}_0")
