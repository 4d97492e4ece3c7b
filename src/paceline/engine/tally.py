"""The few numbers that are summed beside a step's gradients."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from paceline.engine.outcomes import Later, Number
from paceline.group import OutOfStepError
from paceline.group.communicator import Link
from paceline.tensors.rng import derive_seed

_SIGNATURES = 1 << 18  # Their squares add up exactly in float64, over 100,000 processes.


class Totals(NamedTuple):
    loss: Number
    weight: Number
    used: Callable[[], list[bool]]


class Tally:
    """It also carries each process's idea of which step this is, which costs no message."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._reads_late = link.connection.device.type != "cpu"
        self._unchecked: tuple[str, Later] | None = None

    def add_up(self, what: str, loss: Number, weight: float, used: list[bool]) -> Totals:
        """Every member calls it, inside a guarded span, with the same `what`."""
        link, device = self._link, self._link.connection.device
        if link.size == 1:
            return Totals(loss, weight, lambda: used)
        signature = derive_seed(what) % _SIGNATURES
        numbers = [signature, signature**2, weight, loss if isinstance(loss, float) else 0.0, *used]
        pinned = device.type == "cuda"
        tally = torch.tensor(numbers, dtype=torch.float64, device="cpu", pin_memory=pinned)
        if not self._reads_late:
            link.tensors.all_reduce(tally)
            total, squares, weight, loss, *users = tally.tolist()
            self._check(what, total, squares)
            return Totals(loss, weight, lambda: [count > 0 for count in users])
        tally = tally.to(device, non_blocking=pinned)
        if not isinstance(loss, float):
            tally[3] = loss
        link.tensors.all_reduce(tally)
        self.catch_up()  # The step before has long been computed, so the host waits for nothing.
        self._unchecked = what, Later.of(tally[:2])
        return Totals(tally[3], tally[2], lambda: (tally[4:] > 0).tolist())

    def catch_up(self) -> None:
        """Make the check that the last `add_up` put off, which waits for the device."""
        unchecked, self._unchecked = self._unchecked, None
        if unchecked is not None:
            what, sums = unchecked
            self._check(what, *sums.read())

    def _check(self, what: str, total: float, squares: float) -> None:
        """Numbers are all equal exactly when the mean of their squares is their mean's square."""
        if not (total.is_integer() and squares.is_integer()):
            total, squares = 0, 1
        if int(total) ** 2 != int(squares) * self._link.size:
            self._link.barrier(what)  # This names each process's call and line.
            raise OutOfStepError(f"The processes are out of step in {what}.")
