"""Accelerate's Megatron-LM plugin, as far as Paceline's `Megatron` strategy goes."""

from typing import Any

from torch import nn

from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils import environment
from paceline.parallel.megatron.library import configs_of

_PREFIX = "MEGATRON_LM_"
_ONLY_ONE = {
    "pp_degree": "Paceline's Megatron strategy has the tensor and data axes only.",
    "context_parallel_size": "Paceline's Megatron strategy has the tensor and data axes only.",
    "expert_model_parallel_size": "Paceline's Megatron strategy has the tensor and data axes only.",
    "num_micro_batches": "Use gradient_accumulation_steps.",
}
# These are the model's to say, by the name on the right.
_OF_THE_MODEL = {
    "sequence_parallelism": "sequence_parallel",
    "recompute_activations": "recompute_granularity",
}


class MegatronLMPlugin:
    """The script builds a megatron-core model after the `Accelerator`, and its own optimizer.

    `use_distributed_optimizer` changes nothing: it would only save memory.
    """

    def __init__(
        self,
        tp_degree: int | None = None,
        pp_degree: int | None = None,
        *,
        num_micro_batches: int | None = None,
        gradient_clipping: float | None = None,
        sequence_parallelism: bool | None = None,
        recompute_activations: bool | None = None,
        use_distributed_optimizer: bool | None = None,
        context_parallel_size: int | None = None,
        expert_model_parallel_size: int | None = None,
        **others: Any,
    ) -> None:
        if chosen := sorted(name for name, value in others.items() if value not in (None, False)):
            raise refusal(
                f"MegatronLMPlugin with {chosen}",
                "Set them in the megatron-core model's config, or in your optimizer and scheduler.",
            )
        self.tp_degree = _size("tp_degree", tp_degree)
        self.pp_degree = _size("pp_degree", pp_degree)
        self.num_micro_batches = _size("num_micro_batches", num_micro_batches)
        self.context_parallel_size = _size("context_parallel_size", context_parallel_size)
        self.expert_model_parallel_size = _size(
            "expert_model_parallel_size", expert_model_parallel_size
        )
        if gradient_clipping is None:
            gradient_clipping = float(environment.text(f"{_PREFIX}GRADIENT_CLIPPING") or 1.0)
        self.gradient_clipping = gradient_clipping
        self.sequence_parallelism = _switch("sequence_parallelism", sequence_parallelism)
        self.recompute_activations = _switch("recompute_activations", recompute_activations)
        self.use_distributed_optimizer = use_distributed_optimizer

    def check(self, model: nn.Module) -> None:
        if not (configs := configs_of(model)):
            raise refusal(
                f"Turning a {type(model).__name__} into a Megatron-LM model",
                "Build a megatron-core model, or split this one by ParallelismConfig's tp_size.",
            )
        for name, field in _OF_THE_MODEL.items():
            if getattr(self, name) and not any(getattr(config, field, None) for config in configs):
                raise ValueError(
                    f"{name}=True, but the model's config has no {field}. Set that there."
                )


def _size(name: str, given: int | None) -> int:
    size = given or environment.whole_number(_PREFIX + name.upper()) or 1
    if size != 1 and name in _ONLY_ONE:
        raise refusal(f"MegatronLMPlugin({name}={size})", _ONLY_ONE[name])
    return size


def _switch(name: str, given: bool | None) -> bool:
    return environment.flag(_PREFIX + name.upper()) if given is None else given
