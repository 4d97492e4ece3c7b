"""A `save_state` folder changes from one whole state to the next, wherever the job is killed.

A new folder is renamed into place. One that exists may hold the script's other files, so the new
state first becomes whole in a hidden folder inside it. That is the one to read for as long as it
is there; it goes once its files are linked into place.
"""

import contextlib
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from paceline.checkpoint.format.torch_folders import is_torch_folder
from paceline.checkpoint.storage import commit
from paceline.compat.checkpoint.sharded import is_saved
from paceline.group import Group, comm_of

_INCOMING = ".incoming-state"
_STATE_FILE = re.compile(
    r"(model|pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict|random_states"
    r"|custom_checkpoint)(_\d+)?(_rank\d+)?\.(safetensors|bin|pkl)|scaler\.pt"
)
_SHARDED_PART = re.compile(r"(pytorch_model_fsdp|optimizer|scheduler|custom_checkpoint)_\d+")
_GRACE_SECONDS = 2.0
_PAUSE_SECONDS = 0.002

_saves: Counter[str] = Counter()


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Path]:
    """An empty folder with `target`'s name, whose contents become `target`'s after the block."""
    target = target.resolve()
    destination = target / _INCOMING if target.exists() else target
    commit.make_folder(destination.parent)
    commit.tidy(destination)
    staging = commit.staging_path(destination)
    (folder := staging / target.name).mkdir(parents=True)
    try:
        yield folder
        for path in folder.rglob("*"):
            commit.sync(path)
        commit.publish(folder, destination)
    finally:
        commit.remove(staging)
    if destination != target:
        _bring_in(destination, target)


def readable(target: Path) -> Path:
    """Where the newest whole state of `target` lies."""
    incoming = commit.current(target / _INCOMING)
    return incoming if incoming.is_dir() else target


def _bring_in(incoming: Path, target: Path) -> None:
    names = {path.name for path in incoming.iterdir()}
    for old in target.iterdir():
        if not old.is_dir() and (old.name in names or _STATE_FILE.fullmatch(old.name)):
            old.unlink()
        elif _SHARDED_PART.fullmatch(old.name) and (is_saved(old) or is_torch_folder(old)):
            commit.remove(old)
    shutil.copytree(incoming, target, copy_function=_hard_link, dirs_exist_ok=True)
    for path in (*(target / one.relative_to(incoming) for one in incoming.rglob("*")), target):
        commit.sync(path)
    commit.remove(incoming)


def _hard_link(source: str, destination: str) -> None:
    Path(destination).unlink(missing_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # Object stores and some network file systems have no hard links.
        shutil.copyfile(source, destination)


class Handover:
    """Takes the other processes' small files to the one that writes the folder.

    It is no collective, because scripts also call `save_state` on the main process alone.
    """

    def __init__(self, group: Group) -> None:
        self._comm = comm_of(group)
        self._grace = _GRACE_SECONDS
        self._topic = ""

    def begin(self) -> None:
        """Name this save by how many calls the processes have made together."""
        comm = self._comm
        name = f"save_state/{comm.ranks[0]}/{comm.recorder.counts['world']}"
        _saves[name] += 1
        self._topic = f"{name}/{_saves[name]}"

    def give(self, contents: bytes) -> bool:
        """Wait until the folder is whole. False if `contents` came too late to be in it."""
        store, context = self._comm.context.store, self._comm.context
        assert store is not None
        own = f"{self._topic}/{context.rank}"
        store.set(own, contents)  # type: ignore[arg-type]
        deadline = time.monotonic() + context.timeout
        while not store.check([f"{self._topic}/outcome"]):
            if time.monotonic() > deadline:
                raise TimeoutError("The main process did not finish save_state, or never began it.")
            time.sleep(_PAUSE_SECONDS * self._comm.size)
        if failure := store.get(f"{self._topic}/outcome").decode().strip():
            raise RuntimeError(f"save_state failed on the main process: {failure}")
        return not store.delete_key(own)

    def take(self) -> dict[int, bytes]:
        """What has been given, by rank."""
        store = self._comm.context.store
        if store is None:
            return {}
        keys = {rank: f"{self._topic}/{rank}" for rank in self._comm.ranks[1:]}
        deadline = time.monotonic() + self._grace
        while keys and not store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
        taken = {rank: store.get(key) for rank, key in keys.items() if store.check([key])}
        for rank in taken:
            store.delete_key(keys[rank])
        self._grace = _GRACE_SECONDS if taken else 0.0
        return taken

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """The writer's block, whose end lets the others go on."""
        outcome = " "
        try:
            yield
        except BaseException as error:
            outcome = f"{type(error).__name__}: {error}"
            raise
        finally:
            if self._comm.size > 1 and (store := self._comm.context.store) is not None:
                store.set(f"{self._topic}/outcome", outcome)
