"""State that is stored once must be the same on every process. This notices where it is not."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import xxhash

from paceline.checkpoint.format.values import spell
from paceline.checkpoint.staging import Survey
from paceline.group import Communicator
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import listed

_SAMPLED_ELEMENTS = 1024
# Under torch's own DDP these differ, and it is the main process's that count.
_FOLLOWING_MAIN = ("running_mean", "running_var", "num_batches_tracked")


def digests(survey: Survey, names: Iterable[str]) -> dict[str, int]:
    """One for each top-level entry of the named objects, with a sample of each whole tensor."""
    return {at: _digest(node, survey) for name in names for at, node in _entries(survey, name)}


def summary(ours: dict[str, int]) -> int:
    return xxhash.xxh3_64_intdigest(ascii(sorted(ours.items())).encode())


def difference(
    comm: Communicator, what: str, ours: dict[str, int], summaries: Sequence[int]
) -> str:
    """What to tell the user where the processes' summaries differ. Every process calls it."""
    other = next(rank for rank, each in enumerate(summaries) if each != summaries[0])
    found = comm.all_gather(what, ours if comm.rank in (0, other) else {})
    places = [at for at in found[0] | found[other] if found[0].get(at) != found[other].get(at)]
    return (
        f"Processes 0 and {other} differ in {listed(places, str)}, but a checkpoint stores one "
        "value for all, so they will not resume as they are. Wrap what each process has for itself "
        "in paceline.PerProcess. For a loader or a stream, save its Steps."
    )


def _entries(survey: Survey, name: str) -> Iterator[tuple[str, Any]]:
    tree = survey.state[name]
    if not isinstance(tree, dict) or next(iter(tree), "").startswith("$"):
        yield name, tree
        return
    for key, node in tree.items():
        if not key.endswith(_FOLLOWING_MAIN):
            yield spell((name, key)), node


def _digest(node: Any, survey: Survey) -> int:
    digest = xxhash.xxh3_64(ascii(node).encode())
    for key in _tensor_keys(node):
        if survey.common.outlines[key].held is None:
            for _, part in survey.common.tensors[key].shards:
                # An odd stride, so as not to fall on one column.
                sample = part.reshape(-1)[:: part.numel() // _SAMPLED_ELEMENTS | 1]
                plain = torch.empty(sample.shape, dtype=sample.dtype, device="cpu").copy_(sample)
                digest.update(as_bytes(plain).numpy().data)
    return digest.intdigest()


def _tensor_keys(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and "$tensor" in node:
        yield node["$tensor"]
    elif isinstance(node, dict) and "$array" in node:
        yield node["$array"][2]
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            if isinstance(item, dict | list):
                yield from _tensor_keys(item)
