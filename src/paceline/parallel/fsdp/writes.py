"""The user's function's writes to a unit's weights, which would be lost when the unit is freed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import version
from paceline._torch.fsdp import Record
from paceline._torch.tensors import local, storage_id
from paceline.group import Communicator
from paceline.model.parameters import Successor
from paceline.model.replicas import WriteMerger
from paceline.parallel.registry import Attempt

_WHAT = "the end of a forward pass through the sharded units"
_MARK = "_paceline_data_was_taken"


class GatheredParameter(Successor, nn.Parameter):
    """A write through `data` does not raise the version, so taking `data` counts as one."""

    @property
    def data(self) -> Tensor:
        # The compiler also takes it, to describe its inputs.
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_compiling():
            self.__dict__[_MARK] = True
        return Tensor.data.__get__(self)  # type: ignore[attr-defined,no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.__dict__[_MARK] = True
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


class GatheredWrites:
    """Keeps a copy of each written weight until the function returns, and then stores its shard.

    Args:
        join: makes sure that the current function ends with `store`.

    Attributes:
        stored: the shards that have ever been changed so.
    """

    def __init__(
        self,
        comm: Communicator,
        merger: WriteMerger,
        records: list[Record],
        join: Callable[[], None],
    ) -> None:
        self._comm = comm
        self._records = records
        self._join = join
        self._merger = merger
        self._versions: dict[Record, int] = {}  # Of those that are gathered.
        self._kept: dict[Record, Tensor] = {}
        self.stored: set[Tensor] = set()
        for record in records:
            if record.is_plain() and not record.is_split():
                vars(record.sharded)["_owner"] = _Owner(self, record)

    def after_gathering(self, records: list[Record]) -> None:
        for record in filter(Record.is_plain, records):
            whole = record.whole
            if type(whole) is nn.Parameter:
                whole.__class__ = GatheredParameter
            if record in self._kept:
                record.buffer.copy_(self._kept[record])
            self._versions[record] = version(whole)

    def before_freeing(self, records: list[Record]) -> None:
        for record in records:
            self._keep(record)
            self._versions.pop(record, None)

    def read(self, record: Record) -> Tensor | None:
        """This rank's own values of the whole weight, if it has written to it."""
        self._keep(record)
        return record.unflattened(self._kept[record]) if record in self._kept else None

    def write(self, record: Record, values: Tensor) -> None:
        self._join()
        self._kept[record] = record.flattened(values)
        if record in self._versions:
            record.buffer.copy_(self._kept[record])

    def forget(self) -> None:
        self._kept.clear()

    @torch.no_grad()
    def store(self, attempt: Attempt) -> bool:
        """Every member calls it. Gives whether this rank changed a weight for the first time."""
        for record in self._versions:
            self._keep(record)
        comm, kept, self._kept = self._comm, self._kept, {}
        if comm.size > 1:
            with comm.agreed(_WHAT, len(kept)) as anywhere:
                if not anywhere:
                    return False
        mine = [number for number, record in enumerate(self._records) if record in kept]
        found_new = False
        for number in sorted(set().union(*comm.all_gather(_WHAT, mine))):
            record = self._records[number]
            with comm.tracked(_WHAT):
                before = record.gather()
            after, weight = kept.get(record, before), record.sharded
            if is_new := attempt == "probe" and weight not in self._merger.probed:
                found_new |= not torch.equal(after, before)
                after = after if comm.rank == 0 else before  # The others will run again.
            repeats = attempt == "again" and comm.rank == 0
            merged = self._merger.merge(weight, before, after, ran=not is_new, repeats=repeats)
            if not torch.equal(merged, before):
                record.store(merged, where=merged != before)
                self.stored.add(weight)
            if attempt == "again":
                self._merger.probed.add(weight)
        self._merger.warn()
        return found_new

    def _keep(self, record: Record) -> None:
        if record not in self._versions:
            return
        whole = record.whole
        if whole.__dict__.pop(_MARK, False) or version(whole) != self._versions[record]:
            record.reattach()
            whole.__dict__.pop(_MARK, None)
            self._kept[record] = record.buffer.clone()
            self._versions[record] = version(whole)


class _Owner:
    """A shard's `GlobalTensor._owner`."""

    def __init__(self, writes: GatheredWrites, record: Record) -> None:
        self._writes, self._record = weakref.proxy(writes), weakref.ref(record)

    def holds(self, tensor: Tensor) -> bool:
        """False for the old `data` of a weight that has got new. Empty shards are told apart."""
        record = self._record()
        return record is not None and storage_id(local(tensor)) == storage_id(local(record.sharded))

    def read(self) -> Any:
        return self._writes.read(self._record())

    def write(self, values: Tensor) -> None:
        self._writes.write(self._record(), values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the shard has none.
