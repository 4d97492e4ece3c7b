"""Each parameter's part of a process's flat partition, as the optimizers and checkpoints see it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.engine import optimizers
from paceline.group.pieces import Pieces

# torch's optimizers keep one of these for a parameter, not one for each element.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class Flat(Pieces):
    local: Tensor


class Fragment(NamedTuple):
    """`local` holds a flattened parameter's elements from `start` on. It may be empty."""

    shape: torch.Size
    start: int
    local: Tensor

    def pieces(self, local: Tensor) -> Flat:
        """`local` is laid out as this fragment is."""
        pieces = Flat.flat(self.shape, self.start, local)
        assert isinstance(pieces, Flat)
        pieces.local = local.detach()
        return pieces

    def part_of(self, value: Tensor | Flat) -> Tensor:
        if isinstance(value, Flat):
            return value.local
        return value.detach().reshape(-1)[self.start : self.start + len(self.local)]


class Updated(nn.Module):
    """The model as its optimizers have it: a fragment in place of each trained parameter.

    So an optimizer's state, step count included, stays by parameter, as under any strategy.
    """

    def __init__(self, model: nn.Module, fragments: dict[Tensor, Fragment]) -> None:
        super().__init__()
        named = dict(model.named_parameters())
        self._fragments = {name: fragments[p] for name, p in named.items() if p in fragments}
        self._all = named | {name: fragment.local for name, fragment in self._fragments.items()}
        self._replacing = dict(zip(named.values(), self._all.items(), strict=True))

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return iter(self._all.items())

    def adopt(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                name, group["params"][index] = self._replacing[parameter]
                if state := optimizer.state.pop(parameter, None):
                    optimizer.state[group["params"][index]] = self._local_state(name, state)
        optimizers.choose_fastest(optimizer, self)

    def state(self, optimizer: Optimizer) -> dict[str, Any]:
        def spread(name: str, key: str, value: Any) -> Any:
            fragment = self._fragments.get(name)
            if fragment and isinstance(value, Tensor) and value.shape == fragment.local.shape:
                return fragment.pieces(value) if key not in _COUNTERS else value
            return value

        return _mapped(optimizers.named_state(self, optimizer), spread)

    def plan(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        optimizers.check_groups(self, optimizer, saved)

        def target(name: str, key: str, value: Any) -> Any:
            if not self._is_by_element(name, key, value):
                return value
            fragment = self._fragments[name]
            live = optimizer.state.get(fragment.local, {}).get(key)
            if not isinstance(live, Tensor):
                live = torch.empty_like(fragment.local, requires_grad=False)
            return fragment.pieces(live)

        return _mapped(saved, target)

    def load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        local = {name: self._local_state(name, values) for name, values in state["state"].items()}
        optimizers.load_named_state(self, optimizer, state | {"state": local})

    def _local_state(self, name: str, state: dict[str, Any]) -> dict[str, Any]:
        local = dict(state)
        for key, value in state.items():
            if self._is_by_element(name, key, value):
                fragment = self._fragments[name]
                # A view would keep the whole in memory.
                whole = isinstance(value, Tensor)
                local[key] = fragment.part_of(value).to(fragment.local, copy=whole)
        return local

    def _is_by_element(self, name: str, key: str, value: Any) -> bool:
        fragment = self._fragments.get(name)
        if fragment is None or key in _COUNTERS or not isinstance(value, Tensor | Pieces):
            return False
        return value.shape == fragment.shape


def _mapped(state: dict[str, Any], change: Any) -> dict[str, Any]:
    changed = {
        name: {key: change(name, key, value) for key, value in values.items()}
        for name, values in state["state"].items()
    }
    return state | {"state": changed}
