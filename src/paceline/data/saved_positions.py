"""Whether a position that `Steps` saved fits this run, and this process's place in it."""

import copy
from typing import Any

from paceline.data.checks import fingerprint_batch
from paceline.data.sharder import BatchSharder
from paceline.data.source import Place
from paceline.data.step_sizes import StepSizes, first_difference, within_run
from paceline.group import PerProcess


class PositionFit:
    def __init__(
        self, sharder: BatchSharder, sizes: StepSizes, max_steps: int | None, ranks: int
    ) -> None:
        self._sharder = sharder
        self._sizes = sizes
        self._max_steps = max_steps
        self._ranks = ranks

    def fixed(self) -> dict[str, Any]:
        """What a resumed run must find unchanged, whatever it skips."""
        own, shards = self._sharder.reading == "own", self._sharder.shards
        fit = self._sharder.shape | {"own_readers": self._ranks if own else None}
        return fit if shards is None else fit | {"shards": shards.count}

    def saved_sizes(self, index: int) -> int | list[tuple[int, int]]:
        """Of a function, only the steps so far: a change to later ones simply takes effect."""
        return self._sizes.fixed or self._sizes.changes(0, within_run(index, self._max_steps))

    def other_sizes(self, state: dict[str, Any]) -> str | None:
        """A line for an error, where the saved run had another `batches_per_step`."""
        saved, fixed, index = state["fit"]["batches_per_step"], self._sizes.fixed, state["index"]
        if isinstance(saved, int) and fixed is not None:
            return None if saved == fixed else f"batches_per_step: saved {saved}, now {fixed}"
        end = within_run(index, self._max_steps)
        then = [one for one in ([(0, saved)] if isinstance(saved, int) else saved) if one[0] < end]
        found = first_difference(then, self._sizes.changes(0, end))
        return found and f"batches_per_step at step {found[0]}: saved {found[1]}, now {found[2]}"

    def given(self, state: dict[str, Any], place: Place) -> int:
        """Earlier releases did not save it, and their steps were all of one size."""
        if "given" in state:
            return int(state["given"])
        if self._sharder.reading != "own" or self._sharder.batches is None:
            return place.taken
        per_step: int = state["fit"]["batches_per_step"]
        return int(state["index"] % -(-self._sharder.batches // per_step)) * per_step

    def other_data(self, state: dict[str, Any], own_seed: int) -> str | None:
        """A warning, where the loader was built over other rows than the saved run's."""
        then, now = state.get("data"), self._sharder.data
        if self._is_from_before_own(state):
            return (
                "The saved run did not know that this stream is split between processes, so it "
                "passed over most of its rows. From here on, each row counts."
            )
        if state["fit"]["own_readers"] != self.fixed()["own_readers"]:
            return None
        seed = state["seed"] if then is None else then["seed"]
        if then is None:  # The first release saved no fingerprints.
            differs = self._sharder.has_subset and state["seed"] != own_seed
        else:  # Under one seed, rows that differ have more likely just moved, as paths do.
            other_rows = then["rows"] != now["rows"] and seed != now["seed"]
            differs = then["indices"] != now["indices"] or other_rows
        if not differs:
            return None
        cure = "Split or shuffle the data with a generator that has a fixed seed."
        if seed != now["seed"]:
            cure = (
                f"That run had the seed {seed}, and this one has {now['seed']}. "
                f"Call paceline.seed(world, {seed}) before you build or split the data."
            )
        return (
            f"The loader {'may hold' if then is None else 'holds'} other rows than in the saved "
            f"run, as after another random split. Training may now see held-out rows. {cure}"
        )

    def _is_from_before_own(self, state: dict[str, Any]) -> bool:
        """The first release did not look into wrappers, and read them as "all"."""
        is_old = "data" not in state and state["fit"]["own_readers"] is None
        return is_old and self._sharder.wraps_split

    def saved_place(self, state: dict[str, Any]) -> Place:
        """This process's place in a saved state. Raises where the state does not fit."""
        if "fit" not in state:
            raise ValueError(f"A state with the keys {list(state)} was not saved from Steps.")
        saved, current = dict(state["fit"]), self.fixed()
        if is_old := self._is_from_before_own(state):
            saved |= {name: current[name] for name in ("own_readers", "samples")}
        same_readers = saved["own_readers"] == current["own_readers"]
        if not (same_readers or state["inside_epoch"]):  # Between epochs, all start afresh.
            saved |= {name: current[name] for name in ("own_readers", "samples")}
        lines = [
            f"{words}: saved {saved.get(name)}, now {current.get(name)}"
            for name, words in _FIT_WORDS.items()
            if saved.get(name) != current.get(name)
        ]
        cure = _AS_IT_BEGAN
        if other_sizes := self.other_sizes(state):
            lines, cure = [other_sizes, *lines], f"{cure} {_SKIP_SETTINGS}"
        if lines:
            shown = "".join(f"\n  {line}" for line in lines)
            raise ValueError(f"The saved position does not fit these Steps.{shown}\n{cure}")
        place = state["place"]
        if not same_readers:
            return Place()
        if self._sharder.shards is not None:
            return _with_shards(self._sharder.shards.own, place)
        if isinstance(place, PerProcess):
            own = current["own_readers"] is not None
            has_own = own and place.value is not None
            place = place.value if has_own or place.saved is None else place.saved[0]
        if is_old:
            place = place | {"order": None}
        if place["state"] is not None and not self._sharder.has_state:
            return Place(place["taken"])
        return Place(**place)


def place_as_state(place: Place) -> dict[str, Any]:
    state = dict(vars(place))
    for batch in state.pop("ahead"):
        state["coming"] = fingerprint_batch(batch)
    shards, state = state.pop("shards"), copy.deepcopy(state)
    if shards is not None:
        state["shards"] = {index: place_as_state(one) for index, one in shards.items()}
    return state


def _with_shards(own: range, places: PerProcess) -> Place:
    """This rank's place, from those of the ranks that read its shards in the saved run."""
    saved = [one for one in (*(places.saved or ()), places.value) if one is not None]
    if "shards" not in saved[-1]:  # It had not begun.
        return Place()
    found = {index: one for place in saved for index, one in place["shards"].items()}
    if missing := [index for index in own if index not in found]:
        raise ValueError(
            f"The saved position lacks shard {missing[0]}, which another process read. Save and "
            "load the Steps with Checkpoints, which keeps every process's part."
        )
    return Place(saved[-1]["taken"], shards={index: Place(**found[index]) for index in own})


_FIT_WORDS = {
    "samples": "dataset length",
    "batch_size": "batch size",
    "own_readers": "processes that read their own share",
    "shards": "count of Shards",
}
_AS_IT_BEGAN = (
    "Use the data and settings that the run began with, or load the other state without the steps."
)
_SKIP_SETTINGS = (
    "To go on from the saved position with the script's batches_per_step, load with "
    'skip=("steps.settings",), with your name for the Steps.'
)
