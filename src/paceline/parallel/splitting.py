"""What DDP and FSDP do alike on a grid: plan each axis, and build a back end inside them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from paceline.parallel.backend import Backend, Setup
from paceline.parallel.context import planned_blocks, split_sequences
from paceline.parallel.expert.plan import ExpertPlan, planned_experts
from paceline.parallel.pipeline.backend import PipelineBackend
from paceline.parallel.pipeline.stages import Stages
from paceline.parallel.tensor.plan import TensorPlan, planned_layers
from paceline.tensors.determinism import refusal


@dataclass(frozen=True)
class Splits:
    """Of the whole model. Planning refuses whatever an axis cannot split, and changes nothing."""

    layers: dict[nn.Module, Any]
    experts: dict[nn.Module, str]
    blocks: dict[str, nn.Module]
    stages: Stages | None

    @classmethod
    def planned(cls, setup: Setup, tensor_plan: TensorPlan, expert_plan: ExpertPlan) -> Self:
        axes = setup.axes
        if setup.bitwise and (given := axes.beyond_tensor()):
            raise refusal(f"a grid with {given} adds up a gradient in another order")
        experts = planned_experts(expert_plan, setup)
        layers = planned_layers(tensor_plan, setup, experts)
        stages = Stages(setup) if axes.pipeline.size > 1 else None
        return cls(layers, experts, planned_blocks(setup.model, axes.context), stages)

    def build(self, setup: Setup, spread: Callable[[Setup, "Splits"], Backend]) -> Backend:
        """`spread` builds the back end of a pipeline's stage, or of the whole model."""

        def within(setup: Setup) -> Backend:
            held = set(setup.model.modules())
            experts = {module: name for module, name in self.experts.items() if module in held}
            backend = spread(setup, Splits(dict(self.layers), experts, {}, None))
            own = {name: block for name, block in self.blocks.items() if block in held}
            split_sequences(own, setup.axes.context)
            return backend

        return within(setup) if self.stages is None else PipelineBackend(setup, self.stages, within)
