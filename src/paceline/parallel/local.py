"""DDP or FSDP on one rank: plain PyTorch."""

from paceline.model.placement import place
from paceline.parallel.backend import Backend, Setup, apply_float8_and_compile


class LocalBackend(Backend):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        apply_float8_and_compile(setup)
        place(setup.model, setup.optimizers, self.device)
        self.take_parameters()
