"""What the engine's calls return. On a GPU, nothing in them is waited for until it is read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The engine's scalars: floats where reading one costs nothing, and otherwise on the device.
Number = float | Tensor


class Result:
    """Of `Engine.backward`.

    Attributes:
        outputs: the `Loss.output`s of this process's batches, detached.
    """

    __slots__ = ("_loss", "_weight", "outputs")

    def __init__(self, loss: Number, weight: Number, outputs: list[Any]) -> None:
        self._loss = loss
        self._weight = weight
        self.outputs = outputs

    @property
    def loss(self) -> Tensor:
        """The weighted mean over the whole step, as a scalar tensor; 0 where nothing had weight."""
        return _as_tensor(self._loss)

    @property
    def weight(self) -> float:
        """The total over the whole step."""
        return float(self._weight)

    def __repr__(self) -> str:
        return f"Result(loss={float(self._loss):g}, weight={self.weight:g})"


class Update:
    """Of `Engine.step`."""

    __slots__ = ("_norm",)

    def __init__(self, norm: Number) -> None:
        self._norm = norm

    @property
    def grad_norm(self) -> Tensor:
        """Over the whole model and before clipping, as a scalar tensor."""
        return _as_tensor(self._norm)

    @property
    def skipped(self) -> bool:
        """Whether the gradient was not finite, so that the weights were left as they were."""
        return not float(self._norm) < float("inf")

    def __repr__(self) -> str:
        return f"Update(grad_norm={float(self._norm):g}, skipped={self.skipped})"


@dataclass(frozen=True, slots=True)
class Later:
    """A device's tensor on its way to the host. Reading it a step later stalls nothing."""

    copy: Tensor
    arrived: torch.cuda.Event | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Later":
        if not tensor.is_cuda:
            return cls(tensor.clone(), None)
        copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record()
        return cls(copy, arrived)

    def read(self) -> Any:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.copy.tolist()


def _as_tensor(number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number
    return torch.tensor(number, dtype=torch.float64, device="cpu")
