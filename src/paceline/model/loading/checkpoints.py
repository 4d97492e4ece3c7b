"""A checkpoint, Paceline's or torch.distributed.checkpoint's, as a source of weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from paceline.checkpoint.format.reader import Reader, StoredTensor
from paceline.checkpoint.frozen import check_frozen
from paceline.checkpoint.weights import model_name, open_checkpoint, tensors_of
from paceline.group import Communicator
from paceline.model.loading.files import WeightEntry
from paceline.tensors.sharded import ShardedValue
from paceline.urls import Location


class StoredModel:
    """Every rank builds it, and verifies its share of the files.

    Attributes:
        left_out: the frozen weights of a save with `trainable_only`.
    """

    def __init__(self, comm: Communicator, path: Location, name: str | None) -> None:
        self._comm = comm
        self._reader = reader = open_checkpoint(path, comm)
        self.close = reader.close
        self._name = model_name(reader, name, "name=")
        self.left_out = reader.notes("frozen").get(self._name, {})

    def entries(self) -> dict[str, WeightEntry]:
        """Tied keys have one entry."""
        reader, tensors = self._reader, tensors_of(self._reader, self._name)
        entries = {
            one: WeightEntry(
                one.shape, one.dtype, partial(reader.read, one), partial(_fill, reader, one)
            )
            for one in tensors.values()
        }
        return {key: entries[one] for key, one in tensors.items()}

    def check_left_out(self, state: Mapping[str, Any], unfilled: set[str]) -> None:
        try:
            check_frozen(self._comm, "load_weights", self.left_out, state, unfilled)
        except ValueError as error:
            raise ValueError(f"{self._reader.folder} does not fit this model. {error}") from None


def _fill(reader: Reader, stored: StoredTensor, target: Tensor | ShardedValue) -> None:
    reader.fill(stored, ShardedValue.of(target).shards)
