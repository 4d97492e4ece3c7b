"""Local SGD: each process trains by itself, and the weights are averaged now and then."""

import contextlib
import warnings
from typing import Any, Self

import torch
from torch import nn

from paceline.compat.constants import DistributedType
from paceline.compat.shim.finder import is_exact
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils.operations import reduce


class LocalSGD:
    def __init__(
        self, accelerator: Any, model: nn.Module, local_sgd_steps: int, enabled: bool = True
    ) -> None:
        kind = accelerator.distributed_type
        if kind in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise refusal(f"LocalSGD under {kind.value}", "It needs the whole model: use DDP.")
        if enabled and accelerator.state.context_size > 1:
            raise refusal(
                "LocalSGD with cp_size or sp_size",
                "No process has a whole gradient to train by. Pass enabled=False.",
            )
        self.accelerator = accelerator
        self.model = model
        self.local_sgd_steps = local_sgd_steps
        self.enabled = enabled and accelerator.num_processes > 1
        if self.enabled and is_exact() and accelerator.is_main_process:
            warnings.warn(
                "exact=True: under LocalSGD each process trains by itself, so their number changes "
                "the result. Pass enabled=False.",
                stacklevel=2,
            )
        self.num_steps = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.enabled:
            self._stack.enter_context(self.accelerator.no_sync(self.model))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        if kind is None:
            self._average()

    def step(self) -> None:
        self.num_steps += 1
        if self.num_steps % self.local_sgd_steps == 0:
            self._average()

    @torch.no_grad()
    def _average(self) -> None:
        for parameter in self.model.parameters() if self.enabled else ():
            parameter.copy_(reduce(parameter.detach(), "mean"))
