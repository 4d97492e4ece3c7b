"""The bytes that one process sends, as the usual ring algorithms would."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from paceline.parallel.axes import Axes

_NAMES = ("pipeline", "data", "context", "tensor")  # As in `Axes.shape`.


class Traffic:
    def __init__(self) -> None:
        self._sent: Counter[tuple[tuple[int, ...], bool]] = Counter()

    def add(self, collective: str, ranks: Sequence[int], size: float) -> None:
        """`size` is that of this rank's input. Any other `collective` sends just that much.

        An "exchange" along the data axis is one of tokens, for their experts.
        """
        name, others = collective.replace("_", ""), len(ranks) - 1
        if "allgather" in name:
            size *= others
        elif "allreduce" in name:
            size *= 2 * others / len(ranks)
        elif "reducescatter" in name or "alltoall" in name:
            size *= others / len(ranks)
        self._sent[tuple(ranks), name == "exchange"] += int(size)

    def clear(self) -> None:
        self._sent.clear()

    def by_axis(self, axes: Axes) -> dict[str, int]:
        """A group that spans several axes counts for the outermost."""
        found: Counter[str] = Counter()
        for (ranks, is_exchange), size in self._sent.items():
            places = np.unravel_index(ranks, (axes.grid.context.size, *axes.shape[1:]))
            spanned = (name for name, at in zip(_NAMES, places, strict=True) if len(set(at)) > 1)
            axis = next(spanned, "data")
            found["expert" if is_exchange and axis == "data" else axis] += size
        return dict(+found)
