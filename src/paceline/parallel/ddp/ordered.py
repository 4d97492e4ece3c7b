"""DDP's gradient reduction for `bitwise=True`: each microbatch's gradient is added in its turn."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from paceline.group import Communicator
from paceline.group.ordered_sum import OrderedSums, padded
from paceline.group.transport import AllReduceBuffer
from paceline.parallel.ddp.reducer import Bucket, Reducer

_LEAST_MESSAGE = 1 << 20  # Bytes. A smaller one would save no memory that matters.


class OrderedReducer(Reducer):
    """Every backward pass sends its buckets, and the last one gets the sums back in them.

    Beside the buckets, a rank holds its slice of each sum and the message that is arriving. A
    message is at most a quarter of the gradient, so that these stay within one more gradient.
    """

    def __init__(
        self, comm: Communicator, parameters: Sequence[nn.Parameter], limit: float
    ) -> None:
        quarter = sum(parameter.nbytes for parameter in parameters) / 4
        self._limit = min(limit, max(quarter, _LEAST_MESSAGE))
        self._sums = OrderedSums(comm)
        self._is_last = False
        super().__init__(comm, parameters, self._limit, self._allocate)

    def begin(self) -> None:
        self._sums.take()  # After an error.
        super().begin()

    @contextlib.contextmanager
    def reducing(self, sync: bool, overlap: bool) -> Iterator[None]:
        self._is_last = sync
        with super().reducing(True, overlap):
            yield

    def wait(self) -> None:
        self._sums.wait()

    def _after_sum(self) -> None:
        self.wait()
        for bucket in self.buckets:
            for parameter in bucket.parameters:
                parameter.grad = None

    def _allocate(self, count: int, dtype: torch.dtype) -> AllReduceBuffer:
        """Plain memory, since no all-reduce sums it."""
        return self._comm.alone.tensors.allocate(padded(max(count, 1), self._comm.size), dtype)

    def _send(self, bucket: Bucket) -> None:
        flat = bucket.buffer.tensor
        messages = math.ceil(flat.nbytes / max(self._limit, _LEAST_MESSAGE))
        pieces = flat.split(padded(math.ceil(len(flat) / messages), self._comm.size))
        for number, piece in enumerate(pieces):
            self._sums.add((bucket, number), piece, gather=self._is_last)


class OrderedSparse:
    """Sparse gradients are small, so every rank gets each microbatch's, and adds them all."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._terms: dict[Tensor, list[Tensor | None]] = {}

    def clear(self) -> None:
        self._terms.clear()

    def note(self, parameter: Tensor) -> None:
        """After each backward pass."""
        term, parameter.grad = parameter.grad, None
        is_sparse = term is not None and term.is_sparse
        self._terms.setdefault(parameter, []).append(term.coalesce() if is_sparse else term)  # type: ignore[union-attr]

    def total(self, parameter: Tensor) -> Tensor | None:
        """Every member calls it."""
        by_rank = self._comm.all_gather("sparse gradients", self._terms.pop(parameter, []))
        total = None
        for term in itertools.chain(*zip(*by_rank, strict=True)):
            if term is not None and total is None:
                total = term
            elif term is not None and total is not None:
                # Sparse plus dense is refused.
                total = term + total if total.is_sparse else total + term
        return total
