"""Accelerate's collectives, on the world's communicator. Every process makes these calls."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.compat.data import loops
from paceline.compat.utils.errors import CannotPadNestedTensorWarning, DistributedOperationException
from paceline.compat.utils.structures import honor_type, leaves, recursively_apply, tensors_in
from paceline.group import Communicator
from paceline.tensors.memory import as_bytes
from paceline.tensors.nested import refill

_SMALL_BYTES = 2**16  # A CPU tensor below this travels with the structure around it.
_ALIGNMENT = 16


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor whose bytes travel from device to device."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def collect(what: str, value: Any) -> list[Any]:
    """Every process's `value`, by rank, but for those of processes on a dummy batch."""
    comm = loops.together()
    if comm.size == 1:
        return [value]
    device = comm.device
    large: list[tuple[_Slot, Tensor]] = []
    end = 0

    def set_aside(tensor: Tensor) -> Any:
        nonlocal end
        dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if not dense or tensor.device != device or (tensor.is_cpu and tensor.nbytes < _SMALL_BYTES):
            return tensor
        slot = _Slot(end, end + tensor.nbytes, tensor.dtype, tuple(tensor.shape))
        end = -(-slot.stop // _ALIGNMENT) * _ALIGNMENT
        large.append((slot, tensor.detach()))
        return slot

    outline = recursively_apply(set_aside, value)
    values, ends, counts = zip(*comm.all_gather(what, (outline, end, len(large))), strict=True)
    if any(counts):
        rows = _exchange_tensors(comm, what, large, max(*ends, _ALIGNMENT))
        values = tuple(map(_restore, values, rows))
    idle = loops.idle_ranks()
    return [found for rank, found in enumerate(values) if rank not in idle]


def _exchange_tensors(
    comm: Communicator, what: str, large: list[tuple[_Slot, Tensor]], size: int
) -> Tensor:
    message = torch.empty(size, dtype=torch.uint8, device=comm.device)
    for slot, tensor in large:
        message[slot.start : slot.stop] = as_bytes(tensor.resolve_conj().contiguous())
    with comm.tracked(what):
        return comm.tensors.all_gather(message)


def _restore(outline: Any, row: Tensor) -> Any:
    def fill(slot: _Slot) -> Tensor:
        return row[slot.start : slot.stop].view(slot.dtype).view(slot.shape)

    return recursively_apply(fill, outline, test_type=lambda value: isinstance(value, _Slot))


def _check_shapes(what: str, value: Any, but: int | None = None) -> None:
    """In debug mode, name them all. Otherwise the call itself fails, with less to say."""
    from paceline.compat.state import PartialState

    if not PartialState._shared_state.get("debug"):
        return
    shapes = loops.together().all_gather(what, [tuple(one.shape) for one in tensors_in(value)])

    def rest(shape: tuple[int, ...]) -> list[int | None]:
        return [
            None if but is not None and dim in (0, but % len(shape)) else size
            for dim, size in enumerate(shape)
        ]

    if any(list(map(rest, theirs)) != list(map(rest, shapes[0])) for theirs in shapes):
        raise DistributedOperationException(
            f"{what} got tensors of the shapes {shapes}, by process. Give all the same shapes."
        )


def join_rows(tensors: list[Tensor]) -> Tensor:
    rows = [torch.atleast_1d(tensor) for tensor in tensors]
    shapes = [tuple(tensor.shape) for tensor in rows]
    if len({shape[1:] for shape in shapes if shape != (0,)}) > 1:
        raise DistributedOperationException(
            f"The processes' tensors have the shapes {shapes}, and only the first dimension may "
            "differ. Call pad_across_processes first, or gather a list with one item per sample."
        )
    return torch.cat(rows)


def gather(tensor: Any) -> Any:
    """Each tensor of the structure, joined over the processes along its first dimension."""
    if not loops.world().launched:
        return tensor
    detached = recursively_apply(Tensor.detach, tensor, error_on_other_type=True)
    shares = [tensors_in(share) for share in collect("gather", detached)]
    if len({len(share) for share in shares}) > 1:
        raise DistributedOperationException(
            f"gather got {[len(share) for share in shares]} tensors from the processes, and needs "
            "equally many. For a list of samples, use gather_for_metrics or gather_object."
        )
    joined = (join_rows(list(column)) for column in zip(*shares, strict=True))
    return recursively_apply(lambda _: next(joined), tensor)


def gather_object(object: Any) -> Any:
    """The items of every process's list, in one list, by rank."""
    if not loops.world().launched:
        return object
    return [item for share in collect("gather_object", object) for item in share]


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite each tensor of the structure with that process's."""
    _check_shapes("broadcast", tensor)
    comm = loops.together()

    def receive(target: Tensor) -> Tensor:
        if comm.size > 1:
            # The communicator reaches the host and its own device, and a tensor may be on another.
            data = target.detach().to("cpu" if target.is_cpu else comm.device)
            data = data.contiguous()
            what = f"broadcast of shape {tuple(data.shape)}, {data.dtype}, on {data.device.type}"
            with comm.agreed(what):
                (comm.host if data.is_cpu else comm.tensors).broadcast(data, from_process)
            if data.device != target.device or not target.is_contiguous():
                target.detach().copy_(data)
        return target

    return recursively_apply(receive, tensor, error_on_other_type=True)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    comm = loops.together()
    object_list[:] = comm.broadcast("broadcast_object_list", list(object_list), from_process)
    return object_list


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """Each tensor combined over the processes, in a copy.

    As in Accelerate, "none" sums too, and `scale` is for TPUs alone.
    """
    if reduction not in ("sum", "mean", "max", "none"):
        raise ValueError(f"reduction={reduction!r}: use 'sum', 'mean', 'max' or 'none'.")
    _check_shapes("reduce", tensor)
    comm, world = loops.together(), loops.world()
    idle = loops.idle_ranks()

    def combine(value: Tensor) -> Tensor:
        result = value.clone()  # A loss stays attached to this process's graph.
        if comm.size == 1:
            return result
        if idle:
            shares = torch.stack(collect(f"reduce({reduction!r})", value.detach()))
            total = shares.amax(0) if reduction == "max" else shares.sum(0)
        else:
            op: Any = "max" if reduction == "max" else "sum"
            total = world.reduce(value.reshape(-1), op).view(value.shape)
        if reduction == "mean" and not (value.is_floating_point() or value.is_complex()):
            return total / (comm.size - len(idle))
        result.detach().copy_(total)
        return result / (comm.size - len(idle)) if reduction == "mean" else result

    return recursively_apply(combine, tensor, error_on_other_type=True)


def pad_across_processes(
    tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
) -> Any:
    """Each tensor padded along `dim` to the longest process's, so that they can be gathered."""

    def has_dim(value: Tensor) -> bool:
        return not value.is_nested and -value.ndim <= dim < value.ndim

    if any(value.is_nested for value in tensors_in(tensor)):
        words = "A nested tensor is left as it is. To pad it, call to_padded_tensor first."
        warnings.warn(words, CannotPadNestedTensorWarning, stacklevel=2)
    _check_shapes("pad_across_processes", tensor, but=dim)
    lengths = [value.shape[dim] if has_dim(value) else 0 for value in tensors_in(tensor)]
    everyones = loops.together().all_gather("pad_across_processes", lengths)
    positions = iter(range(len(lengths)))

    def pad(value: Tensor) -> Tensor:
        position = next(positions)
        longest = max(found[position] for found in everyones if position < len(found))
        if not has_dim(value) or longest == lengths[position]:
            return value
        shape = list(value.shape)
        shape[dim] = longest - shape[dim]
        padding = value.new_full(shape, pad_index)
        return torch.cat([padding, value] if pad_first else [value, padding], dim)

    return recursively_apply(pad, tensor)


def gather_for_metrics(value: Any, as_objects: bool, width: int = 1) -> Any:
    """Any structure, joined sample by sample, without the loader's padding.

    Each `width` neighbouring ranks have had the same batch, which counts once.
    """
    is_launched, count = loops.world().launched, loops.world().size // width
    shares = collect("gather_for_metrics", value)[::width]
    loop = loops.current_loop()
    found = loop.layout if loop else loops.BatchLayout()
    sizes = found.sizes
    if found.repeats and (not found.dummies or len(shares) < count):
        # Repeats go to the last ranks of a padded global batch; `collect` has left out dummies.
        shares = shares[: count - len(found.repeats)]
        sizes = sizes and sizes[: len(shares)]
    full = loop.loader.total_batch_size if loop and loop.is_last else None
    joiner = _Joiner(sizes, found.keep, full and full // count * len(shares))
    if not is_launched:
        return joiner.alone(value)
    if as_objects and not isinstance(shares[0], Mapping):
        return joiner.samples(shares)
    return joiner.join(shares)


@dataclasses.dataclass(frozen=True)
class _Joiner:
    sizes: tuple[int, ...] | None
    keep: int | None
    full: int | None  # The last global batch's samples, had the data not run out.

    def trim(self, rows: Any) -> Any:
        total = sum(self.sizes or ())
        if total and len(rows) == self.full:  # Trainer repeats a loss for a whole batch.
            return rows[: self.keep or total]
        if self.keep is None:
            return rows
        per_sample, rest = divmod(len(rows), total)  # Several, for flattened tokens.
        return rows[: self.keep * (1 if rest else per_sample)]

    def alone(self, value: Any) -> Any:
        """Without other processes, only a tensor that fills a whole batch can be too long."""
        if isinstance(value, Tensor):
            return self.trim(value) if value.ndim else value
        if isinstance(value, Mapping):
            return refill(value, {key: self.alone(item) for key, item in value.items()})
        if isinstance(value, list | tuple) and not self._holds_samples([value]):
            return honor_type(value, map(self.alone, value))
        return value

    def join(self, shares: list[Any]) -> Any:
        first = shares[0]
        if all(share is None for share in shares):
            return None
        if all(isinstance(share, Tensor) for share in shares):
            return self.trim(join_rows(shares).detach())
        if all(isinstance(share, np.ndarray) for share in shares):
            return self.trim(np.concatenate([np.atleast_1d(share) for share in shares]))
        if all(isinstance(share, Mapping) for share in shares):
            if any(share.keys() != first.keys() for share in shares):
                raise ValueError(
                    f"gather_for_metrics got the keys {[list(share) for share in shares]} from "
                    "the processes. Give every process the same keys."
                )
            return refill(first, {key: self.join([one[key] for one in shares]) for key in first})
        if all(isinstance(share, list | tuple) for share in shares):
            if self._holds_samples(shares):
                return self.samples(shares)
            return honor_type(first, [self.join(list(one)) for one in zip(*shares, strict=True)])
        if dataclasses.is_dataclass(first) and all(type(one) is type(first) for one in shares):
            joined = copy.copy(first)
            for field in dataclasses.fields(first):
                column = self.join([getattr(share, field.name) for share in shares])
                object.__setattr__(joined, field.name, column)
            return joined
        return shares[: self.keep]

    def samples(self, shares: list[Any]) -> list[Any]:
        return [sample for share in shares for sample in share][: self.keep]

    def _holds_samples(self, shares: list[Any]) -> bool:
        """Whether a sequence is `[sample, sample, ...]` rather than `(predictions, labels)`."""
        if len({len(share) for share in shares}) > 1:
            return True
        items = [item for share in shares for item in share]
        batchlike = (Tensor, np.ndarray, list, tuple, Mapping)
        if isinstance(shares[0], tuple):
            return not any(isinstance(item, batchlike) or item is None for item in items)
        arrays = [[leaf for leaf in leaves(one) if isinstance(leaf, Tensor)] for one in shares]
        if not any(arrays):
            return True
        records = all(isinstance(item, Mapping) for item in items)
        if self.sizes is not None:
            pairs = list(zip(arrays, self.sizes, strict=True))
            batched = all(one.shape[:1] == (size,) for found, size in pairs for one in found)
            if any(size != len(shares[0]) for size in self.sizes):
                return records and not batched
            alike = len({(one.ndim, one.dtype) for found in arrays for one in found}) == 1
            plain = all(isinstance(item, Tensor) for item in items)
            if not batched and (not plain or (alike and items[0].ndim > 0)):
                return True
        ragged = len({tuple(one.shape for one in found) for found in arrays}) > 1
        return records or (ragged and self.sizes is None)
