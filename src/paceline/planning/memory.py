"""Every allocation and release of a tensor's memory, and the peak that they add up to."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline._torch.tensors import local, storage_id
from paceline.planning.figures import Kind


@dataclass(eq=False, slots=True)
class Block:
    """One storage.

    Attributes:
        kind: None for what would not be on an accelerator, such as a dataset.
        is_fake: whether its values were never computed.
    """

    size: int
    kind: Kind | None
    is_fake: bool = False


class Ledger:
    """What a block is may show only later, so the peak is found at the end.

    Attributes:
        making: the kind of whatever is allocated now. None outside a step.
    """

    def __init__(self) -> None:
        self.making: Kind | None = None
        self._blocks: dict[int, Block] = {}
        self._changes: list[tuple[Block, int, bool]] = []  # With whether it came in a step.

    def block(self, tensor: Tensor) -> Block:
        if (block := self._blocks.get(key := storage_id(tensor))) is None:
            storage = tensor.untyped_storage()
            self._blocks[key] = block = Block(0, self.making)
            self._resize(block, storage.nbytes())
            weakref.finalize(storage, self._free, key).atexit = False
        return block

    def block_of(self, storage: torch.UntypedStorage) -> Block:
        return self.block(torch.empty(0, dtype=torch.uint8).set_(storage))

    def note_resize(self, storage: torch.UntypedStorage, size: int) -> None:
        """FSDP frees and gathers weights so."""
        block = self.block_of(storage)
        block.kind = "gathered weights"
        self._resize(block, size)

    def label(self, values: Iterable[Any], kind: Kind) -> None:
        for tensor in (local(one) for one in values if isinstance(one, Tensor)):
            if is_stored(tensor):
                self.block(tensor).kind = kind

    def peak(self) -> tuple[dict[Kind, int], int]:
        """Its bytes by kind, and the largest of its activations."""
        total, most, end = 0, 0, 0
        for number, (block, change, is_in_step) in enumerate(self._changes, 1):
            total += change if block.kind else 0
            if is_in_step and total > most:
                most, end = total, number
        sizes: Counter[Block] = Counter()
        for block, change, _ in self._changes[:end]:
            sizes[block] += change
        by_kind: Counter[Kind] = Counter()
        for block, size in sizes.items():
            by_kind.update({block.kind: size} if block.kind else {})
        made = (change for block, change, _ in self._changes if block.kind == "activations")
        return dict(by_kind), max(made, default=0)

    def _resize(self, block: Block, size: int) -> None:
        self._changes.append((block, size - block.size, self.making is not None))
        block.size = size

    def _free(self, key: int) -> None:
        self._resize(self._blocks.pop(key), 0)


def is_stored(tensor: Tensor) -> bool:
    """Whether it is a dense tensor with memory of its own."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.is_cpu and tensor.layout is torch.strided
