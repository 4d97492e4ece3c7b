"""A back end's state, under the plain model's names, however it is spread over the ranks."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch.compile import is_compiled, plain_key, plain_keys
from paceline.group import Communicator
from paceline.model.loading import Unmatched, load_weights
from paceline.model.meta_init import MetaInit
from paceline.optim.state import (
    Target,
    load_named_state,
    map_state,
    named_state,
    plan_state,
)
from paceline.tensors.sharded import ShardedValue, parts_of

# torch's optimizers keep one of these for a parameter, not one for each element.
_COUNTERS = ("step", "mu_product", "eta", "mu")
_NAME_LISTS = ("params", "param_names")  # In a parameter group.


class BackendState:
    """For parameters that are whole, or DTensors.

    Attributes:
        meta_init: what was built on the meta device and has no values yet.
        targets: for an optimizer that divides its state, the tensors that a checkpoint fills.
    """

    meta_init: MetaInit

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], world: Communicator) -> None:
        self.model = model
        self.optimizers = optimizers
        self.world = world
        self.targets: dict[Optimizer, Target] = {}

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the whole model's parameters."""
        return [tuple(parameter.shape) for parameter in self.model.parameters()]

    @torch.no_grad()
    def weights(self) -> dict[str, Any]:
        """A CPU copy on the main process, gathered a tensor at a time. Tied weights stay tied."""
        self.world.barrier("weights")
        whole, copies, is_main = {}, {}, self.world.rank == 0
        with self.world.tracked("weights"):
            for key, value in self.model.state_dict(keep_vars=True).items():
                if isinstance(value, Tensor) and id(value) not in copies:
                    full = self.whole(value).detach()
                    copies[id(value)] = full.to("cpu", copy=True) if is_main else None
                whole[plain_key(key)] = copies.get(id(value), value)
        return whole if is_main else {}

    def load_weights(
        self, path: str | os.PathLike[str], strict: bool, name: str | None
    ) -> Unmatched:
        state = self.model_state()
        unmatched = load_weights(self.world, self.model, state, path, strict, name, self.unfilled())
        self.load_model_state(state)
        self.meta_init.filled(but=set(unmatched.missing_keys))
        return unmatched

    def unfilled(self) -> set[str]:
        return set(map(plain_key, self.meta_init.keys))

    def model_state(self) -> dict[str, Any]:
        """The live tensors, for a checkpoint to read or fill."""
        state: dict[str, Any] = plain_keys(self.model.state_dict())
        return state

    def load_model_state(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(self._under_live_keys(state))

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [_plain(named_state(self._stepped(), one)) for one in self.optimizers]

    def plan_optimizer_states(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """`saved`, with tensors to fill in place of its meta tensors. It changes nothing."""
        pairs, stepped = zip(self.optimizers, saved, strict=True), self._stepped()
        return [plan_state(stepped, one, state, self.targets.get(one)) for one, state in pairs]

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            load_named_state(self._stepped(), optimizer, state)

    def _stepped(self) -> dict[str, Tensor]:
        """The parameters as the optimizers have them."""
        return {plain_key(name): parameter for name, parameter in self.model.named_parameters()}

    def _under_live_keys(self, state: dict[str, Any]) -> dict[str, Any]:
        """A part that `torch.compile` has wrapped wants its mark back."""
        if not any(map(is_compiled, self.model.modules())):
            return state
        live = {plain_key(key): key for key in self.model.state_dict()}
        return {live.get(key, key): value for key, value in state.items()}

    def whole(self, tensor: Any) -> Any:
        """Every rank calls it."""
        if hasattr(tensor, "full_tensor"):
            return tensor.to(self.world.gather_device).full_tensor()
        return tensor


def without_compile_marks(saved: dict[str, Any]) -> dict[str, Any]:
    """Of an engine's state. Earlier versions saved a compiled part's keys as they were."""
    if not {"model", "draws"} <= saved.keys() or not isinstance(saved["model"], Mapping):
        return saved
    if (model := plain_keys(saved["model"])) is saved["model"]:
        return saved
    marked = [key for key in saved["model"] if key not in model]
    return saved | {
        "model": model,
        "optimizers": list(map(_plain, saved.get("optimizers", ()))),
        "draws": saved["draws"] | {"marked_keys": marked},
    }


def _plain(optimizer_state: dict[str, Any]) -> dict[str, Any]:
    groups = [
        group | {key: list(map(plain_key, group[key])) for key in _NAME_LISTS if key in group}
        for group in optimizer_state["param_groups"]
    ]
    return optimizer_state | {"state": plain_keys(optimizer_state["state"]), "param_groups": groups}


class Part(Protocol):
    """`local` is what this process holds of a parameter whose whole has `shape`."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def local(self) -> Tensor: ...

    def sharded(self, local: Tensor) -> ShardedValue:
        """Views of a tensor that is laid out as `self.local`, each with its place in the whole."""

    def cut(self, whole: Tensor) -> Tensor:
        """This part of `whole`."""


class LocalShardState(BackendState):
    """For plain tensors that are parts of larger parameters, as under DeepSpeed and Megatron.

    Args:
        parts: by the model's own parameter. Any other is whole on every rank.
        holders: the ranks that hold each element of those once.
    """

    def __init__(
        self, plain: BackendState, parts: Mapping[Tensor, Part], holders: Communicator
    ) -> None:
        super().__init__(plain.model, plain.optimizers, plain.world)
        self.parts = parts
        self._holders = holders
        self._by_local = {part.local: part for part in parts.values()}
        self.targets = {one: partial(_target, self._by_local, one) for one in self.optimizers}

    def with_optimizer(self, optimizer: Optimizer) -> "LocalShardState":
        """For one that the back end has not been given."""
        plain = BackendState(self.model, [optimizer], self.world)
        return LocalShardState(plain, self.parts, self._holders)

    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.parts.get(p, p).shape) for p in self.model.parameters()]

    def model_state(self) -> dict[str, Any]:
        held = {parameter: _Held(part, part.local) for parameter, part in self.parts.items()}
        state: dict[str, Any] = plain_keys(self.model.state_dict(keep_vars=True))
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = held[value] if value in held else value.detach()
        return state

    @torch.no_grad()
    def load_model_state(self, state: dict[str, Any]) -> None:
        rest = dict(self._under_live_keys(state))
        for key, live in self.model.state_dict(keep_vars=True).items():
            if isinstance(live, Tensor) and live in self.parts:
                part = self.parts[live]
                part.local.copy_(_local(part, rest.pop(key)))
        self.model.load_state_dict(rest, strict=False)

    def optimizer_states(self) -> list[dict[str, Any]]:
        def spread(part: Part, key: str, value: Any) -> Any:
            return _Held(part, value) if _by_element(key, value, part.local.shape) else value

        return self._mapped(super().optimizer_states(), spread)

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        super().load_optimizer_states(self._mapped(states, own_state))

    def _mapped(self, states: list[Any], change: Callable[[Part, str, Any], Any]) -> list[Any]:
        def of_part(local: Tensor, key: str, value: Any) -> Any:
            return change(self._by_local[local], key, value) if local in self._by_local else value

        return [map_state(self._stepped(), state, of_part) for state in states]

    def whole(self, tensor: Any) -> Any:
        if tensor not in self.parts:
            return tensor
        part = self.parts[tensor]
        whole = part.local.new_zeros(part.shape, device=self.world.device)
        for values, place in parts_of(part.sharded(part.local)):
            whole[place] = values
        if self._holders.size > 1:
            self._holders.tensors.all_reduce(whole.view(-1))
        return whole


def own_state(part: Part, key: str, value: Any) -> Any:
    """What this process keeps of a value in an optimizer's state for the whole parameter."""
    if not _by_element(key, value, part.shape):
        return value
    # A view would keep the whole in memory.
    return _local(part, value).to(part.local, copy=isinstance(value, Tensor))


def _target(
    parts: Mapping[Tensor, Part], optimizer: Optimizer, local: Tensor, key: str, value: Any
) -> Any:
    if local not in parts or not _by_element(key, value, parts[local].shape):
        return value
    live = optimizer.state.get(local, {}).get(key)
    return _Held(parts[local], torch.empty_like(local) if live is None else live)


class _Held(ShardedValue):
    """A checkpoint fills these in place and hands them back."""

    def __init__(self, part: Part, local: Tensor) -> None:
        super().__init__(part.shape, local.dtype, part.sharded(local).shards)
        self.local = local.detach()


def _local(part: Part, value: Tensor | _Held) -> Tensor:
    return value.local if isinstance(value, _Held) else part.cut(value.detach())


def _by_element(key: str, value: Any, shape: torch.Size) -> bool:
    return (
        key not in _COUNTERS and isinstance(value, Tensor | ShardedValue) and value.shape == shape
    )
