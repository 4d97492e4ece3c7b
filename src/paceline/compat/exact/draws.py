"""The global generators inside a loop, which follow the batch's position and not its rank."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from paceline.compat.data import loops
from paceline.tensors.rng import Generators, derive_seed, global_rng_state, set_global_rng_state


@dataclass(eq=False)
class _Loan:
    state: dict[str, Any]
    seed: int


class _Seeding:
    marked: torch.Tensor | None = None

    def begin_turn(self, loop: loops.Loop) -> None:
        if (found := loop.layout).seed is not None:
            position = found.start + loops.world().rank // loop.width
            Generators().seed(derive_seed(found.seed, position))
            mark()

    def end_loop(self, loop: loops.Loop) -> None:
        """`lent` puts them back."""


_seeding = _Seeding()
_loans: list[_Loan] = []


@contextlib.contextmanager
def lent() -> Iterator[None]:
    """Goes around a loop, after which the script's own draws go on. Loops may end in any order."""
    device = loops.world().device
    loops.watchers.add(_seeding)
    _loans.append(loan := _Loan(global_rng_state(device), torch.initial_seed()))
    try:
        yield
    finally:
        del _loans[index := _loans.index(loan)]
        if index < len(_loans):
            _loans[index].state, _loans[index].seed = loan.state, loan.seed
        else:
            set_global_rng_state(loan.state, device)
        mark()


def mark() -> None:
    _seeding.marked = torch.get_rng_state()


def has_drawn() -> bool:
    """From torch's generator for the CPU, since the last `mark`."""
    return _seeding.marked is not None and not torch.equal(_seeding.marked, torch.get_rng_state())


def script_seed() -> int:
    """The one that the script has set, even while a loop has the generators."""
    return _loans[0].seed if _loans else torch.initial_seed()


@contextlib.contextmanager
def alike_on_all(stays: bool) -> Iterator[None]:
    """For an optimizer that draws. If that `stays`, it is also for the rest of the loop's body."""
    loop = loops.current_loop()
    if loop is None or (found := loop.layout).seed is None:
        yield
        return
    with contextlib.nullcontext() if stays else Generators():
        given = found.start + loops.world().size // loop.width - len(found.repeats)
        Generators().seed(derive_seed(found.seed, given, "update"))
        yield
    mark()
