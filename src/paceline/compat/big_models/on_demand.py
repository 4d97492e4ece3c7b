"""Offloaded parameters that are used without a call of their module, as `x @ self.table.weight` is.

No hook runs for those, and some kernels take a meta tensor without an error and return garbage.
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from paceline._torch.tensors import map_operands
from paceline.compat.big_models import prefetch

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}  # The other properties read no values.
_QUESTIONS = {"size", "dim", "numel", "element_size", "stride", "__len__", "__repr__", "__hash__"}
_QUESTIONS |= {"is_floating_point", "is_complex", "is_contiguous", "nelement", "ndimension"}


class Source(Protocol):
    def stand_in(self, name: str, empty: Tensor) -> Tensor:
        """An `OnDemand` for a weight that it offloads, and otherwise `empty`."""


class OnDemand(Tensor):
    """A meta tensor that fetches its values for any function that needs them."""

    empty: Tensor
    fetch: Callable[[], Tensor]

    @staticmethod
    def of(empty: Tensor, fetch: Callable[[], Tensor]) -> "OnDemand":
        made = empty.detach().as_subclass(OnDemand)
        vars(made).update(empty=empty, fetch=fetch)
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        asks = func.__self__.__name__ not in _VIEWS if name == "__get__" else name in _QUESTIONS
        args, kwargs = map_operands(
            cls, lambda one: one.empty if asks else one.fetch(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class Parameters(dict[str, Any]):
    """A module's `_parameters`. Only `module.weight` during a pass differs from a dict's."""

    source: Source

    def __getitem__(self, name: str) -> Any:
        found = super().__getitem__(name)
        if found is None or not found.is_meta or prefetch.current_pass() is None:
            return found
        return self.source.stand_in(name, found)
