"""`gather_for_metrics`: any structure, joined sample by sample, without the loader's padding."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from paceline.compat.data import loops
from paceline.compat.utils.operations import collect, join_rows
from paceline.compat.utils.structures import honor_type, leaves
from paceline.tensors.nested import refill


def gather_for_metrics(value: Any, as_objects: bool) -> Any:
    is_launched = loops.world().launched
    shares = collect("gather_for_metrics", value)
    loop = loops.current_loop()
    found = loop.layout if loop else loops.BatchLayout()
    sizes = found.sizes
    if found.repeats and (not found.dummies or len(shares) < loops.world().size):
        # Repeats go to the last ranks of a padded global batch; `collect` has left out dummies.
        shares = shares[: loops.world().size - len(found.repeats)]
        sizes = sizes and sizes[: len(shares)]
    full = loop.loader.total_batch_size if loop and loop.is_last else None
    joiner = _Joiner(sizes, found.keep, full and full // loops.world().size * len(shares))
    if not is_launched:
        return joiner.alone(value)
    if as_objects and not isinstance(shares[0], Mapping):
        return joiner.samples(shares)
    return joiner.join(shares)


@dataclasses.dataclass(frozen=True)
class _Joiner:
    sizes: tuple[int, ...] | None
    keep: int | None
    full: int | None  # The last global batch's samples, had the data not run out.

    def trim(self, rows: Any) -> Any:
        total = sum(self.sizes or ())
        if total and len(rows) == self.full:  # Trainer repeats a loss for a whole batch.
            return rows[: self.keep or total]
        if self.keep is None:
            return rows
        per_sample, rest = divmod(len(rows), total)  # Several, for flattened tokens.
        return rows[: self.keep * (1 if rest else per_sample)]

    def alone(self, value: Any) -> Any:
        """Without other processes, only a tensor that fills a whole batch can be too long."""
        if isinstance(value, Tensor):
            return self.trim(value) if value.ndim else value
        if isinstance(value, Mapping):
            return refill(value, {key: self.alone(item) for key, item in value.items()})
        if isinstance(value, list | tuple) and not self._holds_samples([value]):
            return honor_type(value, map(self.alone, value))
        return value

    def join(self, shares: list[Any]) -> Any:
        first = shares[0]
        if all(share is None for share in shares):
            return None
        if all(isinstance(share, Tensor) for share in shares):
            return self.trim(join_rows(shares).detach())
        if all(isinstance(share, np.ndarray) for share in shares):
            return self.trim(np.concatenate([np.atleast_1d(share) for share in shares]))
        if all(isinstance(share, Mapping) for share in shares):
            if any(share.keys() != first.keys() for share in shares):
                raise ValueError(
                    f"gather_for_metrics got the keys {[list(share) for share in shares]} from "
                    "the processes. Give every process the same keys."
                )
            return refill(first, {key: self.join([one[key] for one in shares]) for key in first})
        if all(isinstance(share, list | tuple) for share in shares):
            if self._holds_samples(shares):
                return self.samples(shares)
            return honor_type(first, [self.join(list(one)) for one in zip(*shares, strict=True)])
        if dataclasses.is_dataclass(first) and all(type(one) is type(first) for one in shares):
            joined = copy.copy(first)
            for field in dataclasses.fields(first):
                column = self.join([getattr(share, field.name) for share in shares])
                object.__setattr__(joined, field.name, column)
            return joined
        return shares[: self.keep]

    def samples(self, shares: list[Any]) -> list[Any]:
        return [sample for share in shares for sample in share][: self.keep]

    def _holds_samples(self, shares: list[Any]) -> bool:
        """Whether a sequence is `[sample, sample, ...]` rather than `(predictions, labels)`."""
        if len({len(share) for share in shares}) > 1:
            return True
        items = [item for share in shares for item in share]
        batchlike = (Tensor, np.ndarray, list, tuple, Mapping)
        if isinstance(shares[0], tuple):
            return not any(isinstance(item, batchlike) or item is None for item in items)
        arrays = [[leaf for leaf in leaves(one) if isinstance(leaf, Tensor)] for one in shares]
        if not any(arrays):
            return True
        records = all(isinstance(item, Mapping) for item in items)
        if self.sizes is not None:
            pairs = list(zip(arrays, self.sizes, strict=True))
            batched = all(one.shape[:1] == (size,) for found, size in pairs for one in found)
            if any(size != len(shares[0]) for size in self.sizes):
                return records and not batched
            alike = len({(one.ndim, one.dtype) for found in arrays for one in found}) == 1
            plain = all(isinstance(item, Tensor) for item in items)
            if not batched and (not plain or (alike and items[0].ndim > 0)):
                return True
        ragged = len({tuple(one.shape for one in found) for found in arrays}) > 1
        return records or (ragged and self.sizes is None)
