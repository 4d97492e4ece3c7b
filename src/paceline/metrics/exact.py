"""Sums without rounding, which therefore depend on no order."""

import math
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

Exact = int | Fraction | float  # A float only where it is not finite.

# The whole numbers of a float's width, the bits of its mantissa, and those of its exponent.
_FORMATS = {torch.float64: (torch.int64, 52, 11), torch.float32: (torch.int32, 23, 8)}
_HALF = 26  # Bits. Each half of a mantissa has a count of its own, with room for `_MOST_BINNED`.
_MOST_BINNED = 1 << 35
_MOST_HELD_TENSORS, _MOST_HELD_ELEMENTS = 256, 1 << 18


def exact(number: Any) -> Exact:
    number = number.item() if isinstance(number, Tensor) else number
    if isinstance(number, int | Fraction):
        return number + 0  # Not a bool.
    return Fraction(float(number)) if math.isfinite(number) else float(number)


def plus(ours: Exact, theirs: Exact) -> Exact:
    if isinstance(ours, float) == isinstance(theirs, float):
        return ours + theirs
    return ours if isinstance(ours, float) else theirs  # The other may be too large for a float.


def rounded(number: Exact) -> float:
    """The nearest float. A whole number stays what it is."""
    try:
        return float(number) if isinstance(number, Fraction) else number
    except OverflowError:
        return math.inf if number > 0 else -math.inf


class TensorSum:
    """Of the elements of tensors. Only `read` waits for a device.

    A float is a whole mantissa times a power of two, so the mantissas are counted by their power.
    Small tensors are held back until there are enough to be worth the kernels.
    """

    def __init__(self) -> None:
        self._known: Exact = 0
        self._held: list[Tensor] = []
        self._elements = 0  # Of those held.
        self._bins: dict[tuple[torch.device, torch.dtype], _Bins] = {}

    def add(self, values: Tensor) -> None:
        """It keeps `values`, which nothing else may write to."""
        self._held.append(values.reshape(-1))
        self._elements += values.numel()
        if len(self._held) >= _MOST_HELD_TENSORS or self._elements >= _MOST_HELD_ELEMENTS:
            self._count_held()

    def read(self) -> Exact:
        self._count_held()
        for bins in self._bins.values():
            self._known = plus(self._known, bins.total())
        self._bins.clear()
        return self._known

    def _count_held(self) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for values in self._held:
            alike.setdefault((values.device, values.dtype), []).append(values)
        self._held, self._elements = [], 0
        for kind, tensors in alike.items():
            if kind not in self._bins:
                self._bins[kind] = _Bins(*kind)
            for values in torch.cat(tensors).split(_MOST_HELD_ELEMENTS):
                self._bins[kind].add(values)
            if self._bins[kind].elements > _MOST_BINNED:
                self._known = plus(self._known, self._bins.pop(kind).total())


class _Bins:
    """Never changed in place, since some updates may come under `inference_mode` and some not."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.elements = 0
        self._format = _FORMATS.get(dtype)
        powers = 1 if self._format is None else 1 << self._format[2]
        self._counts = torch.zeros(powers, 2, dtype=torch.int64, device=device)
        self._not_finite = torch.zeros((), dtype=dtype, device=device)

    def add(self, values: Tensor) -> None:
        self.elements += len(values)
        if self._format is None:
            self._counts = self._counts + _halves(values).sum(0)
            return
        whole, digits, exponents = self._format
        is_finite = values.isfinite()
        self._not_finite = self._not_finite + values.masked_fill(is_finite, 0).sum()
        bits = values.masked_fill(~is_finite, 0).view(whole).long()
        powers = (bits >> digits) & ((1 << exponents) - 1)
        mantissas = (bits & ((1 << digits) - 1)) + (powers > 0) * (1 << digits)
        signed = torch.where(bits < 0, -mantissas, mantissas)
        self._counts = self._counts.index_add(0, powers.clamp(min=1), _halves(signed))

    def total(self) -> Exact:
        counts = self._counts.cpu()
        powers = counts.any(1).nonzero().flatten()
        rows = zip(powers.tolist(), counts[powers].tolist(), strict=True)
        total = sum(((high << _HALF) + low) << power for power, (high, low) in rows)
        if self._format is None:
            return int(total)
        _, digits, exponents = self._format
        unit = Fraction(1, 1 << ((1 << exponents - 1) - 1 + digits))
        return self._not_finite.item() or total * unit


def _halves(wholes: Tensor) -> Tensor:
    return torch.stack([wholes >> _HALF, wholes & ((1 << _HALF) - 1)], dim=1)
