"""megatron-core's models, whose layers are split between processes already."""

from dataclasses import dataclass

from paceline.group import Grid, Group
from paceline.parallel.backend import Backend, Setup
from paceline.parallel.megatron import library
from paceline.parallel.megatron.backend import MegatronBackend
from paceline.parallel.megatron.library import check_setup
from paceline.tensors.determinism import refusal


@dataclass(frozen=True, kw_only=True)
class Megatron:
    """Trains a megatron-core model, with tensor and data parallelism as the Engine's grid says."""

    @staticmethod
    def initialize(grid: Grid | Group) -> None:
        """Give megatron-core this layout, and torch's seed. All call it, then build the model."""
        library.initialize(grid if isinstance(grid, Grid) else grid.grid(tensor=1))

    def _backend(self, setup: Setup) -> Backend:
        if setup.bitwise:
            raise refusal(
                "Megatron's layers add up gradients by themselves", "Use DDP or FSDP on the grid"
            )
        check_setup(setup)
        return MegatronBackend(setup)
