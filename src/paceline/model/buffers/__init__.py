"""Buffers: keeping them alike on all processes, and untouched by a dummy batch."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from paceline._torch.autograd import version
from paceline._torch.modules import is_persistent
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.model.buffers.batch_norm import RunningStatistics, norm_layers
from paceline.model.buffers.others import OtherBuffers
from paceline.model.placement import persistent_buffers
from paceline.model.replicas import hashes_of, is_plain
from paceline.tensors.nested import listed
from paceline.tensors.rng import derive_seed

_SETTLING = "the combining of buffers after predict (if it writes to any, run its loop to the end)"
_CHECKING = "the comparison of the processes' buffers"


class BufferSync:
    """BatchNorm's are combined over the batches. The others take one rank's values.

    A step is `watching`, with a `start` for each microbatch; then `changes`, `evidence`, `agree`.

    Attributes:
        unsettled: the last `predict`, until its writes have been combined.
    """

    def __init__(self, comm: Communicator, model: nn.Module, *, bitwise: bool) -> None:
        self.comm = comm
        self.model = model
        self.statistics = RunningStatistics(comm, model, bitwise=bitwise)
        self.others = OtherBuffers(comm, model, bitwise=bitwise)
        self.changes, self.evidence = self.others.changes, self.others.evidence
        self.unsettled: PredictWrites | None = None
        self.in_step = False
        self._started = 0
        self._has_any = self.others.exist or bool(norm_layers(model))

    def begin(self) -> None:
        if self.statistics.exist:
            self.statistics.begin()
        self.others.begin()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Every member calls it."""
        self.settle()
        self.begin()
        self.in_step, self._started = True, 0
        try:
            with self.statistics.watching(), self.others.probing():
                yield
        finally:
            self.in_step = False
        self.statistics.stop()
        self.others.note()

    def start(self, index: int | None) -> None:
        """Before each microbatch: its index, or None if it is empty."""
        self.statistics.start_microbatch(index)
        self._started += 1
        if self._started == 2:
            self.others.note()

    def saved_statistics(self) -> "SavedBuffers":
        return SavedBuffers(self.statistics.layers)

    def start_again(self, statistics: "SavedBuffers") -> None:
        """Before the first microbatch runs again, on rank 0's buffers. Every member calls it."""
        statistics.restore()
        self.others.take_from_main()
        self.begin()
        self._started = 0

    def agree(self, counts: list[int], evidence: Tensor | None) -> None:
        """Every member calls it, once `evidence` has been summed."""
        if self.statistics.exist:
            self.statistics.combine_step(counts)
        if evidence is not None:
            self.others.agree(evidence)

    def settle(self) -> None:
        """Combine what the last `predict` wrote, if that is still to do. Every member calls it."""
        writes, self.unsettled = self.unsettled, None
        if writes is not None:
            writes.combine(self)

    def may_differ(self) -> bool:
        """Whether `settle` may have something to combine, as far as this rank can tell."""
        return self.unsettled is not None and self.unsettled.may_have_written(self)

    def check(self) -> None:
        """Before a save. The model may have run outside this engine. Every member calls it."""
        self.settle()
        buffers = {key: one for key, one in persistent_buffers(self.model) if is_plain(one)}
        mine = dict(zip(buffers, hashes_of(list(buffers.values())), strict=True))
        if not self._has_any or len(set(self.comm.all_gather(_CHECKING, derive_seed(mine)))) == 1:
            return
        first, *others = self.comm.all_gather(_CHECKING, mine)
        keys = [key for key in first if any(other.get(key) != first[key] for other in others)]
        for key, values in self.comm.broadcast(
            _CHECKING, {k: buffers.get(k) for k in keys}
        ).items():
            if key in buffers and buffers[key].shape == values.shape:
                buffers[key].detach().copy_(values)
            else:
                path, _, name = key.rpartition(".")
                setattr(self.model.get_submodule(path), name, values)
        if self.comm.rank == 0:
            warnings.warn(
                f"The buffers {listed(keys, str)} differ between processes, so all now take the "
                "main one's. Run a model that changes its buffers only in its own engine's "
                "backward or predict, or on the same batches everywhere.",
                stacklevel=5,
            )


class PredictWrites:
    """What one `predict` does to buffers. Every rank builds it; on a lone one, `sync` is None.

    Ranks may leave their loops early, so they meet at the end only to recalibrate BatchNorm.
    Anything else waits for the engine's next call.
    """

    def __init__(self, sync: BufferSync | None) -> None:
        self._sync: Callable[[], BufferSync | None] = lambda: None
        self._batches = 0
        self._recalibrates = False
        self._versions: list[int] = []  # The layers', after the latest batch.
        self._ran: set[int] = set()
        self._overwritten: set[int] = set()  # Layers that the script changed outside the function.
        if sync is not None and not sync.in_step and (sync.others.exist or sync.statistics.exist):
            sync.settle()
            sync.begin()
            self._sync = weakref.ref(sync)  # A circle would keep the model alive.
            sync.unsettled = self

    def batch(self, counts: list[int], is_real: bool) -> contextlib.AbstractContextManager[None]:
        """Put around each call of the function. `counts` has each rank's batches in this round."""
        if (sync := self._sync()) is None:
            return contextlib.nullcontext()
        if sync.unsettled is self:
            return self._noting(sync, counts, is_real)
        return _warning_of_writes(sync)

    def finish(self, *, counts_are_true: bool) -> None:
        """When this rank's loop has run out."""
        sync = self._sync()
        if sync is not None and sync.unsettled is self and self._batches:
            sync.others.note()
            if self._recalibrates and counts_are_true:
                sync.settle()

    def may_have_written(self, sync: BufferSync) -> bool:
        """A rank without a batch cannot tell."""
        if self._ran or not self._batches:
            return True
        return (evidence := sync.others.evidence()) is not None and bool(evidence.any())

    def combine(self, sync: BufferSync) -> None:
        comm, statistics = sync.comm, sync.statistics
        overwritten = self._overwritten | statistics.changed_since(self._versions)
        evidence = sync.others.evidence()
        written = evidence.cpu() if evidence is not None and evidence.any() else None
        found = comm.all_gather(_SETTLING, (self._batches, self._ran, overwritten, written))
        batches, ran, left_alone, everyones = zip(*found, strict=True)
        with comm.tracked(_SETTLING):
            statistics.combine(batches, set().union(*ran).difference(*left_alone))
        if some := [one for one in everyones if one is not None]:
            sync.others.adopt(torch.stack(some).sum(0))

    @contextlib.contextmanager
    def _noting(self, sync: BufferSync, counts: list[int], is_real: bool) -> Iterator[None]:
        statistics, is_first = sync.statistics, not self._batches
        if is_first:
            sync.begin()
        self._overwritten |= statistics.changed_since(self._versions)
        earlier = statistics.versions()
        if not is_real:  # What a dummy batch writes is undone, but its versions stay.
            yield
            self._versions = statistics.versions()
            return
        with statistics.watching(), sync.others.probing() if is_first else contextlib.nullcontext():
            statistics.start_microbatch(self._batches, spare=self._overwritten)
            yield
        if ran := statistics.changed_since(earlier):
            statistics.stop(on_host=True)  # There may be thousands.
        statistics.discard()
        self._ran |= ran
        self._versions = statistics.versions()
        self._batches += 1
        if is_first:  # A rank without a batch would not know to come.
            self._recalibrates = bool(ran) and all(counts)
        if self._batches.bit_count() == 1:  # Now and then, in case the loop is left early.
            sync.others.note()


@contextlib.contextmanager
def _warning_of_writes(sync: BufferSync) -> Iterator[None]:
    earlier = [(key, buffer, version(buffer)) for key, buffer in persistent_buffers(sync.model)]
    yield
    if keys := [key for key, buffer, was in earlier if version(buffer) != was]:
        warnings.warn(
            f"The function given to predict changes the buffers {listed(keys, str)}, and the "
            "engine had another call before that loop ended. So each process keeps only its own "
            "changes. Run the loop to its end first.",
            stacklevel=1,
        )


class SavedBuffers:
    """Of a sharded buffer it keeps the shard, since one rank may do this without the others."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._kept = [
            (module, name, buffer, local(buffer).clone())
            for model in models
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name) and not buffer.is_meta
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._kept:
            # Through `data`, which keeps the version that says whether it ran.
            local(buffer).data.copy_(values.detach())
            module._buffers[name] = buffer
