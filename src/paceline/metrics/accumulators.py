"""`Mean`, `Sum`, `Min` and `Max`: running totals that stay on the device until computed."""

import abc
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from paceline.metrics.exact import Exact, TensorSum, exact, plus, rounded
from paceline.tensors.device import is_readable, to_device, widest_float
from paceline.tensors.sharded import PerProcess, inherited

Share: TypeAlias = tuple[Exact, Exact]  # One process's total and weight.


class Accumulator(abc.ABC):
    _START: float = 0
    _KIND: str  # What its total means, in a checkpoint.

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every value."""
        self._total: Any = self._START
        self._weight: Any = 0

    def update(self, value: Any, weight: Any = 1) -> None:
        """Add a number, or each element of a tensor. It neither communicates nor waits for a GPU.

        `weight` is a number or broadcasts to `value`. Weight 0 adds nothing, even to a NaN.
        """
        value, weight = _operand("value", value), _operand("weight", weight)
        if not isinstance(weight, Tensor) and not 0 <= weight < math.inf:
            raise ValueError(f"weight={weight!r}: a weight is a finite number, 0 or more.")
        if isinstance(value, Tensor) or isinstance(weight, Tensor):
            values, weights = _alike(value, weight)
            if values.numel():
                self._add_tensors(values, weights)
        elif weight:
            self._add(self._single(value, weight), weight)

    def state_dict(self) -> dict[str, Any]:
        share = self._share()
        # A sum may have more digits than a float, so it is saved as text too.
        digits = tuple(str(one) if isinstance(one, Fraction) else None for one in share)
        return {
            "kind": self._KIND,
            "share": PerProcess(tuple(map(rounded, share))),
            "exactly": PerProcess(digits),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        shares = inherited(self._plan_load(state)["share"])
        digits = inherited(state["exactly"]) if "exactly" in state else [(None, None)] * len(shares)
        self.reset()
        for share, texts in zip(shares, digits, strict=True):
            pairs = zip(share, texts, strict=True)
            self._add(*(number if text is None else Fraction(text) for number, text in pairs))

    def _plan_load(self, saved: Any) -> Any:
        kind = saved.get("kind") if isinstance(saved, Mapping) else None
        if kind != self._KIND:
            raise ValueError(
                f"This {type(self).__name__} takes a state of the kind {self._KIND!r}, but was "
                f"given {'no metric' if kind is None else repr(kind)}. Build it as the run did."
            )
        return saved

    def _add(self, total: Any, weight: Any) -> None:
        self._total, self._weight = self._combine((self._total, self._weight), (total, weight))

    @abc.abstractmethod
    def _single(self, value: float, weight: float) -> float: ...
    @abc.abstractmethod
    def _add_tensors(self, values: Tensor, weights: Tensor) -> None: ...
    @abc.abstractmethod
    def _combine(self, ours: tuple[Any, Any], theirs: tuple[Any, Any]) -> tuple[Any, Any]: ...
    @abc.abstractmethod
    def _share(self) -> Share: ...
    @abc.abstractmethod
    def _result(self, total: Exact, weight: Exact) -> float: ...


class _Additive(Accumulator):
    """Each product is rounded, and no sum is, so neither order nor grouping changes a bit."""

    _KIND = "sum"
    _tensors: tuple[TensorSum, TensorSum] | None = None  # A first release's pickle lacks it.

    def reset(self) -> None:
        super().reset()
        self._tensors = None

    def _single(self, value: float, weight: float) -> float:
        return value * weight

    def _add_tensors(self, values: Tensor, weights: Tensor) -> None:
        self._tensors = totals, weighed = self._tensors or (TensorSum(), TensorSum())
        totals.add(torch.where(weights != 0, values * weights, 0))
        weighed.add(weights.clone())

    def _combine(self, ours: tuple[Any, Any], theirs: tuple[Any, Any]) -> Share:
        total, weight = map(plus, map(exact, ours), map(exact, theirs))
        return total, weight

    def _share(self) -> Share:
        total, weight = (0, 0) if self._tensors is None else map(TensorSum.read, self._tensors)
        return self._combine((self._total, self._weight), (total, weight))


class Sum(_Additive):
    """The sum of each value times its weight. Whole numbers stay whole."""

    def _result(self, total: Exact, weight: Exact) -> float:
        return rounded(total)


class Mean(_Additive):
    """The weighted mean of the values; NaN where there were none."""

    def _result(self, total: Exact, weight: Exact) -> float:
        return rounded(total / weight) if weight else math.nan


class _Extreme(Accumulator):
    """Keeps the greatest of the values times `_SIGN`. On an accelerator, that is a tensor."""

    _START = -math.inf
    _SIGN: int

    def _single(self, value: float, weight: float) -> float:
        return value * self._SIGN

    def _add_tensors(self, values: Tensor, weights: Tensor) -> None:
        signed = values.to(widest_float(values.device)) * self._SIGN
        greatest = torch.where(weights != 0, signed, self._START).max()
        self._add(_settled(greatest), _settled(weights.sum()))

    def _combine(self, ours: tuple[Any, Any], theirs: tuple[Any, Any]) -> tuple[Any, Any]:
        return _greater(ours[0], theirs[0]), _plus(ours[1], theirs[1])

    def _share(self) -> Share:
        return _number(self._total), _number(self._weight)

    def _result(self, total: Exact, weight: Exact) -> float:
        return float(total * self._SIGN) if weight else math.nan


class Min(_Extreme):
    """The least value whose weight was not 0; NaN where there was none."""

    _KIND = "min"
    _SIGN = -1


class Max(_Extreme):
    """The greatest value whose weight was not 0; NaN where there was none."""

    _KIND = "max"
    _SIGN = 1


def share_of(metric: Accumulator) -> Share:
    return metric._share()


def result_of(metric: Accumulator, shares: Iterable[Share]) -> float:
    return metric._result(*functools.reduce(metric._combine, shares, (metric._START, 0)))


def _operand(name: str, given: Any) -> Any:
    if isinstance(given, np.generic):
        given = given.item()
    elif isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        given = torch.from_numpy(given.copy())
    if isinstance(given, Tensor) and not given.is_complex():
        return given.item() if is_readable(given) and given.ndim == 0 else given.detach()
    if not isinstance(given, numbers.Real):
        raise TypeError(
            f"{name} is a {type(given).__name__}: expected a real number, or a tensor or array of "
            "them."
        )
    return given


def _alike(value: Any, weight: Any) -> tuple[Tensor, Tensor]:
    """Both as wide tensors of the values' shape, on the accelerator if either is there."""
    devices = [each.device for each in (value, weight) if isinstance(each, Tensor)]
    device = next((each for each in devices if each.type != "cpu"), devices[0])
    values, weights = _wide(value, device), _wide(weight, device)
    try:
        return values, weights.expand(values.shape)
    except RuntimeError:
        raise ValueError(
            f"weight has shape {tuple(weights.shape)} and value {tuple(values.shape)}. "
            "Give one weight for all the values, or one for each."
        ) from None


def _wide(given: Any, device: torch.device) -> Tensor:
    is_tensor = isinstance(given, Tensor)
    whole = not given.is_floating_point() if is_tensor else isinstance(given, int)
    dtype = torch.int64 if whole else widest_float(device)
    # `full` is a kernel, where `tensor` would be a copy that waits for the stream.
    if not is_tensor:
        return torch.full((), given, dtype=dtype, device=device)
    wide: Tensor = to_device(given.to(dtype), device)
    return wide


def _greater(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, Tensor):
        return ours.clamp(min=theirs)
    if isinstance(theirs, Tensor):
        return theirs.clamp(min=ours)
    return theirs if theirs > ours or math.isnan(theirs) else ours


def _plus(ours: Any, theirs: Any) -> Any:
    for tensor, other in (ours, theirs), (theirs, ours):
        if isinstance(tensor, Tensor) and isinstance(other, float):
            return tensor.to(widest_float(tensor.device)) + other  # int64 would become float32.
    return ours + theirs


def _settled(total: Tensor) -> Any:
    return total.item() if is_readable(total) else total


def _number(total: Any) -> float:
    return total.item() if isinstance(total, Tensor) else total
