"""Refusing the parts of megatron-core that need its own training loop."""

from typing import Any

from torch import nn

from paceline.model.precision import FLOAT8
from paceline.optim.optimizers import works_by_element
from paceline.parallel.backend import Setup
from paceline.parallel.megatron.library import check_layout, core

_OTHER_AXES = "Paceline has the tensor and data axes only"
_OWN_BUFFERS = "it writes to the gradient buffers of megatron-core's own wrapper"
_OWN_LOSS = "its extra loss would not be weighted as the batch is"
# By setting: the value that it must have, and why.
_NEEDED: dict[str, tuple[Any, str]] = {
    "pipeline_model_parallel_size": (1, _OTHER_AXES),
    "context_parallel_size": (1, _OTHER_AXES),
    "expert_model_parallel_size": (1, _OTHER_AXES),
    "num_moe_experts": (None, _OWN_LOSS),
    "mtp_num_layers": (None, _OWN_LOSS),
    "gradient_accumulation_fusion": (False, _OWN_BUFFERS),
    "defer_embedding_wgrad_compute": (False, _OWN_BUFFERS),
    "delay_wgrad_compute": (False, _OWN_BUFFERS),
    "cuda_graph_impl": ("none", _OWN_BUFFERS),
    "fp8": (None, "its scales are agreed over processes that may have no batch"),
    "fp4": (None, "its scales are agreed over processes that may have no batch"),
    "perform_initialization": (True, "otherwise the layers do not mark how they are split"),
}
# One weight of each joins several that are split apart, and is marked as if it were one.
_JOINED_WEIGHTS = ("MambaMixer", "GatedDeltaNet")


def configs_of(model: nn.Module) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    kind = core().ModelParallelConfig
    return list({id(config): config for config in found if isinstance(config, kind)}.values())


def check_setup(setup: Setup) -> None:
    if setup.compile or setup.precision in FLOAT8:
        setting = "compile=True" if setup.compile else f"precision={setup.precision!r}"
        raise ValueError(f"{setting} does not work with Megatron. Leave it out, or use FSDP.")
    if not (configs := configs_of(setup.model)):
        raise ValueError(
            f"This {type(setup.model).__name__} has no megatron-core layer. Use DDP or FSDP."
        )
    check_layout(setup.axes.tensor.ranks, setup.axes.data.ranks)
    for config in configs:
        _check_config(config, setup.axes.tensor.size)
    for name, module in setup.model.named_modules():
        if hasattr(module, "ddp_config"):
            raise ValueError(f"The model is wrapped in {type(module).__name__}. Pass it plain.")
        if setup.axes.tensor.size > 1 and type(module).__name__ in _JOINED_WEIGHTS:
            raise ValueError(f"{name}: a split {type(module).__name__} cannot be saved whole.")
    for optimizer in setup.optimizers:
        if setup.axes.tensor.size > 1 and not works_by_element(optimizer):
            raise ValueError(
                "Each process holds a slice of a layer, which may change what "
                f"{type(optimizer).__name__} computes. Use one that works by element."
            )


def _check_config(config: Any, tensor_size: int) -> None:
    needed = _NEEDED | {"tensor_model_parallel_size": (tensor_size, "the grid says so")}
    problems = [
        f"\n  {name}={value!r}: it must be {wanted!r}, since {why}."
        for name, (wanted, why) in needed.items()
        if (value := getattr(config, name, wanted)) != wanted and (value or wanted)
    ]
    if problems:
        raise ValueError(f"Paceline cannot train this {type(config).__name__}." + "".join(problems))
