"""A model's weights as a whole, however they are spread."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline.group.communicator import Link
from paceline.tensors.sharded import Pieces


@torch.no_grad()
def whole_weights(model: nn.Module, link: Link) -> dict[str, Any]:
    """A CPU copy on the main process, gathered a tensor at a time. Tied weights stay tied."""
    link.barrier("weights")
    whole: dict[str, Any] = {}
    copies: dict[int, Any] = {}
    with link.guarded("weights"):
        for key, value in model.state_dict(keep_vars=True).items():
            if not isinstance(value, Tensor):
                whole[key] = value
                continue
            if id(value) not in copies:
                full = value
                if hasattr(value, "full_tensor"):  # NCCL cannot gather a shard from the CPU.
                    full = value.to(link.connection.device).full_tensor()  # type: ignore[attr-defined]
                copies[id(value)] = full.detach().to("cpu", copy=True) if link.rank == 0 else None
            whole[key] = copies[id(value)]
    return whole if link.rank == 0 else {}


def parts_of(target: Tensor | Pieces) -> Iterator[tuple[Tensor, tuple[slice, ...]]]:
    """What this process holds of `target`, each part with its place in the whole."""
    for offsets, part in Pieces.of(target).boxes:
        sizes = zip(offsets, part.shape, strict=True)
        yield part, tuple(slice(start, start + size) for start, size in sizes)


@torch.no_grad()
def fill(target: Tensor | Pieces, whole: Tensor) -> None:
    """Copy in this process's parts. It touches no others, so a mapped file reads only those."""
    for part, place in parts_of(target):
        part.copy_(whole[place])
