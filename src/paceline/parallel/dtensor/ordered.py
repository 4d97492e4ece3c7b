"""For `bitwise=True`: the ordered sum of gradients that the data axis does not shard."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.group.ordered_sum import OrderedSums, padded
from paceline.tensors.memory import bundles


class OrderedReplicas:
    """A step is `begin`, `add` after each backward pass, and `finish`. Every member calls each.

    Attributes:
        reached: the ids of the parameters that got a gradient here since `begin`.
    """

    def __init__(
        self, comm: Communicator, parameters: Sequence[nn.Parameter], limit: float
    ) -> None:
        self._size = comm.size
        self._sums = OrderedSums(comm)
        self._parameters = parameters
        self._limit = limit
        self._bundles: list[list[nn.Parameter]] = []
        self._totals: list[Tensor] = []
        self.reached: set[int] = set()

    def begin(self) -> None:
        self._sums.take()  # After an error.
        self._totals.clear()
        self.reached.clear()
        by_dtype: dict[torch.dtype, list[nn.Parameter]] = {}
        for parameter in self._parameters:
            if parameter.requires_grad:
                by_dtype.setdefault(parameter.dtype, []).append(parameter)
        self._bundles = [one for alike in by_dtype.values() for one in bundles(alike, self._limit)]

    @torch.no_grad()
    def add(self, *, is_last: bool) -> None:
        for number, bundle in enumerate(self._bundles):
            count = sum(local(parameter).numel() for parameter in bundle)
            term = local(bundle[0]).new_zeros(padded(max(count, 1), self._size))
            for parameter, place in zip(bundle, _places(term, bundle), strict=True):
                if parameter.grad is not None:
                    self.reached.add(id(parameter))
                    place.copy_(local(parameter.grad))
                    parameter.grad = None
            self._sums.add(number, term, gather=is_last)
            if is_last:
                self._totals.append(term)

    @torch.no_grad()
    def finish(self) -> None:
        self._sums.wait()
        for bundle in reversed(self._bundles):
            for parameter, total in zip(bundle, _places(self._totals.pop(), bundle), strict=True):
                parameter.grad = torch.empty_like(parameter)
                local(parameter.grad).copy_(total)


def _places(flat: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    shares = list(map(local, parameters))
    sizes = [share.numel() for share in shares]
    return list(map(Tensor.view_as, flat[: sum(sizes)].split(sizes), shares))
