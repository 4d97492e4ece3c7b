"""Sharding replaces a model's parameters. Whatever refers to the old ones must follow."""

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from paceline._torch.autograd import Hooks, hooks_of, set_hooks
from paceline._torch.tensors import take_contents
from paceline.group.late_checks import user_level
from paceline.optim.optimizers import SUCCESSOR
from paceline.tensors.nested import listed, map_tensors
from paceline.tensors.sharded import fill, is_dtensor

_PREDECESSOR = "_paceline_predecessor"
_Old = tuple[weakref.ref[nn.Parameter], dict[str, Any], Hooks]


@contextlib.contextmanager
def rebinding(model: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Put around whatever replaces the parameters. They are matched by name."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    # Weakly, and out of the optimizers: or the whole model would stay in memory beside its shards.
    old = {name: (weakref.ref(p), vars(p), hooks_of(p)) for name, p in model.named_parameters()}
    held = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            states = [optimizer.state.pop(parameter, None) for parameter in group["params"]]
            held.append((optimizer, group, [names[id(p)] for p in group["params"]], states))
            group["params"].clear()
    try:
        yield
    finally:
        _hand_over(model, old)
        replaced = dict(model.named_parameters())
        for optimizer, group, members, states in held:
            group["params"].extend(replaced[name] for name in members)
            for parameter, state in zip(group["params"], states, strict=True):
                if state:
                    optimizer.state[parameter] = {
                        key: value if key == "step" else _like(parameter, value)
                        for key, value in state.items()
                    }


@contextlib.contextmanager
def keeping_parameters(model: nn.Module) -> Iterator[None]:
    """Put around a move. To some devices, torch moves a parameter by making a new one.

    That would leave the optimizer with the old ones, and untie those that are shared.
    """
    before = holders(model)
    yield
    for parameter, places in before.items():
        moved = places[0][0]._parameters[places[0][1]]
        if moved is not None and moved is not parameter:
            take_contents(parameter, moved)
            set_hooks(parameter, hooks_of(parameter))
        for module, name in places:
            if module._parameters[name] is not parameter:
                setattr(module, name, parameter)


def holders(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """Each parameter's modules, with its name in each. A tied one has several."""
    found: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(parameter, []).append((module, name))
    return found


class Predecessor:
    """A parameter that the script still holds, and the node at which its gradient would arrive."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.edge = get_gradient_edge(parameter) if parameter.requires_grad else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the successor has none.


def predecessor_of(tensor: Tensor) -> Predecessor | None:
    found: Predecessor | None = vars(tensor).get(_PREDECESSOR)
    return found


class Successor:
    """In sets and dicts, a parameter stands for the one that it has replaced."""

    __slots__ = ()

    def __hash__(self) -> int:
        predecessor = self.__dict__.get(_PREDECESSOR)
        return id(self if predecessor is None else predecessor.parameter)

    def __eq__(self, other: object) -> Any:
        is_same = isinstance(other, Successor) and other is not self and hash(other) == hash(self)
        return is_same or Tensor.__eq__(self, other)  # type: ignore[call-overload]


class ReplacedParameter(Successor):
    """What a parameter becomes that the script still holds: each use goes to its successor.

    `torch.utils.swap_tensors` cannot turn it into a DTensor. Nor would that be enough, since a
    module holds another tensor while its weights are gathered.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_successors(args), **_successors(kwargs or {}))

    def __getattribute__(self, name: str) -> Any:
        if name == "__torch_function__":
            return object.__getattribute__(self, name)
        return _successors(self) if name == SUCCESSOR else getattr(_successors(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_successors(self), name, value)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return repr(_successors(self))


def _hand_over(model: nn.Module, old: dict[str, _Old]) -> None:
    held: dict[str, tuple[Tensor, Any, str]] = {}
    for key, (reference, attributes, hooks) in old.items():
        path, _, name = key.rpartition(".")
        slots, parameter = model.get_submodule(path)._parameters, reference()
        if (new := slots[name]) is parameter or new is None:
            continue
        new.__dict__ = attributes | vars(new)
        set_hooks(new, hooks)
        if parameter is not None and not isinstance(parameter, ReplacedParameter):
            held[key] = parameter, slots, name
    in_use = _in_modules() if held else set()
    for place in held.values():
        if id(place[0]) not in in_use:
            _redirect(*place)
    if shared := [key for key, (p, _, _) in held.items() if id(p) in in_use and p.requires_grad]:
        warnings.warn(
            f"Another module shares {listed(shared, str)} with this model. Sharding unties them, "
            "so that module keeps the present values. Share the layer, not its parameter, or "
            "give one Engine a model that holds both modules.",
            RuntimeWarning,
            stacklevel=user_level(),
        )


def _in_modules() -> set[int]:
    """A reference model may share frozen weights, and nothing leads from them to it."""
    modules = (one for one in gc.get_objects() if issubclass(type(one), nn.Module))
    return {id(p) for module in modules for p in vars(module).get("_parameters", {}).values()}


def _redirect(old: Tensor, slots: Any, name: str) -> None:
    if type(old) is nn.Parameter:
        device = old.device if old.is_meta else slots[name].device  # Its gradient comes there.
        old.grad, old.data = None, old.new_empty((), device=device).expand(old.shape)
    # An autograd.Function takes it as it is, so it must be able to get a gradient.
    old.requires_grad_(old.is_floating_point())
    vars(slots[name])[_PREDECESSOR] = Predecessor(old)
    old.__dict__ = {"place": (slots, name)}
    old.__class__ = _replaced(type(old))


@functools.cache
def _replaced(kind: type) -> type:
    return type(kind.__name__, (ReplacedParameter, kind), {})


def _successors(value: Any) -> Any:
    if isinstance(value, ReplacedParameter):
        slots, name = object.__getattribute__(value, "place")
        return slots[name]
    if isinstance(value, Tensor) or not isinstance(value, list | tuple | dict):
        return value
    return map_tensors(lambda part: _successors(part) if isinstance(part, Tensor) else part, value)


def _like(parameter: Tensor, value: Any) -> Any:
    if type(value) is not Tensor:
        return value
    if not is_dtensor(parameter) or value.shape != parameter.shape:
        return value.to(parameter.device) if value.shape == parameter.shape else value
    share = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
    fill(share, value)
    return share
