"""What DeepSpeed's back ends share.

DeepSpeed partitions, reduces, offloads and gathers. Its `backward` and `step` are not used: the
one reaches other engines' models, and the other needs the step's weight before it is known and
updates parameters that got no gradient. The user's optimizers step on fragments instead.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.engine import gradients
from paceline.engine.backend import Backend, Setup
from paceline.engine.outcomes import Number
from paceline.engine.placing import start_from_main
from paceline.engine.strategies.deepspeed.config import weights_dtype
from paceline.engine.strategies.deepspeed.fragments import Fragment, Updated
from paceline.engine.strategies.deepspeed.library import (
    Holder,
    initialize,
    is_partitioned,
    whole_shape,
)


class Zero(Backend):
    """`parameters` are float32 fragments, whose `.grad` is this process's part of the gradient."""

    def __init__(self, setup: Setup, config: dict[str, Any]) -> None:
        super().__init__(setup)
        model = setup.model
        start_from_main(self.link, model)
        self._dtypes = {parameter: parameter.dtype for parameter in model.parameters()}
        self._trained = [p for p in model.parameters() if p.requires_grad and setup.optimizers]
        self._reached: set[Tensor] = set()
        # DeepSpeed makes its float32 weights from the rounded ones.
        rounded = (p for p in self._trained if p.dtype != weights_dtype(config))
        exact = {p: p.data for p in rounded if not is_partitioned(p)}
        with self.link.guarded("DeepSpeed's start"):
            self._engine = initialize(setup.group, Holder(model), config, self._trained)
        self._zero = self._engine.optimizer
        masters = self._find_masters()
        for parameter, values in exact.items():
            masters[parameter].local.copy_(masters[parameter].part_of(values))
        masters = {p: f._replace(local=nn.Parameter(f.local)) for p, f in masters.items()}
        self._fragments = dict(masters)  # Of every parameter that is not whole and exact here.
        self._updated = Updated(model, masters)
        self.parameters = list(self._updated.parameters())
        for optimizer in setup.optimizers:
            self._updated.adopt(optimizer)

    @abstractmethod
    def _find_masters(self) -> dict[Tensor, Fragment]:
        """This process's part of each trained parameter, in DeepSpeed's float32 partitions."""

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
        if sum(parameter.requires_grad for parameter in self._dtypes) > len(self.trainable()):
            raise RuntimeError(
                "A parameter was frozen when the Engine was built, so DeepSpeed has no room for "
                "its gradient. Build the Engine with it trainable, and freeze it afterwards."
            )
        super().begin()
        if self._earlier is not None:
            self._earlier = [None if old is None else old.clone() for old in self._earlier]
        self._forget_gradients()
        self._reached.clear()

    def wait(self) -> None:
        for parameter, gradient in self._summed_gradients().items():
            self._fragments[parameter].local.grad = gradient

    def used(self) -> list[bool]:
        return [parameter in self._reached for parameter in self._dtypes]

    def finish(self, factor: Number, used: Callable[[], list[bool]]) -> None:
        super().finish(factor * self.link.size, used)

    def abandon(self) -> None:
        self._forget_gradients()
        super().abandon()

    def grad_norm(self) -> Number:
        where = self._fragments[self._trained[0]].local.device
        mine = gradients.squared_norm(gradients.of(self.parameters), where)
        total = torch.as_tensor(mine, dtype=torch.float64, device=self.device)
        if self.link.size > 1:
            self.link.tensors.all_reduce(total)
        return total.sqrt() if isinstance(mine, Tensor) else total.sqrt().item()

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        super().update(clip_factor, skip)
        self._publish()

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self._trained if parameter.requires_grad]

    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(whole_shape(parameter)) for parameter in self._dtypes]

    @torch.no_grad()
    def weights(self) -> dict[str, Any]:
        self.link.barrier("weights")
        whole, copies, is_main = {}, {}, self.link.rank == 0
        with self.link.guarded("weights"):
            for key, value in self.model.state_dict(keep_vars=True).items():
                if not isinstance(value, Tensor):
                    whole[key] = value
                    continue
                if value not in copies:
                    joined = self._joined(value).detach()
                    dtype = self._dtypes.get(value, value.dtype)
                    copies[value] = joined.to("cpu", dtype, copy=True) if is_main else None
                whole[key] = copies[value]
        return whole if is_main else {}

    def model_state(self) -> dict[str, Any]:
        pieces = {p: fragment.pieces(fragment.local) for p, fragment in self._fragments.items()}
        state = self.model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = pieces[value] if value in pieces else value.detach()
        return state

    @torch.no_grad()
    def load_model_state(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        for key, live in self.model.state_dict(keep_vars=True).items():
            if isinstance(live, Tensor) and (fragment := self._fragments.get(live)):
                fragment.local.copy_(fragment.part_of(rest.pop(key)))
        self.model.load_state_dict(rest, strict=False)
        with self.link.guarded("the loading of weights"):
            self._publish()

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [self._updated.state(optimizer) for optimizer in self.optimizers]

    def plan_optimizer_states(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._updated.plan(*pair) for pair in zip(self.optimizers, saved, strict=True)]

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            self._updated.load(optimizer, state)

    def _joined(self, tensor: Tensor) -> Tensor:
        if tensor not in self._fragments:
            return tensor
        shape, start, local = self._fragments[tensor]
        flat = local.new_zeros(shape.numel(), device=self.device)
        flat[start : start + len(local)] = local
        if self.link.size > 1:
            self.link.tensors.all_reduce(flat)
        return flat.view(shape)
