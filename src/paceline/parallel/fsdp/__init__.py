"""Each process holds a share of the weights, gradients and optimizer state."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from paceline.model.activation_checkpoint import check_recomputable, recompute_activations
from paceline.model.blocks import repeated_blocks
from paceline.model.placement import refuse_differences
from paceline.parallel.backend import Backend, Setup
from paceline.parallel.ddp import DDP
from paceline.parallel.expert.plan import ExpertPlan, checked_plan
from paceline.parallel.fsdp.units import choose_units, without_alternatives
from paceline.parallel.splitting import Splits
from paceline.parallel.tensor.plan import TensorPlan, check_plan
from paceline.tensors.determinism import refusal

_SWITCHES = (
    "sync_each_batch",
    "reshard_after_forward",
    "activation_checkpointing",
    "cpu_offload",
    "gather_float32",
)


@dataclass(frozen=True, kw_only=True)
class FSDP:
    """Each process holds a share of the weights, gradients and optimizer state.

    Attributes:
        sync_each_batch: shard gradients after each batch, not once a step. The result is the same,
            in less memory and more time.
        units: the modules that are gathered one at a time: class names and name patterns such as
            "layers.*", or the least number of parameters in one. By default, the repeated blocks.
        shard_over: how many neighbouring processes share one copy of the model, or "node" for
            each machine's. By default, all.
        reshard_after_forward: free a unit after its forward pass, and gather it again for backward.
        activation_checkpointing: compute each unit's activations again in the backward pass.
        cpu_offload: keep the shards in CPU memory, and update them there.
        gather_float32: gather all weights as they are, even those that autocast would round.
        tensor_plan: under a grid, the style of each layer to split, or "auto" for the model's own.
        expert_plan: under a grid, the modules that hold experts, or "auto" for transformers'.
    """

    sync_each_batch: bool = False
    units: tuple[str, ...] | int | None = None
    shard_over: int | Literal["node"] | None = None
    reshard_after_forward: bool = True
    activation_checkpointing: bool = False
    cpu_offload: bool = False
    gather_float32: bool = False
    tensor_plan: TensorPlan = "auto"
    expert_plan: ExpertPlan = "auto"

    def __post_init__(self) -> None:
        for name in _SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name}={value!r}: pass True or False.")
        if self.units is not None and not _is_count(self.units):
            object.__setattr__(self, "units", _unit_names(self.units))
        if self.shard_over not in (None, "node") and not _is_count(self.shard_over):
            raise ValueError(
                f"shard_over={self.shard_over!r}: give a number of processes, 'node', or None."
            )
        check_plan(self.tensor_plan)
        object.__setattr__(self, "expert_plan", checked_plan(self.expert_plan))

    def _backend(self, setup: Setup) -> Backend:
        # On one process too, so that a script that runs there runs on many.
        splits = Splits.planned(setup, self.tensor_plan, self.expert_plan)
        units = choose_units(setup.model, self.units)
        if self.cpu_offload and setup.axes.world.device.type == "cpu":
            raise ValueError("cpu_offload=True, but the model runs on the CPU. Leave it out.")
        if setup.bitwise:
            self._check_bitwise(setup, units)
        size = setup.axes.gradient.size
        if isinstance(self.shard_over, int) and size > 1 and size % self.shard_over:
            raise ValueError(
                f"shard_over={self.shard_over}: it must divide the {size} processes that get "
                "different batches. Use a number that does, or leave it out to shard over all."
            )
        if self.activation_checkpointing:
            check_recomputable(setup.model, units, "Name the modules to recompute in `units`.")
        # The repr of a style of the user's may hold its address.
        styles = [style if isinstance(style, str) else "" for style in splits.layers.values()]
        settings = vars(self) | {"tensor_plan": styles}
        refuse_differences(setup.axes.world, nn.Module(), settings)
        gathered = units if self.units is not None else without_alternatives(setup.model, units)
        backend = splits.build(setup, functools.partial(self._spread, gathered))
        if self.activation_checkpointing:  # Last, so that it goes around a compiled `forward`.
            recompute_activations(setup.model, units)
        return backend

    def _check_bitwise(self, setup: Setup, units: list[nn.Module]) -> None:
        if self.cpu_offload:
            raise refusal("cpu_offload=True updates the weights with another device's kernels")
        blocks = (repeated_blocks(setup.model) or [setup.model]) if setup.compile else []
        inside = {part for block in blocks for part in block.modules() if part is not block}
        for name, module in setup.model.named_modules():
            if module in inside and module in units:
                raise refusal(
                    f"the unit {name} lies inside a compiled block, whose graph it would cut",
                    "Make whole blocks the units",
                )

    def _spread(self, units: list[nn.Module], setup: Setup, splits: Splits) -> Backend:
        if setup.axes.gradient.size == 1 and not self.cpu_offload:
            return DDP()._spread(setup, splits)
        # DTensor and torch's FSDP take most of a second to import.
        from paceline.parallel.fsdp.backend import FSDPBackend

        held = set(setup.model.modules())
        own = [unit for unit in units if unit in held]
        return FSDPBackend(setup, self, own, splits.layers, splits.experts)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _unit_names(given: Any) -> tuple[str, ...]:
    several = given if isinstance(given, list | tuple | set | frozenset) else [given]
    if not several or not all(one and isinstance(one, str | type) for one in several):
        raise ValueError(
            f"units={given!r}: give classes, class names or name patterns such as 'layers.*', or "
            "the least number of parameters in a unit."
        )
    return tuple(sorted(one if isinstance(one, str) else one.__name__ for one in several))
