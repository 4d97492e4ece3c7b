"""`Checkpoints`: the one way to save a run and to resume it."""

import contextlib
import logging
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import xxhash

from paceline.checkpoint import adapters, replica_check
from paceline.checkpoint.agreement import on_main, together
from paceline.checkpoint.frozen import FrozenWeights, Records, without
from paceline.checkpoint.loading import restore
from paceline.checkpoint.objects import (
    Generator,
    Moment,
    SavedGenerator,
    Stateful,
    expect_load,
    weights_of,
)
from paceline.checkpoint.planning import SavePlan, holdings
from paceline.checkpoint.rescue import Rescuer
from paceline.checkpoint.skipping import Skip
from paceline.checkpoint.staging import Snapshot, StagingBuffers, Survey
from paceline.checkpoint.storage import storage_at
from paceline.checkpoint.storage.fence import Fence
from paceline.checkpoint.writing import Background, Write, write_checkpoint
from paceline.group import Communicator, Group, comm_of
from paceline.group.late_checks import user_level
from paceline.group.subgroups import background_comm
from paceline.tensors.metric_states import Resumable, holds_only_torchmetrics
from paceline.tensors.nested import listed
from paceline.tensors.rng import global_rng_state
from paceline.urls import Location, location_of

T = TypeVar("T")

logger = logging.getLogger("paceline")

_SAVE, _LOAD = "Checkpoints.save", "Checkpoints.load"


class Checkpoints:
    """Saves objects' state to `folder`, and restores it on any number of processes.

    Args:
        world: the processes that hold the state between them. All must see the same `folder`.
        folder: a path, or a URL such as "s3://bucket/run". It gets a folder for each saved step.
            One job at a time may save there.
        state: names, and for each anything with `state_dict` and `load_state_dict`, or a random
            generator.
        keep: how many checkpoints to leave after each save; by default all.
        trainable_only: leave frozen weights out. A load then needs the same ones in place.
        save_on_failure: when a process is lost, or the job is about to grow, save the last finished
            step. `state` must hold an Engine and its Steps, of which the first counts the steps.
    """

    def __init__(
        self,
        world: Group,
        folder: str | os.PathLike[str],
        state: Mapping[str, Stateful | Generator],
        *,
        keep: int | None = None,
        trainable_only: bool = False,
        save_on_failure: bool = False,
    ) -> None:
        self._comm = comm_of(world)
        self._world = world
        self._storage = storage_at(_checked_folder(folder))
        self._objects = _checked_objects(state, world.rank)
        self._keep = None if keep is None else _whole_number("keep", keep, least=1)
        for name, flag in ("trainable_only", trainable_only), ("save_on_failure", save_on_failure):
            if not isinstance(flag, bool):
                raise TypeError(f"{name}={flag!r}: give True or False.")
        self._storage.fence = Fence.of(self._comm.context)
        self._storage.check(world.is_main)
        self._background = self._comm.context.attachment(Background)
        self._buffers = StagingBuffers(world.device)
        self._plan: SavePlan | None = None
        self._side: Communicator | None = None
        self._write: Write | None = None
        self._damaged: set[int] = set()
        self._saves = 0
        self._told_of_difference = False
        expect_load(self._objects)
        self._frozen = {
            name: FrozenWeights(name, obj)
            for name, obj in self._objects.items()
            if trainable_only and weights_of(obj) is not None
        }
        self._rescuer = Rescuer(self) if save_on_failure else None

    def save(self, step: SupportsIndex) -> None:
        """Copy the state, and write it in the background. Every process calls it.

        It first waits for the previous save, and raises if that one failed.
        """
        rescuer = self._rescuer
        stored = (lambda: None) if rescuer is None else rescuer.mark(_whole_number("step", step))
        with self._rescuing():
            self._save(step, stored)

    def mark(self, step: SupportsIndex) -> None:
        """A `save` that takes place only if a process is lost. Every process calls it.

        Call it between `engine.step()` and code that waits for other processes, such as an
        evaluation. As after a `save` there, a resumed run leaves out the rest of the loop's body.
        """
        if self._rescuer is None:
            raise RuntimeError("mark() serves save_on_failure=True. Pass that to Checkpoints.")
        self._rescuer.mark(_whole_number("step", step))

    def wait(self) -> None:
        """Return once the last save is whole and stored. Raises if it failed."""
        self._background.join(self._folder)
        if self._write is not None:
            with self._rescuing():
                self._write.finish()

    def load(self, step: SupportsIndex | None = None, *, skip: Iterable[str] = ()) -> int | None:
        """Restore `step`, or the newest whole checkpoint. Every process calls it.

        Returns the step, or None where nothing has been saved. A checkpoint that does not fit
        raises ValueError before any state is changed.

        Args:
            skip: what stays as the script has built it: names from `state`, or parts of them. For
                an Engine called "engine", "engine.settings" keeps the optimizers' settings and the
                schedulers, which are advanced to the saved step, and with "engine.optimizer" only
                the weights load. For Steps, "steps.settings" keeps `batches_per_step`.
        """

        def begin() -> tuple[int | None, Skip]:
            self.wait()
            return None if step is None else _whole_number("step", step), Skip.of(
                skip, self._objects
            )

        expect_load(self._objects)
        steps, skips = zip(*together(self._comm, _LOAD, begin), strict=True)
        wanted, skipped = _agreed("step", steps), skips[self._comm.rank]
        _agreed("skip", [one.spelled() for one in skips])
        for frozen in self._frozen.values():
            frozen.before_load()
        comm, device = self._comm, self._world.device
        found = restore(comm, self._storage, wanted, self._objects, skipped, device, self._damaged)
        if found is None:
            return None
        loaded, reader = found
        if self._rescuer is not None:
            self._rescuer.forget()
        for name in self._frozen.keys() - skipped.names:
            self._frozen[name].loaded(reader.notes("frozen").get(name))
        return loaded

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder)!r}, {list(self._objects)}, keep={self._keep})"

    @property
    def _folder(self) -> Location:
        return self._storage.folder

    def _rescuing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._rescuer is None else self._rescuer.on_failure()

    def _save(self, step: SupportsIndex, stored: Callable[[], None]) -> None:
        for obj in self._objects.values():
            if hasattr(obj, "_settle"):  # An engine, whose state_dict may not communicate.
                obj._settle(self._comm)
        number, survey, plan = self._prepare(step, self._to_leave_out())
        if self._side is None:
            self._open_folder(number)
            self._side = background_comm(self._comm)
        snapshots: list[Snapshot] = []

        def copy() -> None:
            snapshots.append(self._buffers.snapshot(survey, plan, self._comm.rank))

        together(self._comm, _SAVE, copy)
        work = partial(self._store, self._side, snapshots[0], number, stored)
        self._write = self._background.start(self._folder, work)

    def _to_leave_out(self) -> dict[str, Records]:
        found = {}
        for name, frozen in self._frozen.items():
            found[name], changed = frozen.to_leave_out(self._comm, _SAVE)
            if changed and self._world.is_main:
                warnings.warn(
                    f"In {name!r}, {listed(changed, str)} are frozen but have changed since the "
                    "start, so they are saved despite trainable_only. Load any base weights before "
                    "you build Checkpoints.",
                    stacklevel=user_level(),
                )
        return found

    def _prepare(
        self, step: SupportsIndex, left_out: dict[str, Records]
    ) -> tuple[int, Survey, SavePlan]:
        surveys: list[Survey] = []
        values: dict[str, int] = {}

        def look() -> tuple[int, int, bool, int, dict[str, object], list[str]]:
            number = _whole_number("step", step)
            self.wait()
            moment = Moment(self._objects)
            random = moment.random or global_rng_state(self._world.device)
            survey = self._survey(moment.trees, random, left_out, is_main=self._world.is_main)
            surveys.append(survey)
            planned = self._plan is not None and self._plan.outlines == survey.common.outlines
            digest = xxhash.xxh3_64_intdigest(ascii(survey.contents()).encode())
            values.update(replica_check.digests(survey, self._to_compare()))
            summary = replica_check.summary(values)
            return number, digest, planned, summary, moment.positions, moment.notices

        found = together(self._comm, _SAVE, look)
        steps, digests, planned, summaries, positions, notices = zip(*found, strict=True)
        if self._world.is_main:
            for notice in dict.fromkeys(chain(*notices, _at_other_positions(positions))):
                warnings.warn(notice, stacklevel=user_level())
        survey, outlines = surveys[0], surveys[0].common.outlines
        number = _agreed("step", steps)
        if len(set(digests)) > 1:
            other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            contents = survey.contents() if self._comm.rank in (0, other) else []
            raise _unlike(self._comm.all_gather(_SAVE, contents), other)
        self._saves += 1
        if len(set(summaries)) > 1:
            notice = replica_check.difference(self._comm, _SAVE, values, summaries)
            self._told_of_difference = True
            if self._world.is_main:
                warnings.warn(notice, stacklevel=user_level())
        if self._plan is None or not all(planned):
            held = self._comm.all_gather(_SAVE, holdings(outlines))
            self._plan = SavePlan.for_all(outlines, held, self._comm.rank)
        return number, survey, self._plan

    def _survey(
        self,
        trees: dict[str, Any],
        random: dict[str, Any],
        left_out: dict[str, Records],
        *,
        is_main: bool,
    ) -> Survey:
        objects = self._objects
        trees = trees | {
            name: without(trees[name], objects[name], keys) for name, keys in left_out.items()
        }
        notes = {"frozen": left_out, "adapters": {}}
        for name, obj in objects.items() if is_main else ():
            if described := adapters.describe(obj):
                notes["adapters"][name] = described
        return Survey(trees, notes, random)

    def _to_compare(self) -> list[str]:
        """The user's objects at saves 1, 2, 4, 8 and so on, which spares nearly every stall."""
        if self._comm.size == 1 or (self._saves + 1).bit_count() > 1 or self._told_of_difference:
            return []
        # Paceline's own objects mark what differs.
        return [name for name, obj in self._objects.items() if not hasattr(obj, "_plan_load")]

    def _open_folder(self, step: int) -> None:
        """Fail at the first save, and not in the background, where no save can work."""
        storage, probes = self._storage, []

        def claim() -> str:
            storage.claim_if_allowed()
            steps = storage.saved_steps()
            if later := [other for other in steps if other > step and other not in self._damaged]:
                warnings.warn(
                    f"Step {step} is being saved, but {self._folder} holds step {later[0]}, which "
                    "load() will prefer. Use a new folder, or remove the later checkpoints.",
                    stacklevel=user_level(),
                )
            probes.append(storage.begin(step))
            return probes[0]

        try:
            storage.is_seen_by_all(self._comm, _SAVE, on_main(self._comm, _SAVE, claim))
        finally:
            for probe in probes:
                storage.discard(probe)

    def _store(
        self, side: Communicator, snapshot: Snapshot, step: int, stored: Callable[[], None]
    ) -> None:
        try:
            write_checkpoint(side, snapshot, step, self._storage)
            stored()
            self._damaged.discard(step)
            if self._keep is not None:
                on_main(side, "prune", partial(self._prune, step))
        except Exception as error:
            if side.rank == 0:
                logger.error("%s", error)  # The next save may be hours away.
            raise

    def _prune(self, step: int) -> None:
        if self._keep is not None:
            self._storage.prune(step, self._keep, self._damaged - {step})


def _whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r}: give a whole number, not a {type(value).__name__}.")
    if not least <= operator.index(value) < 2**63:
        raise ValueError(f"{name}={value!r}: give a whole number from {least} to 2**63 - 1.")
    return operator.index(value)


def _checked_folder(folder: str | os.PathLike[str]) -> Location:
    if not os.fspath(folder):
        raise ValueError(f"folder={folder!r}: give the path of a folder, or an object store's URL.")
    found = location_of(folder)
    return found.resolve() if isinstance(found, Path) else found


def _checked_objects(state: Mapping[str, Any], rank: int) -> dict[str, Stateful]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError(
            f"state is a {type(state).__name__}, but must map names to objects, "
            "as in {'engine': engine, 'steps': steps}."
        )
    objects = dict(state)
    for name, obj in state.items():
        if holds_only_torchmetrics(obj):  # Its own state_dict leaves out what it has seen.
            objects[name] = Resumable(obj)
        elif isinstance(obj, Generator):
            objects[name] = SavedGenerator(obj, rank)
        elif not all(callable(getattr(obj, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] is a {type(obj).__name__}, which lacks state_dict or "
                "load_state_dict. Pass the object itself, or a small class with those two methods."
            )
    return objects


def _agreed(name: str, values: Sequence[T]) -> T:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"Process 0 passed {name}={values[0]}, and process {rank} {name}={value}. "
                "Every process must pass the same."
            )
    return values[0]


def _at_other_positions(positions: Sequence[dict[str, object]]) -> list[str]:
    for rank, theirs in enumerate(positions):
        if names := [name for name, at in theirs.items() if positions[0].get(name, at) != at]:
            return [
                f"Processes 0 and {rank} have come unequally far with {listed(names)}, as after "
                "an interrupt, so this checkpoint is of no run that could go on. Resume from an "
                "earlier one. To stop all at the same step, use paceline.Stop."
            ]
    return []


def _unlike(contents: list[list[str]], other: int) -> ValueError:
    ours, theirs = set(contents[0]), set(contents[other])
    return ValueError(
        f"The state's tensors differ between processes, in kind or in order.\n"
        f"  Only on process 0: {listed(sorted(ours - theirs))}\n"
        f"  Only on process {other}: {listed(sorted(theirs - ours))}\n"
        "Wrap what each process has for itself in paceline.PerProcess."
    )
