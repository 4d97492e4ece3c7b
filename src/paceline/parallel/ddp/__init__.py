"""Every process holds the whole model, and gradients are summed."""

import math
from dataclasses import dataclass
from typing import get_args

from paceline.model.activation_checkpoint import check_recomputable, recompute_activations
from paceline.model.blocks import repeated_blocks
from paceline.parallel.backend import Backend, LocalBackend, Setup
from paceline.parallel.ddp.backend import DDPBackend
from paceline.parallel.ddp.compression import Compression, check_compressible
from paceline.parallel.ddp.sharded_optimizer import ShardedOptimizerBackend, check_shardable
from paceline.parallel.expert.plan import ExpertPlan, checked_plan
from paceline.parallel.splitting import Splits
from paceline.parallel.tensor.plan import TensorPlan, check_plan
from paceline.tensors.determinism import refusal


@dataclass(frozen=True, kw_only=True)
class DDP:
    """Every process holds the whole model.

    Attributes:
        sync_each_batch: sum gradients after each batch, not once a step. The result is the same.
        bucket_mb: how much gradient is sent at a time, while the backward pass goes on.
        shard_optimizer: divide the optimizer's state among the processes (ZeRO-1).
        compression: sum gradients in this dtype, to send less. Its rounding changes the result.
        tensor_plan: under a grid, the style of each layer to split, or "auto" for the model's own.
        activation_checkpointing: compute each repeated block's activations again in backward.
        expert_plan: under a grid, the modules that hold experts, or "auto" for transformers'.
    """

    sync_each_batch: bool = False
    bucket_mb: float = 25.0
    shard_optimizer: bool = False
    compression: Compression | None = None
    tensor_plan: TensorPlan = "auto"
    activation_checkpointing: bool = False
    expert_plan: ExpertPlan = "auto"

    def __post_init__(self) -> None:
        for name in ("sync_each_batch", "shard_optimizer", "activation_checkpointing"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name}={value!r}: pass True or False.")
        number = isinstance(self.bucket_mb, int | float) and not isinstance(self.bucket_mb, bool)
        if not (number and 0 < self.bucket_mb < math.inf):
            raise ValueError(f"bucket_mb={self.bucket_mb!r}: give a number of megabytes above 0.")
        if self.compression not in (None, *get_args(Compression)):
            raise ValueError(
                f"compression={self.compression!r}: use 'bf16' or 'fp16', or None to send "
                "gradients as they are."
            )
        check_plan(self.tensor_plan)
        object.__setattr__(self, "expert_plan", checked_plan(self.expert_plan))

    def _backend(self, setup: Setup) -> Backend:
        blocks = repeated_blocks(setup.model) if self.activation_checkpointing else []
        if self.activation_checkpointing:
            check_recomputable(setup.model, blocks, "Use torch.utils.checkpoint in its forward.")
        backend = self._checked(setup).build(setup, self._spread)
        if self.activation_checkpointing:  # Last, so that it goes around a compiled `forward`.
            recompute_activations(setup.model, blocks)
        return backend

    def _checked(self, setup: Setup) -> Splits:
        # On one process too, so that a script that runs there runs on many.
        if self.shard_optimizer:
            check_shardable(setup)
        if self.compression is not None:
            if setup.bitwise:
                raise refusal(f"compression={self.compression!r} rounds each process's own sum")
            check_compressible(self.compression, setup.model)
        splits = Splits.planned(setup, self.tensor_plan, self.expert_plan)
        for name in ("sync_each_batch", "shard_optimizer", "compression"):
            if (value := getattr(self, name)) and (splits.layers or splits.experts):
                axis = "a tensor" if splits.layers else "an expert"
                raise ValueError(
                    f"{name}={value!r} does not go with {axis} axis. Leave it out, or to save "
                    "memory, use FSDP on the same grid."
                )
        return splits

    def _spread(self, setup: Setup, splits: Splits) -> Backend:
        if not splits.layers and setup.axes.expert.size == 1:
            return self._unsplit(setup)
        # DTensor takes most of a second to import.
        from paceline.parallel.dtensor.split import SplitBackend

        return SplitBackend(setup, splits.layers, splits.experts, self.bucket_mb * 2**20)

    def _unsplit(self, setup: Setup) -> Backend:
        if setup.axes.gradient.size == 1:  # For its bits, it adds gradients as several ranks do.
            return DDPBackend(setup, self) if setup.bitwise else LocalBackend(setup)
        kind = ShardedOptimizerBackend if self.shard_optimizer else DDPBackend
        return kind(setup, self)
