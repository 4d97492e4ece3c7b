"""megatron-core's models, whose layers are split between processes already."""

from dataclasses import dataclass

from paceline.engine.backend import Backend, Setup


@dataclass(frozen=True, kw_only=True)
class Megatron:
    """Trains a megatron-core model with tensor and data parallelism."""

    def _backend(self, setup: Setup) -> Backend:
        from paceline.engine.strategies.megatron.parallel import MegatronParallel

        return MegatronParallel(setup, self)
