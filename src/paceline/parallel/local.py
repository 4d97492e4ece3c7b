"""DDP or FSDP on one process: plain PyTorch."""

import contextlib
from contextlib import AbstractContextManager

from paceline.model.placement import place
from paceline.optim import gradients
from paceline.optim.optimizers import prefer_fused
from paceline.parallel.backend import Backend, Setup, accelerate
from paceline.tensors.device import Number


class LocalBackend(Backend):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        accelerate(setup)
        place(setup.model, setup.optimizers, self.device)
        self.parameters = list(setup.model.parameters())
        for optimizer in setup.optimizers:
            prefer_fused(optimizer, setup.model)

    def reducing(self, sync: bool) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def used(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self.parameters]

    def grad_norm(self) -> Number:
        return gradients.norm(gradients.of(self.parameters), self.device)
