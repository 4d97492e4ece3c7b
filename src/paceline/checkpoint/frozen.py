"""`trainable_only`: leaving frozen weights out of a save, and recognising them at a load.

A weight is left out only while it is as the script made it, since the restarted script must make
it again. So a layer that was trained and then frozen is stored, and so is an EMA copy.
"""

from collections.abc import Collection, Mapping
from typing import Any

from paceline.checkpoint.agreement import together
from paceline.checkpoint.fingerprints import (
    Partial,
    fingerprint,
    partial_fingerprint,
    quick_sums,
    roundings,
)
from paceline.checkpoint.format.tensors import held
from paceline.checkpoint.format.values import dtype_name, dtype_named
from paceline.checkpoint.objects import Stateful, place_of_weights, weights_of
from paceline.group import Communicator
from paceline.tensors.nested import listed
from paceline.tensors.sharded import ShardedValue

Records = dict[str, dict[str, Any]]  # By key: a weight's shape, dtype and fingerprints.


class FrozenWeights:
    """Of one engine or module."""

    def __init__(self, name: str, obj: Stateful) -> None:
        self._name, self._obj = name, obj
        self._records: Records = {}
        self._is_begun = False
        self._note_start()

    def before_load(self) -> None:
        """A restarted script will have made its weights by this point."""
        if not self._is_begun:
            self._note_start()
        self._is_begun = True

    def _note_start(self) -> None:
        live, self._unfilled = self._frozen()
        self._sums = quick_sums(live)

    def loaded(self, left_out: Records | None) -> None:
        """What a save has had to store, the next ones must store too."""
        self._unfilled = set()
        if left_out is not None:
            self._sums = {key: sums for key, sums in self._sums.items() if key in left_out}

    def to_leave_out(self, comm: Communicator, what: str) -> tuple[Records, list[str]]:
        """Also the frozen weights that have just been found changed. Every rank calls it."""
        live: dict[str, ShardedValue] = {}

        def look() -> tuple[list[str], list[str]]:
            frozen, _ = self._frozen()
            live.update({k: v for k, v in frozen.items() if k in self._sums or k in self._unfilled})
            sums = quick_sums(live)
            self._sums = {key: self._sums.get(key, now) for key, now in sums.items()}
            return list(live), [key for key, now in sums.items() if now != self._sums[key]]

        found = together(comm, what, look)
        changed = sorted({key for _, keys in found for key in keys})
        kept = set.intersection(*(set(keys) for keys, _ in found)).difference(changed)
        self._is_begun, self._unfilled = True, set()
        self._sums = {key: sums for key, sums in self._sums.items() if key in kept}
        if new := sorted(kept - self._records.keys()):
            wanted = {key: roundings(live[key].dtype) for key in new}
            for key, prints in _fingerprints(comm, what, live, wanted).items():
                shape, dtype = list(live[key].shape), dtype_name(live[key].dtype)
                self._records[key] = {"shape": shape, "dtype": dtype, "fingerprints": prints}
        return {key: self._records[key] for key in self._sums}, changed

    def _frozen(self) -> tuple[dict[str, ShardedValue], set[str]]:
        """Those with values, and the keys of those without."""
        weights = weights_of(self._obj)
        assert weights is not None
        keys = weights.frozen - weights.unfilled
        live = {k: held(one, (self._name, k)) for k, one in weights.state.items() if k in keys}
        return live, weights.frozen & weights.unfilled


def without(tree: Any, obj: Stateful, keys: Collection[str]) -> Any:
    """The state of an engine or module, less these weights."""
    if place := place_of_weights(obj):
        return tree | {place[0]: {k: one for k, one in tree[place[0]].items() if k not in keys}}
    return {key: one for key, one in tree.items() if key not in keys}


def check_frozen(
    comm: Communicator, what: str, records: Records, state: Mapping[str, Any], unfilled: set[str]
) -> None:
    """Raises unless `state` has the weights that a save left out. Every rank calls it."""
    if empty := [key for key in records if key in unfilled]:
        raise ValueError(
            f"It leaves out frozen weights, and nothing has filled {listed(empty, str)}. "
            "First load the base model, with engine.load_weights(path, strict=False)."
        )
    wanted: dict[str, list[str]] = {}
    for key, record in records.items():
        if key in state and list(state[key].shape) == record["shape"]:
            # The narrower dtype of the two, if the other can have been rounded to it.
            ours, theirs = roundings(state[key].dtype), record["dtype"]
            if common := [theirs] * (theirs in ours) or ours[:1] * (
                ours[0] in record["fingerprints"]
            ):
                wanted[key] = common
    live = {key: held(state[key], (key,)) for key in wanted}
    found = _fingerprints(comm, what, live, wanted)
    same = {key for key in found if found[key].items() <= records[key]["fingerprints"].items()}
    if others := [key for key in records if key not in same]:
        raise ValueError(
            f"It leaves out frozen weights, and {len(others)} of those {len(records)} are other "
            f"ones here: {listed(others, str)}. First give the model the base weights that the "
            "run had."
        )


def _fingerprints(
    comm: Communicator, what: str, live: Mapping[str, ShardedValue], wanted: dict[str, list[str]]
) -> dict[str, dict[str, str]]:
    def compute() -> dict[tuple[str, str], Partial]:
        pairs = ((key, dtype) for key, dtypes in wanted.items() for dtype in dtypes)
        return {(k, dtype): partial_fingerprint(live[k], dtype_named(dtype)) for k, dtype in pairs}

    ranks = together(comm, what, compute)
    return {
        key: {dtype: fingerprint(rank[key, dtype] for rank in ranks) for dtype in dtypes}
        for key, dtypes in wanted.items()
    }
