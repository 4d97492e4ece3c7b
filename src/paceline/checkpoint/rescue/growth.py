"""Agreeing on the step after which all ranks save and leave, so that the job can grow.

The launchers' word reaches the ranks in different steps. So each reports it in a store, and from
then on looks there after every step. Once all have reported, the first to see that names a step a
little ahead. No rank can have passed it, since each step needs the rank that names it.
"""

from collections.abc import Callable

import torch.distributed as dist

_STEPS_AHEAD = 3  # One is enough on CPUs. A host may be a step ahead of its accelerator.


class Growth:
    def __init__(self, open_store: Callable[[], dist.Store], size: int) -> None:
        self._open_store, self._size = open_store, size
        self._store: dist.Store | None = None
        self._steps = 0
        self._due: int | None = None

    def is_due(self, is_asked: bool) -> bool:
        """Every rank calls it after the same steps. Until it `is_asked`, it sends nothing."""
        self._steps += 1
        if self._store is None and is_asked:
            self._store = self._open_store()
            self._store.add("growing", 1)
        if (store := self._store) and self._due is None and store.add("growing", 0) == self._size:
            self._due = int(store.compare_set("grow after", "", str(self._steps + _STEPS_AHEAD)))
        return self._steps == self._due
