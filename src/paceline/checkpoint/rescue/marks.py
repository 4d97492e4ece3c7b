"""A mark: the state at one point of the loop, held so that it can be saved after a failure.

Values and small tensors are copied. Every other tensor stays where it is, and gets a checksum. So
a mark can be saved exactly as long as those tensors have not changed, whatever has run since.
"""

import copy
import ctypes
import dataclasses
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from paceline._torch.autograd import version
from paceline.checkpoint.fingerprints import quick_sum
from paceline.checkpoint.format.tensors import held, identity, is_raw, is_sharded
from paceline.checkpoint.format.values import Place, is_named_tuple, spell
from paceline.checkpoint.objects import Moment, refilled
from paceline.group import PerProcess
from paceline.group.context import DistributedContext
from paceline.tensors.device import is_readable
from paceline.tensors.nested import refill
from paceline.tensors.rng import global_rng_state
from paceline.tensors.sharded import ShardedValue

MOST_COPIED_BYTES = 256 * 2**10  # Of one tensor.
_UNCHANGING = {type(None), bool, int, float, str, bytes}
_RANDOM = ("global random generators",)

Checksum = int | Tensor


class Own(NamedTuple):
    """A value that this rank has for itself. `alike` is `PerProcess`'s."""

    place: Place
    value: Any
    alike: bool


class _Left(NamedTuple):
    """A tensor that was not copied."""

    place: Place
    tensor: Tensor | ShardedValue
    checksums: list[Checksum]
    version: int | None  # A device's sum does not show elements that have only changed places.


class Mark:
    """Making one sends nothing, and does not wait for a device.

    Attributes:
        serial: counts the marks, alike on every rank.
        flaw: why this is no point to resume from, if it is not.
        own: the global generators' state, and then each `PerProcess` value.
        settled: set once the device is known to have done all earlier work, and none in vain.
    """

    def __init__(
        self,
        serial: int,
        step: int,
        moment: Moment,
        objects: Mapping[str, Any],
        context: DistributedContext,
        settle: Callable[[], threading.Event],
    ) -> None:
        self.serial, self.step, self.positions = serial, step, moment.positions
        self.flaw = next((one.removesuffix(".") for one in moment.notices), None)
        self.own = [Own(_RANDOM, moment.random or global_rng_state(context.device), True)]
        self._copies: list[tuple[Place, Tensor]] = []
        self._left: list[_Left] = []
        self._copied: dict[Hashable, Tensor] = {}
        self._engines = {name: obj for name, obj in objects.items() if hasattr(obj, "_bulk")}
        parts = (obj._bulk(moment.trees[name]) for name, obj in self._engines.items())
        self._bulk = {id(part) for some in parts for part in some}
        with torch.no_grad():
            self.trees = {name: self._held(t, (name,), False) for name, t in moment.trees.items()}
        self._copied.clear()
        self._late_checks = context.late_checks.pending()
        self.settled = settle()

    def failed_check(self) -> str | None:
        """An accelerator's step is checked during the next. Call it only once `settled`."""
        try:
            for values, check in self._late_checks:
                check(values.read())
        except (ValueError, RuntimeError, FloatingPointError) as error:
            return f"that step failed a check ({type(error).__name__})"
        return None

    def changed(self) -> str | None:
        """The place of a tensor that is no longer as it was. It waits for the device."""
        for number, left in enumerate(self._left):
            if not _is_as_it_was(left, left.tensor) and not self._find_gradient(number):
                return spell(left.place)
        return None

    def checksums(self) -> dict[Hashable, list[int]]:
        """By object, of the tensors that every rank has whole."""
        found = [(place, [_checksum(one)]) for place, one in self._copies]
        found += [(one.place, one.checksums) for one in self._left if not is_sharded(one.tensor)]
        own = {one.place for one in self.own}
        by_name: dict[Hashable, list[int]] = defaultdict(list)
        for place, sums in found:
            if not any(place[:length] in own for length in range(1, len(place) + 1)):
                by_name[place[0]] += map(int, sums)
        return by_name

    def _find_gradient(self, number: int) -> bool:
        """A `backward` that fails puts the gradient of earlier steps back, in other memory."""
        left = self._left[number]
        if left.place[0] not in self._engines or left.place[1] != "gradients":
            return False
        name, _, index, *rest = left.place
        moved = None if rest else self._engines[str(name)]._gradients().get(index)
        if not isinstance(moved, Tensor | ShardedValue) or not _is_as_it_was(left, moved):
            return False
        self.trees[str(name)]["gradients"][index] = moved
        self._left[number] = left._replace(tensor=moved)
        return True

    def _held(self, value: Any, place: Place, is_bulk: bool) -> Any:
        kind = type(value)
        if kind in _UNCHANGING:
            return value
        is_bulk = is_bulk or id(value) in self._bulk
        if isinstance(value, Tensor | ShardedValue):
            return self._tensor(value, place, is_bulk)
        if isinstance(value, dict):
            items = {key: self._held(one, (*place, key), is_bulk) for key, one in value.items()}
            return refill(value, items)
        if kind in (list, tuple, deque) or is_named_tuple(value):
            if _UNCHANGING.issuperset(map(type, value)):
                return copy.copy(value)
            return refilled(
                value, [self._held(v, (*place, i), is_bulk) for i, v in enumerate(value)]
            )
        if kind is PerProcess:
            self.own.append(Own(place, own := self._held(value.value, place, False), value.alike))
            return dataclasses.replace(value, value=own)
        if kind is np.ndarray and value.nbytes > MOST_COPIED_BYTES and _can_be_viewed(value):
            self._tensor(torch.from_numpy(value.reshape(-1).view(np.uint8)), place, True)
            return value
        return copy.deepcopy(value)

    def _tensor(self, tensor: Tensor | ShardedValue, place: Place, is_bulk: bool) -> Any:
        if isinstance(tensor, Tensor):
            is_small = tensor.numel() * tensor.itemsize <= MOST_COPIED_BYTES
            if is_small and not is_bulk and _is_plain(tensor):
                if (same := identity(tensor)) not in self._copied:  # Tied ones stay tied.
                    self._copied[same] = tensor.detach().clone()
                    self._copies.append((place, self._copied[same]))
                return self._copied[same]
        checksums = list(map(_checksum, _parts(tensor, place)))
        self._left.append(_Left(place, tensor, checksums, None if is_bulk else _version(tensor)))
        return tensor


def _is_as_it_was(left: _Left, tensor: Tensor | ShardedValue) -> bool:
    if left.version is not None and _version(tensor) != left.version:
        return False
    now = map(_checksum, _parts(tensor, left.place))
    return list(map(int, now)) == list(map(int, left.checksums))


def _version(tensor: Tensor | ShardedValue) -> int | None:
    if not isinstance(tensor, Tensor) or is_readable(tensor) or tensor.is_inference():
        return None
    return version(tensor)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense


def _parts(tensor: Tensor | ShardedValue, place: Place) -> Iterator[Tensor]:
    if type(tensor) is Tensor and _is_plain(tensor):
        yield tensor
    else:
        yield from (part for _, part in held(tensor, place).shards)


def _checksum(part: Tensor) -> Checksum:
    if not is_raw(part):
        part = part.detach().resolve_conj().resolve_neg()
        if not is_readable(part):
            return quick_sum(part)
        # Its elements in the order in which they lie, so that `channels_last` needs no copy.
        part = part.permute(sorted(range(part.ndim), key=part.stride, reverse=True)).contiguous()
    return xxhash.xxh3_64_intdigest(_memory(part.nbytes).from_address(part.data_ptr()))


@functools.lru_cache(maxsize=1024)
def _memory(size: int) -> Any:
    return ctypes.c_char * size


def _can_be_viewed(array: np.ndarray[Any, Any]) -> bool:
    return array.flags.c_contiguous and array.flags.writeable and not array.dtype.hasobject
