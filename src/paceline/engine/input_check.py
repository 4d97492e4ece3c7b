"""Processes that run one model together must be given the same batches."""

import functools
from typing import Any

import xxhash
from torch import Tensor

from paceline.data import Step
from paceline.group import Communicator
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import map_tensors


class InputCheck:
    """Otherwise each would compute with a mix of theirs, and nothing would fail."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._read = False

    def check(self, step: Any) -> None:
        """Seeds and shapes each time; values only once, since reading them waits for a GPU."""
        if self._comm.size == 1 or not isinstance(step, Step | list | tuple):
            return
        digest, what = xxhash.xxh3_64(), "backward"
        if isinstance(step, Step):
            _, _, seed = step._assignment
            digest.update(repr(seed).encode())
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
