"""What DeepSpeed's back ends share.

DeepSpeed partitions, reduces, offloads and gathers. Its `backward` and `step` are not used: the
one reaches other engines' models, and the other needs the step's weight before it is known and
updates parameters that got no gradient. The user's optimizers step on fragments instead.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch.compile import plain_key
from paceline.model.meta_init import allocate
from paceline.model.placement import broadcast_weights
from paceline.optim import gradients
from paceline.optim.grad_norm import LocalGradients
from paceline.optim.optimizers import prefer_fused
from paceline.parallel.backend import Backend, Setup
from paceline.parallel.deepspeed.config import weights_dtype
from paceline.parallel.deepspeed.library import initialize, is_partitioned
from paceline.parallel.root import Holder
from paceline.parallel.state import LocalShardState, own_state
from paceline.tensors.device import Number
from paceline.tensors.sharded import ShardedValue


class Fragment(NamedTuple):
    """`local` holds a flattened parameter's elements from `start` on. It may be empty."""

    shape: torch.Size
    start: int
    local: Tensor

    def sharded(self, local: Tensor) -> ShardedValue:
        return ShardedValue.flat(self.shape, self.start, local)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + len(self.local)]


class ZeroBackend(Backend, ABC):
    """`parameters` are float32 fragments, whose `.grad` is this process's part of the gradient."""

    shards_gradients = reuses_gradient_memory = True

    def __init__(self, setup: Setup, config: dict[str, Any]) -> None:
        super().__init__(setup)
        model = setup.model
        broadcast_weights(self.comm, model)
        # DeepSpeed would make its float32 weights from the rounded ones.
        rounded = (p for p in model.parameters() if p.dtype != weights_dtype(config))
        exact: dict[Tensor, Tensor] = {
            p: p.data for p in rounded if not (p.is_meta or is_partitioned(p))
        }
        # Host memory costs nothing until it is touched, and DeepSpeed takes a tensor at a time.
        allocate(model, torch.device("cpu"))
        self._dtypes: dict[Tensor, torch.dtype] = {p: p.dtype for p in model.parameters()}
        self._trained = [p for p in model.parameters() if p.requires_grad and setup.optimizers]
        self._frozen = set(model.parameters()) - set(self._trained)
        self._reached: set[int] = set()  # The ids of the parameters used here since `begin`.
        with self.comm.tracked("DeepSpeed's start"):
            self._engine = initialize(setup.axes.gradient, Holder(model), config, self._trained)
        self._zero = self._engine.optimizer
        self.parts = {
            parameter: fragment._replace(
                local=nn.Parameter(fragment.local, parameter not in self._frozen)
            )
            for parameter, fragment in self._find_fragments().items()
        }
        for parameter, part in self.parts.items():
            if parameter in exact:
                part.local.data.copy_(part.cut(exact.pop(parameter)))
        own: dict[Tensor, Any] = {parameter: part.local for parameter, part in self.parts.items()}
        self._named = {plain_key(name): own.get(p, p) for name, p in model.named_parameters()}
        self.parameters = list(self._named.values())
        self._groups = 0
        self._adopt_new_groups()
        self.state = _ZeroState(self)

    @abstractmethod
    def _find_fragments(self) -> dict[Tensor, Fragment]:
        """Views of DeepSpeed's partitions: for a trained parameter, of the float32 ones."""

    @abstractmethod
    def _summed_gradients(self) -> dict[Tensor, Tensor]:
        """The mean over the processes, as fragments. They may lie in DeepSpeed's own buffers."""

    @abstractmethod
    def _forget_gradients(self) -> None:
        """Have DeepSpeed start its sum from nothing, also after an error."""

    @abstractmethod
    def _publish(self) -> None:
        """Bring the weights that the model computes with up to date with the fragments."""

    def begin(self) -> None:
        if not self._trained:
            raise RuntimeError("Under ZeRO-3, backward needs an optimizer. Pass one to the Engine.")
        if any(parameter.requires_grad for parameter in self._frozen):
            raise RuntimeError(
                "A parameter was frozen when the Engine was built, so DeepSpeed has no room for "
                "its gradient. Build the Engine with it trainable, and freeze it afterwards."
            )
        super().begin()
        self._forget_gradients()
        self._reached.clear()

    def wait(self) -> None:
        for parameter, gradient in self._summed_gradients().items():
            self.parts[parameter].local.grad = gradient

    def used(self) -> list[bool]:
        return [id(parameter) in self._reached for parameter in self._dtypes]

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        super().finish(factor * self.comm.size, used)

    def abandon(self) -> None:
        self._forget_gradients()
        super().abandon()

    def local_gradients(self) -> list[LocalGradients]:
        return [LocalGradients(gradients.of(self.parameters), 1)]

    def grad_norm(self) -> Number:
        is_offloaded = self.parts[self._trained[0]].local.is_cpu
        return float(super().grad_norm()) if is_offloaded else super().grad_norm()

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        self._adopt_new_groups()
        super().update(clip_factor, skip)
        self._publish()

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self._trained if parameter.requires_grad]

    def _adopt_new_groups(self) -> None:
        groups = sum(len(optimizer.param_groups) for optimizer in self.optimizers)
        if groups != self._groups:
            self._groups = groups
            for optimizer in self.optimizers:
                self._adopt(optimizer)

    def _adopt(self, optimizer: Optimizer) -> None:
        """Its state, step counts included, stays by parameter, as under any strategy."""
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if (part := self.parts.get(parameter)) is not None:
                    group["params"][index] = part.local
                    for key, value in optimizer.state.pop(parameter, {}).items():
                        optimizer.state[part.local][key] = own_state(part, key, value)
        prefer_fused(optimizer, self.model)


class _ZeroState(LocalShardState):
    def __init__(self, backend: ZeroBackend) -> None:
        super().__init__(backend.state, backend.parts, backend.comm)
        self._backend = weakref.proxy(backend)  # So that a dropped Engine is freed at once.

    def load_model_state(self, state: dict[str, Any]) -> None:
        super().load_model_state(state)
        with self.world.tracked("the loading of weights"):
            self._backend._publish()

    def _stepped(self) -> dict[str, Tensor]:
        self._backend._adopt_new_groups()
        return dict(self._backend._named)

    def whole(self, tensor: Any) -> Any:
        return super().whole(tensor).to(self._backend._dtypes.get(tensor, tensor.dtype))
