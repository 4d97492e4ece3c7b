"""Starting every process from one model: the same shape, on its device, with the same weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch.modules import convert_tensors, is_persistent
from paceline.group import Communicator
from paceline.group.packing import with_empty_tensors, without_tensors
from paceline.model.meta_init import allocate
from paceline.model.parameters import keeping_parameters
from paceline.optim.state import move_state
from paceline.tensors.determinism import refusal
from paceline.tensors.memory import as_bytes, bundles
from paceline.tensors.rng import derive_seed
from paceline.tensors.sharded import ShardedValue, is_dtensor, parts_of

MESSAGE_BYTES = 1 << 25
_LINE = 64  # Bytes. torch aligns its own memory so; a mapped file may not be.


def refuse_differences(comm: Communicator, model: nn.Module, settings: dict[str, Any]) -> None:
    """Every member calls it."""
    mine = {name: repr(value) for name, value in settings.items()}
    for name, tensor in [*model.named_parameters(), *persistent_buffers(model)]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run the model on one batch first.")
        frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        mine[name] = f"{tuple(tensor.shape)} {tensor.dtype}" + " frozen" * frozen
        mine[name] += " on the meta device" * tensor.is_meta
    hashes = comm.all_gather("Engine", derive_seed(mine))
    if len(set(hashes)) == 1:
        return
    rank = next(rank for rank, other in enumerate(hashes) if other != hashes[0])
    first, other = (comm.broadcast("Engine", mine, source) for source in (0, rank))
    differing = [name for name in first | other if first.get(name) != other.get(name)]
    lines = "".join(
        f"\n  {name}: {first.get(name, 'missing')} and {other.get(name, 'missing')}"
        for name in differing[:5]
    )
    raise ValueError(
        f"The model or its settings differ between process 0 and process {rank}."
        f"{lines or ' Their parameters come in another order.'}\n"
        "Build the same model, with the same settings, on every process."
    )


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those in the state dict. The others are caches, whose shapes may differ."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if is_persistent(module, name):
                yield f"{prefix}.{name}".lstrip("."), buffer


def place(model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """Move the model, and any optimizer state with it. What is on the meta device gets memory."""
    allocate(model, device)
    with keeping_parameters(model):
        convert_tensors(model, lambda tensor: tensor.to(device))
    for optimizer in optimizers:
        move_state(optimizer)


def lay_out_plainly(model: nn.Module) -> None:
    """Contiguous and aligned, as FSDP gathers weights. Both decide which kernel runs."""
    owners: dict[int, str] = {}
    plain = [
        (name, parameter)
        for name, parameter in model.named_parameters()
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided
        if parameter.numel() and not parameter.is_meta
    ]
    for name, parameter in plain:
        if (owner := owners.setdefault(parameter.data_ptr(), name)) != name:
            raise refusal(
                f"{owner} and {name} are two parameters in one memory, which sharding would part",
                "Tie them by using one parameter in both places",
            )
    for _, parameter in plain:
        # Not `is_contiguous`, which a 1 x 1 convolution's weight is in `channels_last` too.
        is_plain = parameter.stride() == torch.empty(parameter.shape, device="meta").stride()
        if not is_plain or (parameter.is_cpu and parameter.data_ptr() % _LINE):
            parameter.data = parameter.data.new_empty(parameter.shape).copy_(parameter.data)


def broadcast_weights(comm: Communicator, model: nn.Module) -> None:
    tensors = [*model.parameters(), *(buffer for _, buffer in persistent_buffers(model))]
    with comm.tracked("the sending of the main process's weights"):
        broadcast_from_main(comm, [tensor for tensor in tensors if not tensor.is_meta])


def broadcast_batch(comm: Communicator, what: str, batch: Any, source: int) -> Any:
    """Its tensors go from device to device, so that no host waits for one."""
    packed, tensors = without_tensors(batch) if comm.rank == source else (b"", [])
    packed = comm.broadcast(what, packed, source)
    if comm.rank != source:
        batch, tensors = with_empty_tensors(packed, comm.device)
    with comm.tracked(what):
        broadcast_from_main(comm, tensors, source)
    return batch


@torch.no_grad()
def all_gather_batches(comm: Communicator, what: str, batches: list[Any]) -> list[list[Any]]:
    """Every member's, by rank. Their tensors go from device to device too."""
    if comm.size == 1:
        return [batches]
    packed, mine = without_tensors(batches)
    found = [with_empty_tensors(one, comm.device) for one in comm.all_gather(what, packed)]
    if longest := max(sum(one.nbytes for one in tensors) for _, tensors in found):
        parts = [as_bytes(tensor.contiguous()) for tensor in mine]
        rest = torch.zeros(longest - sum(map(len, parts)), dtype=torch.uint8, device=comm.device)
        with comm.tracked(what):
            rows = comm.tensors.all_gather(torch.cat([*parts, rest]))
        for row, (_, tensors) in zip(rows, found, strict=True):
            sizes = [tensor.nbytes for tensor in tensors]
            for tensor, part in zip(tensors, row[: sum(sizes)].split(sizes), strict=False):
                as_bytes(tensor).copy_(part)
    return [theirs for theirs, _ in found]


@torch.no_grad()
def broadcast_from_main(
    comm: Communicator, tensors: Iterable[Tensor], main: int = 0, *, takes: bool = True
) -> None:
    """Give `tensors`, on any device, the main process's values, in a few large messages.

    Every member calls it. One that `takes` nothing keeps its own values.
    """
    if comm.size == 1:
        return
    for bundle in bundles(tensors, MESSAGE_BYTES):
        parts = [as_bytes(tensor.contiguous()).to(comm.device) for tensor in bundle]
        message = torch.cat(parts) if len(parts) > 1 or not takes else parts[0]
        comm.tensors.broadcast(message, main)
        if takes and comm.rank != main:
            for tensor, part in zip(bundle, message.split([t.nbytes for t in bundle]), strict=True):
                aligned = part.clone() if part.storage_offset() % tensor.itemsize else part
                _overwrite(tensor, aligned.view(tensor.dtype).view(tensor.shape))


def assembled(value: Tensor | ShardedValue, comm: Communicator, dtype: torch.dtype) -> Tensor:
    """All of it, under any layout: each byte is the greatest of its own value and of zeros.

    Every member calls it.
    """
    whole = torch.zeros(value.shape, dtype=dtype, device=comm.device)
    for part, place in parts_of(value):
        whole[place] = part.to(whole)
    if isinstance(value, ShardedValue) or is_dtensor(value):
        comm.tensors.all_reduce(as_bytes(whole), "max")
    return whole


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if 0 in (strides := tensor.stride()):  # An expanded tensor cannot be written to as it is.
        once = tuple(slice(None if stride else 1) for stride in strides)
        tensor, values = tensor[once], values[once]
    tensor.copy_(values)
