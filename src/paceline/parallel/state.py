"""What DeepSpeed and Megatron share: plain tensors that are parts of larger parameters."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from paceline.group.communicator import Communicator
from paceline.optim.state import check_groups, load_named_state, named_state
from paceline.parallel.backend import Backend
from paceline.tensors.sharded import ShardedValue, parts_of

# torch's optimizers keep one of these for a parameter, not one for each element.
_COUNTERS = ("step", "mu_product", "eta", "mu")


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


class Parted(Backend):
    """Saves, loads and joins the parts by parameter name, as whole tensors.

    Attributes:
        parts: by the model's own parameter. Any other is whole on every process.
        holders: the processes that hold each element of those once.
    """

    parts: Mapping[Tensor, Part]
    holders: Communicator

    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.parts.get(p, p).shape) for p in self.model.parameters()]

    @torch.no_grad()
    def weights(self) -> dict[str, Any]:
        self.everyone.barrier("weights")
        whole, copies, is_main = {}, {}, self.everyone.rank == 0
        with self.everyone.tracked("weights"):
            for key, value in self.model.state_dict(keep_vars=True).items():
                if not isinstance(value, Tensor):
                    whole[key] = value
                    continue
                if value not in copies:
                    joined = self._joined(value).detach()
                    copies[value] = joined.to("cpu", copy=True) if is_main else None
                whole[key] = copies[value]
        return whole if is_main else {}

    def model_state(self) -> dict[str, Any]:
        held = {parameter: _Held(part, part.local) for parameter, part in self.parts.items()}
        state = self.model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = held[value] if value in held else value.detach()
        return state

    @torch.no_grad()
    def load_model_state(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        for key, live in self.model.state_dict(keep_vars=True).items():
            if isinstance(live, Tensor) and live in self.parts:
                part = self.parts[live]
                part.local.copy_(_local(part, rest.pop(key)))
        self.model.load_state_dict(rest, strict=False)

    def optimizer_states(self) -> list[dict[str, Any]]:
        def spread(part: Part, key: str, value: Any) -> Any:
            return _Held(part, value) if _by_element(key, value, part.local.shape) else value

        stepped = self._stepped()
        return [self._mapped(named_state(stepped, o), spread) for o in self.optimizers]

    def plan_optimizer_states(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        live = {p: state for o in self.optimizers for p, state in o.state.items()}

        def target(part: Part, key: str, value: Any) -> Any:
            if not _by_element(key, value, part.shape):
                return value
            local = live.get(part.local, {}).get(key)
            return _Held(part, torch.empty_like(part.local) if local is None else local)

        for optimizer, state in zip(self.optimizers, saved, strict=True):
            check_groups(self._stepped(), optimizer, state)
        return [self._mapped(state, target) for state in saved]

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            load_named_state(self._stepped(), optimizer, self._mapped(state, own_state))

    def _stepped(self) -> nn.Module:
        """The model as its optimizers have it."""
        return self.model

    def _mapped(
        self, state: dict[str, Any], change: Callable[[Part, str, Any], Any]
    ) -> dict[str, Any]:
        changed = dict(state["state"])
        for name, parameter in self.model.named_parameters():
            if name in changed and parameter in self.parts:
                part = self.parts[parameter]
                changed[name] = {key: change(part, key, v) for key, v in changed[name].items()}
        return state | {"state": changed}

    def _joined(self, tensor: Tensor) -> Tensor:
        if tensor not in self.parts:
            return tensor
        part = self.parts[tensor]
        whole = part.local.new_zeros(part.shape, device=self.device)
        for values, place in parts_of(part.sharded(part.local)):
            whole[place] = values
        if self.holders.size > 1:
            self.holders.tensors.all_reduce(whole.view(-1))
        return whole


class Renamed(nn.Module):
    """Only the names of some parameters, for the functions that want a model."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self._named = parameters

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return iter(self._named.items())


def own_state(part: Part, key: str, value: Any) -> Any:
    """What this process keeps of a value in an optimizer's state for the whole parameter."""
    if not _by_element(key, value, part.shape):
        return value
    # A view would keep the whole in memory.
    return _local(part, value).to(part.local, copy=isinstance(value, Tensor))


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


@torch.no_grad()
def whole_weights(model: nn.Module, comm: Communicator) -> dict[str, Any]:
    """A CPU copy on the main process, gathered a tensor at a time. Tied weights stay tied."""
    comm.barrier("weights")
    whole: dict[str, Any] = {}
    copies: dict[int, Any] = {}
    with comm.tracked("weights"):
        for key, value in model.state_dict(keep_vars=True).items():
            if not isinstance(value, Tensor):
                whole[key] = value
                continue
            if id(value) not in copies:
                full = value
                if hasattr(value, "full_tensor"):  # NCCL cannot gather a shard from the CPU.
                    full = value.to(comm.device).full_tensor()  # type: ignore[attr-defined]
                copies[id(value)] = full.detach().to("cpu", copy=True) if comm.rank == 0 else None
            whole[key] = copies[id(value)]
    return whole if comm.rank == 0 else {}
