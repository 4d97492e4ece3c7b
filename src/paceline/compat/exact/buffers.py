"""A model's buffers, as one process would have left them."""

import contextlib

from torch import nn

from paceline.group import Communicator
from paceline.model.buffers import BufferSync, SavedBuffers


class Buffers:
    """They are combined after each backward pass as the engine does after a step."""

    def __init__(self, data: Communicator, model: nn.Module) -> None:
        self._sync = BufferSync(data, model, bitwise=False)
        self._watching = contextlib.ExitStack()
        self._before_dummy: SavedBuffers | None = None
        self._is_watching = False

    def watch(self, is_dummy: bool) -> None:
        self._before_dummy = SavedBuffers([self._sync.model]) if is_dummy else None
        self._watching.enter_context(self._sync.watching())
        self._sync.start(None if is_dummy else 0)
        self._is_watching = True

    def has_changed(self) -> bool:
        return self._is_watching and bool(self._sync.statistics.changed_since())

    def stop(self) -> bool:
        """Whether it was watching."""
        if self._before_dummy is not None:
            self._before_dummy.restore()
        was_watching, self._before_dummy, self._is_watching = self._is_watching, None, False
        self._watching.close()
        return was_watching

    def combine(self, counts: list[int]) -> None:
        sync, comm = self._sync, self._sync.comm
        with comm.agreed(f"the combining of buffers after backward{sync.changes()}"):
            pass
        with comm.tracked("the combining of buffers"):
            if (evidence := sync.evidence()) is not None:
                comm.tensors.all_reduce(evidence)
            sync.agree(counts, evidence)
