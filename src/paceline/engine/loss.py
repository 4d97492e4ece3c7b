"""What a loss function returns, how much its batch weighs, and what a step makes of them."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from paceline.data.source import length_of
from paceline.tensors.device import Number, is_readable, scalar_number, scalar_tensor, widest_float
from paceline.tensors.nested import map_tensors, named_fields
from paceline.tensors.sharded import plain_if_replicated

MOST_METRICS = 64
WEIGHT_RULE = (
    "a batch's weight is one finite number, 0 or more, such as the number of samples or tokens "
    "that its loss is the mean of."
)


@dataclass(frozen=True, slots=True)
class Loss:
    """A batch's mean loss, with what it is the mean of.

    Attributes:
        weight: say the number of scored tokens; by default the batch's number of samples.
        output: anything, to be found in `Result.outputs`.
        metrics: other means over the batch, by name, for `Result.metrics`.
    """

    value: Tensor
    weight: float | Tensor | None = None
    output: Any = None
    metrics: Mapping[str, float | Tensor] | None = None

    if not TYPE_CHECKING:  # Or any attribute would pass for one.

        def __getattr__(self, name):
            if name != "metrics":  # A pickle of the first release has none.
                raise AttributeError(f"A Loss has no attribute {name!r}.")


class Result:
    """Of `Engine.backward`.

    Attributes:
        outputs: the `Loss.output`s of this process's batches, detached.
    """

    __slots__ = ("_loss", "_metrics", "_weight", "outputs")

    def __init__(
        self, loss: Number, weight: Number, outputs: list[Any], metrics: dict[str, Number]
    ) -> None:
        self._metrics = metrics
        self._loss = loss
        self._weight = weight
        self.outputs = outputs

    @property
    def loss(self) -> Tensor:
        """The weighted mean over the whole step, as a scalar tensor; 0 where nothing had weight."""
        return scalar_tensor(self._loss)

    @property
    def weight(self) -> float:
        """The total over the whole step."""
        return float(self._weight)

    @property
    def metrics(self) -> dict[str, Tensor]:
        """Each of `Loss.metrics` over the whole step, weighted as the loss is."""
        found: dict[str, Number] = getattr(self, "_metrics", {})  # An old pickle has none.
        return {name: scalar_tensor(value) for name, value in found.items()}

    def __repr__(self) -> str:
        return f"Result(loss={float(self._loss):g}, weight={self.weight:g})"


def read_loss(returned: Any, batch: Any) -> tuple[Tensor, Number, Any]:
    """The value, weight and detached output in what a loss function returned.

    A weight that is on an accelerator stays there, and is NaN if it breaks the rule.
    """
    if isinstance(returned, Loss):
        value, given, output = returned.value, returned.weight, returned.output
    else:
        value, given, output = returned, None, None
    if not isinstance(value, Tensor):
        raise TypeError(
            f"The loss is a {type(value).__name__}. Return a tensor with the batch's mean loss, "
            "or paceline.Loss(value, weight, output)."
        )
    if value.dim():
        if value.numel() != 1:
            raise ValueError(
                f"The loss has shape {tuple(value.shape)}, but must be one number. "
                "Return its mean over the batch."
            )
        value = value.reshape(())
    weight: Number
    if given is None:
        weight = float(count_samples(batch))
    elif type(given) is Tensor and _is_unread_number(given) and value.requires_grad:
        weight = given.detach().reshape(()).to(widest_float(given.device))
        weight = torch.where((weight >= 0) & (weight < math.inf), weight, math.nan)
    else:
        weight = checked_weight(given)
    if not value.requires_grad and weight:
        raise ValueError(
            "The loss does not depend on any trainable parameter. Check that it is not "
            "detached or computed under no_grad; for a batch to ignore, give it weight=0."
        )
    return value, weight, None if output is None else map_tensors(_detached, output)


def read_metrics(returned: Any) -> dict[str, Number]:
    """By name, in sorted order."""
    given = returned.metrics if isinstance(returned, Loss) else None
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"metrics is a {type(given).__name__}. Pass a dict of numbers by name.")
    if len(given) > MOST_METRICS:
        raise ValueError(
            f"The loss has {len(given)} metrics, and may have {MOST_METRICS}. Return the others "
            "as its output."
        )
    found: dict[str, Number] = {}
    for name, value in sorted(given.items()):
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            found[name] = scalar_number(plain_if_replicated(value.detach()))
        elif isinstance(value, numbers.Real | np.bool_):
            found[name] = float(value)
        else:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"The metric {name!r} is a {type(value).__name__}{shape}, but must be one real "
                "number. Give its mean over the batch."
            )
    return found


def _is_unread_number(given: Tensor) -> bool:
    return not is_readable(given) and given.numel() == 1 and not given.is_complex()


def _detached(part: Any) -> Any:
    return part.detach() if isinstance(part, Tensor) else part


def count_samples(batch: Any) -> int:
    """The length that all parts of a batch share, or else its own count. May raise ValueError."""
    counts = _possible_counts(batch, outermost=True)
    if counts is not None and len(counts) > 1 and _is_images_and_targets(batch):
        return len(batch[0])
    if (counts is None or len(counts) != 1) and len(own := _own_counts(batch)) == 1:
        return own.pop()
    if counts is None or len(counts) != 1:
        lengths = set(counts or ())
        map_tensors(lambda part: lengths.update(getattr(part, "shape", ())[:1]), batch)
        found = f"has parts of lengths {sorted(lengths)}" if lengths else "holds no tensor"
        raise ValueError(
            f"The batch, a {type(batch).__name__}, {found}, so its number of samples is unclear. "
            "Return paceline.Loss(value, weight=number_of_samples)."
        )
    return counts.pop()


def _possible_counts(value: Any, outermost: bool = False) -> set[int] | None:
    """The numbers of samples that `value` could stand for; None where it does not say."""
    if isinstance(value, Tensor | np.ndarray):
        return {value.shape[0]} if value.ndim else None
    if isinstance(value, list | tuple):
        if hasattr(value, "batch_sizes"):  # A PackedSequence.
            return {int(value.batch_sizes[0])}
        as_columns = _common([_possible_counts(part) for part in value])
        # Collating a sample `(x, y)` gives `[xs, ys]`. Any other list may have an item a sample.
        collated = outermost and not all(isinstance(part, Mapping) for part in value)
        if hasattr(value, "_fields") or (collated and as_columns is not None):
            return as_columns
        return {len(value)} | (as_columns or set())
    parts = value if isinstance(value, Mapping) else named_fields(value)
    return _common([_possible_counts(part) for part in parts.values()])


def _own_counts(value: Any) -> set[int]:
    """What a batch, or else each of its parts, says of itself, as a batch of graphs does."""
    if isinstance(value, Tensor | np.ndarray | str | bytes):
        return set()
    for name in ("batch_size", "num_graphs", "num_samples"):
        count = getattr(value, name, None)
        count = count[0] if isinstance(count, tuple) and count else count  # A TensorDict's.
        if isinstance(count, int | np.integer) and not isinstance(count, bool) and count >= 0:
            return {int(count)}
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
    elif not hasattr(value, "keys") and (length := length_of(value)) is not None:
        return {length}  # With keys, its length would be that of its fields.
    else:
        parts = named_fields(value).values()
    return {count for part in parts for count in _own_counts(part)}


def _is_images_and_targets(batch: Any) -> bool:
    """A detector's batch, whose images may all happen to have as many boxes as colours."""
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        return False
    images, targets = batch[:2]
    return (
        isinstance(images, list | tuple)
        and isinstance(targets, list | tuple)
        and len(images) == len(targets)
        and all(isinstance(image, Tensor) and image.dim() == 3 for image in images)
        and all(isinstance(target, Mapping) for target in targets)
    )


def _common(possibilities: list[set[int] | None]) -> set[int] | None:
    known = [counts for counts in possibilities if counts is not None]
    return set.intersection(*known) if known else None


def checked_weight(given: Any) -> float:
    if isinstance(given, Tensor):
        given = given.detach()
    try:
        weight = math.nan if isinstance(given, str | bytes) else float(given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight={given!r}: {WEIGHT_RULE}")
    return weight
