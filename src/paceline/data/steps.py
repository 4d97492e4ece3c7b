"""`Steps`: a run's batches, grouped into optimizer updates, and the position among them."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

from paceline.data.boundaries import Boundaries, Watcher
from paceline.data.progress import Progress, Saved, call_site, has_others
from paceline.data.saved_positions import PositionFit, place_as_state
from paceline.data.sharder import BatchSharder
from paceline.data.source import Epoch, GlobalBatch, Place, Reading, checked_count
from paceline.data.step_sizes import StepSizes, first_difference, within_run
from paceline.data.streams import ONLY_ONCE, is_read_once
from paceline.group import Group, PerProcess, comm_of
from paceline.tensors.device import to_device
from paceline.tensors.rng import checked_seed

T = TypeVar("T")

_COMPARED_AT_ONCE = 10_000  # Steps of a ramp.


class Assignment(NamedTuple):
    """What an engine must know of a step besides this process's batches."""

    ranks: list[int]
    counts: list[int]
    seed: int
    reads_own: bool = False


Deal = Assignment  # Its name in the first release's pickles.


@dataclass(frozen=True, slots=True)
class Step(Generic[T]):
    """The batches of one optimizer update.

    Attributes:
        index: counts steps from 0, across epochs.
        batches: this process's, on its device; maybe none.
    """

    index: int
    epoch: int
    ends_epoch: bool
    batches: list[T] = field(repr=False)
    _assignment: Assignment = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class _Position:
    index: int = 0
    epoch: int = 0
    place: Place = field(default_factory=Place)
    turn: int = 0
    inside_epoch: bool = False
    loader_is_there: bool = False  # So that its state need not be loaded.
    again: bool = False  # Whether the run had begun this step when it was saved.
    given: int = 0  # The epoch's batches so far, on all ranks.


@dataclass(slots=True)
class _Open:
    """An epoch that is being read."""

    global_batches: Generator[GlobalBatch, None, None] | None = None
    at: _Position | None = None  # Where its next step starts.

    def close(self) -> None:
        global_batches, self.global_batches, self.at = self.global_batches, None, None
        if global_batches is not None:
            global_batches.close()


class Steps(Generic[T]):
    """Iterates `Step`s until `epochs` or `max_steps` is reached; one epoch if neither is given.

    Every process builds it and iterates it. A loop that is left early can be taken up again.

    Args:
        batches_per_step: counted over all processes; a number, or a function of the step's index.
            An epoch's last step may be shorter.
        seed: for shuffling, augmentation and the engine's draws; by default `paceline.seed`'s.
        reading: who reads a stream: "all", "main", or each process its "own".
    """

    _skippable = ("settings",)

    def __init__(
        self,
        world: Group,
        loader: Iterable[T],
        *,
        batches_per_step: int | Callable[[int], int],
        epochs: int | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        reading: Reading = "all",
    ) -> None:
        self._comm = comm_of(world)
        self._sizes = StepSizes(batches_per_step)
        self._max_steps = None if max_steps is None else checked_count("max_steps", max_steps, 0)
        self._epochs = None if epochs is None else checked_count("epochs", epochs, 0)
        if epochs is None and max_steps is None:
            self._epochs = 1
        if is_read_once(loader) and (self._epochs or 0) > 1:
            raise ValueError(f"epochs={epochs}, but {ONLY_ONCE}")
        per_step = self._sizes.fixed or "a function"
        settings = {"batches_per_step": per_step, "epochs": epochs, "max_steps": max_steps}
        seed = None if seed is None else checked_seed(seed)
        self._sharder = BatchSharder(
            "Steps", world, loader, reading, seed, settings, resumable=True
        )
        if self._sharder.batches == 0:
            raise ValueError(_EMPTY)
        self._fit = PositionFit(self._sharder, self._sizes, self._max_steps, self._comm.size)
        self._origin = 0, 0, 0  # The index, epoch and batch from which these sizes have held.
        self._compared = range(0)
        self._has_warned_of_idling = False
        self._check_sizes(0)
        self._seed = self._sharder.seed
        self._position = self._last_start = _Position()
        self._progress = Progress(self._comm)
        self._others = self._comm.context.attachment(WeakSet[Steps[Any]], self._comm.name)
        self._others.add(self)
        self._open = _Open()
        self._epochs_begun = 0
        self._watcher: Watcher | None = None
        self._saved_beside: list[Progress] = []

    def __len__(self) -> int:
        """The number of steps in the whole run, wherever it now stands."""
        if self._epochs is None:
            assert self._max_steps is not None
            return self._max_steps
        if self._sharder.batches is None:
            raise TypeError(
                "len(steps) is unknown, because the loader has no length. "
                "Give max_steps and no epochs, or give the loader a __len__."
            )
        return self._end(self._max_steps)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step[T]]:
        # What cannot seek stays open between loops. All else gives up its workers.
        epoch = _Open() if self._sharder.seeks else self._open
        progress = self._progress
        progress.finish()
        progress.begin_loop()
        boundaries = Boundaries(progress, call_site()[:-1])
        try:
            while not self._is_over():
                step, given, asked_at = self._next(epoch), self._position, call_site()[:-1]
                try:
                    yield step
                except GeneratorExit:
                    if self._position is given:  # Or a later loop has taken over.
                        progress.leave(call_site()[:-1], asked_at)
                    raise
                del step  # Its batches must not stay on the device beside the next ones.
                self._end_step(boundaries)
            self._comm.context.late_checks.make_all()
        except BaseException:
            if self._watcher is not None:
                self._watcher.loop_left()
            raise
        finally:
            if epoch is not self._open:
                epoch.close()

    def state_dict(self) -> dict[str, Any]:
        """Inside the loop, it points at the next step."""
        return self._state_at(self._position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        place = self._fit.saved_place(state)
        if self._comm.rank == 0 and (notice := self._fit.other_data(state, self._seed)):
            warnings.warn(notice, stacklevel=2)
        self._seed = state["seed"]
        turn = state["turn"] if state["inside_epoch"] else 0
        self._position = _Position(
            state["index"],
            state["epoch"],
            place,
            turn,
            state["inside_epoch"],
            again=state.get("again", False),
            given=self._fit.given(state, place),
        )
        self._origin = tuple(state.get("origin", (0, 0, 0)))
        self._progress.step = None

    def _watch(self, watcher: Watcher, objects: Mapping[str, Any]) -> Watcher | None:
        """Tell it of each step's end, in place of the one that is returned."""
        earlier, self._watcher = self._watcher, watcher
        others = (one for one in objects.values() if isinstance(one, Steps) and one is not self)
        self._saved_beside = [one._progress for one in others]
        return earlier

    def _mark(self, objects: Mapping[str, Any]) -> Saved:
        """Without `objects`, the step that is out has ended."""
        if not objects:
            return Saved(self.state_dict(), self._position.index)
        saved = self._plan_save(objects)
        # The mark at the end of the step before is the better one.
        return saved if saved.random is None else saved._replace(notice="its update was to come")

    def _step_under_way(self) -> int | None:
        return self._progress.step if self._progress.is_in_body() else None

    def _end_step(self, boundaries: Boundaries) -> None:
        progress, index = self._progress, self._progress.step
        if (watcher := self._watcher) is None or index is None:
            progress.finish()
            return
        doubt = boundaries.doubt(call_site()[:-2], sys._getframe(2), self._saved_beside)
        progress.finish()
        watcher.step_ended(index, doubt, self._is_over())

    def _plan_load(
        self, saved: dict[str, Any], skip: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        if "settings" not in skip or "fit" not in saved or not self._fit.other_sizes(saved):
            self._fit.saved_place(saved)
            return saved
        fit = saved["fit"] | {"batches_per_step": self._fit.saved_sizes(saved["index"])}
        given = self._fit.given(saved, self._fit.saved_place(saved | {"fit": fit}))
        origin = saved["index"], saved["epoch"], given
        return saved | {"fit": fit, "given": given, "origin": origin}

    def _plan_save(self, objects: Mapping[str, Any]) -> Saved:
        state, progress = self.state_dict(), self._progress
        if not self._gives_again(objects):
            trains = any(work.trains for work in _engines_work(objects))
            return Saved(state, state["index"], progress.note_save_as_done(has_engine=trains))
        state |= self._state_at(dataclasses.replace(self._last_start, again=True))
        return Saved(state, state["index"], random=progress.random)

    def _gives_again(self, objects: Mapping[str, Any]) -> bool:
        """Whether a save of `objects` comes before its engines have finished with the step."""
        works = _engines_work(objects)
        return any(work.trains for work in works) and self._progress.is_unfinished(
            pending=any(work.is_pending() for work in works), has_others=has_others(objects)
        )

    def _state_at(self, position: _Position) -> dict[str, Any]:
        state: dict[str, Any] = {
            "seed": self._seed,
            "index": position.index,
            "epoch": position.epoch,
            "turn": position.turn,
            "inside_epoch": position.inside_epoch,
            "again": position.again,
            "given": position.given,
            "origin": self._origin,
            "fit": {"batches_per_step": self._fit.saved_sizes(position.index), **self._fit.fixed()},
            "data": dict(self._sharder.data),
        }
        place, sharder = place_as_state(position.place), self._sharder
        differs = sharder.reading == "own" or sharder.has_state or sharder.shards is not None
        alike = sharder.reading == "all" and sharder.shards is None
        return state | {"place": PerProcess(place, alike=alike) if differs else place}

    def _end(self, most: int | None) -> int:
        """The index at which the epochs end, or `most`. The loader has a length."""
        assert self._epochs is not None and self._sharder.batches is not None
        (index, epoch, given), batches = self._origin, self._sharder.batches
        epochs = max(0, self._epochs - epoch)
        index = self._sizes.after(index, min(1, epochs), batches - given, most)
        return self._sizes.after(index, max(0, epochs - 1), batches, most)

    def _check_sizes(self, index: int) -> None:
        """For this step and, where they are sure to come, many after it. It may communicate."""
        sizes, comm = self._sizes, self._comm
        if sizes.fixed is not None:
            self._warn_of_idling(f"batches_per_step={sizes.fixed}", sizes.fixed, "every step")
            return
        if index not in self._compared and index != self._max_steps:
            end = within_run(index + _COMPARED_AT_ONCE, self._max_steps)
            if self._epochs is not None and self._sharder.batches is not None:
                end = max(index + 1, self._end(end))
            elif self._max_steps is None:  # Any step may be the last.
                end = index + 1
            ours = sizes.changes(index, end)
            found = comm.all_gather("the comparison of batches_per_step", ours)
            for rank, theirs in enumerate(found):
                if difference := first_difference(found[0], theirs):
                    raise ValueError(
                        f"batches_per_step({difference[0]}) is {difference[1]} on process 0 but "
                        f"{difference[2]} on process {rank}. It counts the batches of all "
                        "processes, so give each the same function."
                    )
            self._compared = range(index, end)
            for at, size in ours:
                self._warn_of_idling(f"batches_per_step({at})={size}", size, "such steps")

    def _warn_of_idling(self, setting: str, per_step: int, when: str) -> None:
        size = self._comm.size
        if per_step % size and not self._has_warned_of_idling:
            self._has_warned_of_idling = True
            warnings.warn(
                f"{setting} is not a multiple of the {size} processes, so some will be idle in "
                f"{when}. {-(-per_step // size) * size} would keep all busy.",
                stacklevel=4,
            )

    def _next(self, epoch: _Open) -> Step[T]:
        start = self._position
        self._check_sizes(start.index)
        self._sizes.confirm(start.index)
        opens = epoch.global_batches is None or epoch.at is not start  # As after a load.
        if opens:
            epoch.close()
            epoch.global_batches = self._global_batches(start)
        epoch.at = None  # If reading fails, the next loop opens the epoch again.
        assert epoch.global_batches is not None
        global_batch = next(epoch.global_batches, None)
        if global_batch is None:
            raise ValueError(_nothing_in(start))
        step = self._step(global_batch)
        self._position = epoch.at = self._after(global_batch)
        self._last_start = start
        if opens:
            self._warn_of_pairing()
        if global_batch.last or self._is_over():
            epoch.close()
        self._progress.give(start.index, start.again, step._assignment)
        return step

    def _warn_of_pairing(self) -> None:
        shuffle = self._sharder.shuffle
        if shuffle is None or self._comm.rank > 0 or self not in self._others:
            return
        for other in self._others:
            alike = other._seed == self._seed and other._sharder.shuffle == shuffle
            if alike and other is not self and other._progress.is_in_body():
                self._others.remove(self)  # Once is enough.
                warnings.warn(
                    f"Two Steps with seed={self._seed} run side by side and shuffle alike, so each "
                    "sample of one always meets the same sample of the other. Give one of them "
                    "another seed, as in Steps(..., seed=1). Samples that belong together belong "
                    "in one dataset.",
                    stacklevel=4,
                )
                return

    def _global_batches(self, start: _Position) -> Generator[GlobalBatch, None, None]:
        for skipped in range(self._epochs_begun, start.epoch):
            self._sharder.pass_over(Epoch(self._seed, skipped))
        self._epochs_begun = max(self._epochs_begun, start.epoch + 1)
        place = Place(first_state=start.place.state) if start.loader_is_there else start.place
        epoch = Epoch(self._seed, start.epoch)
        sizes = functools.partial(self._sizes.between, start.index, self._max_steps)
        return self._sharder.global_batches(epoch, sizes, place, start.turn, find_last=True)

    def _is_over(self) -> bool:
        position = self._position
        if self._max_steps is not None and position.index >= self._max_steps:
            return True
        return self._epochs is not None and position.epoch >= self._epochs

    def _step(self, global_batch: GlobalBatch) -> Step[T]:
        device, position = self._comm.device, self._position
        batches = [to_device(batch, device) for batch in global_batch.batches]
        reads_own = self._sharder.reads_own
        assignment = Assignment(self._comm.ranks, global_batch.counts, self._seed, reads_own)
        return Step(position.index, position.epoch, global_batch.last, batches, assignment)

    def _after(self, global_batch: GlobalBatch) -> _Position:
        index, epoch = self._position.index + 1, self._position.epoch
        if not global_batch.last:
            place, turn = global_batch.place, global_batch.turn
            given = self._position.given + sum(global_batch.counts)
            return _Position(index, epoch, place, turn, inside_epoch=True, given=given)
        place = self._sharder.place_after(global_batch)
        return _Position(index, epoch + 1, place, loader_is_there=place.shards is None)


_EMPTY = (
    "The loader is empty: it gives no batches. Check the dataset, and that drop_last does not "
    "drop its only batch."
)


def _nothing_in(start: _Position) -> str:
    if start.inside_epoch:
        return (
            f"The loader gives nothing after step {start.index - 1}, though its epoch had not "
            "ended. Resume with the data that the run began with."
        )
    return _EMPTY if start.epoch == 0 else f"Epoch {start.epoch} has no batches: {ONLY_ONCE}"


def _engines_work(objects: Mapping[str, Any]) -> list[Any]:
    return [one._step_work for one in objects.values() if hasattr(one, "_step_work")]
