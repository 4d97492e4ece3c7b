"""Processes that split a model must be given the same batches, and all others their own."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from paceline.data import Step
from paceline.data.checks import fingerprint_batch
from paceline.group import Communicator
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import map_tensors, named_fields

_COMPARABLE = (Tensor, np.ndarray, np.generic, str, bytes, int, float)


class InputCheck:
    """Otherwise each would compute with a mix of theirs, and nothing would fail."""

    def __init__(self, comm: Communicator, data: Communicator) -> None:
        self._comm = comm
        self._data = data
        self._lists = 0
        self._read = False

    def check(self, step: Any) -> None:
        self._check_alike(step)
        if self._data.size > 1 and isinstance(step, list | tuple):
            self._lists += 1
            if self._lists.bit_count() == 1:  # Calls 1, 2, 4, 8: a steady step pays nothing.
                self._check_distinct(step)

    def _check_distinct(self, batches: Any) -> None:
        """No error: equal batches may be placeholders, for a loss that draws its own samples."""
        parts = list(_leaves(batches))
        has_data = any(isinstance(part, Tensor | np.ndarray | str) for part in parts)
        is_known = has_data and all(isinstance(part, _COMPARABLE) for part in parts)
        found = self._data.all_gather("backward", fingerprint_batch(parts) if is_known else None)
        if is_known and len(set(found)) == 1 and self._data.rank == 0:
            warnings.warn(
                f"backward got the same {len(batches)} batches on all {self._data.size} processes, "
                f"so each counts {self._data.size} times. A list holds this process's batches "
                "alone: pass world.split(batches), or a Step.",
                stacklevel=4,
            )

    def _check_alike(self, step: Any) -> None:
        """Seeds and shapes each time; values only once, since reading them waits for a GPU."""
        if self._comm.size == 1 or not isinstance(step, Step | list | tuple):
            return
        digest, what = xxhash.xxh3_64(), "backward"
        if isinstance(step, Step):
            digest.update(repr(step._assignment.seed).encode())
            step, what = step.batches, f"backward of step {step.index}"
        for batch in step:
            map_tensors(functools.partial(self._add, digest), batch)
        if len(set(self._comm.all_gather(what, digest.intdigest()))) > 1:
            raise ValueError(
                f"Processes {self._comm.ranks} split one model, but got different batches or seeds "
                f"for {what}. Call paceline.seed(world) first, and build Steps over grid.data."
            )
        self._read = True

    def _add(self, digest: xxhash.xxh3_64, part: Any) -> Any:
        if type(part) is Tensor and not (part.is_nested or part.is_sparse):
            digest.update(repr(part.shape).encode())
            if not self._read and part.numel():
                digest.update(as_bytes(part.detach().cpu().contiguous()).numpy().data)
        return part


def _leaves(value: Any) -> Iterator[Any]:
    if callable(getattr(value, "to_dict", None)):  # A graph, or a TensorDict.
        value = value.to_dict()
    fields = value if isinstance(value, Mapping) else named_fields(value)
    if fields or isinstance(value, list | tuple | Mapping):
        for part in value if isinstance(value, list | tuple) else fields.values():
            yield from _leaves(part)
    elif value is not None:
        yield value
