"""Which layers are split, and how. Nothing here changes the model, or imports DTensor."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from torch import nn

from paceline.model.blocks import name_matches
from paceline.model.parameters import holders
from paceline.parallel.backend import Setup

TensorPlan = Literal["auto"] | Mapping[str, str]

# transformers' names, so that its plans read as they are.
STYLES = (
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "replicated_with_grad_allreduce",
)
_FORMER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# These take and give whole tensors, so no other layer depends on their being split.
_SELF_CONTAINED = ("colwise_gather_output", "rowwise_split_input", "embedding_rowwise")
_EXAMPLE = 'tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}'


def check_plan(plan: Any) -> None:
    if isinstance(plan, str) and plan == "auto":
        return
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(key, str) for key in plan):
        raise ValueError(f"tensor_plan={plan!r}: pass 'auto', or a mapping such as {_EXAMPLE}.")
    for pattern, style in plan.items():
        if style not in STYLES and not hasattr(style, "src_data_rank"):
            raise ValueError(
                f"tensor_plan gives {pattern} the style {style!r}. Use one of "
                f"{', '.join(STYLES)}, or one of torch's ParallelStyle objects."
            )


def planned_layers(
    plan: TensorPlan, setup: Setup, experts: Collection[nn.Module] = ()
) -> dict[nn.Module, Any]:
    """Each layer to split, with its style. Nothing where the tensor axis is one process long."""
    model, size = setup.model, setup.axes.tensor.size
    if isinstance(plan, str) and size == 1:
        return {}
    if not setup.has_grid:
        raise ValueError(
            "tensor_plan needs a grid. Build grid = world.grid(tensor=2), pass it to the Engine, "
            "and build Steps over grid.data."
        )
    names = {module: name for name, module in model.named_modules()}
    chosen = _own_plan(model, experts) if isinstance(plan, str) else _given_plan(plan, names)
    layers = dict(part for pair in chosen.items() for part in _through_adapters(*pair, names))
    for places in holders(model).values():
        tied = [module for module, _ in places]
        styles = [layers.get(module) for module in tied]
        if len(tied) == 1 or not any(styles):
            continue
        if all(styles) and len(set(map(_split_axis, tied, styles)) - {None}) <= 1:
            continue
        if not (isinstance(plan, str) and set(styles) <= {None, *_SELF_CONTAINED}):
            raise ValueError(
                f"{' and '.join(names[module] for module in tied)} share a weight, but tensor_plan "
                "does not split them alike. Leave both out, or for an embedding and its head, use "
                "embedding_rowwise and colwise_gather_output."
            )
        layers = {module: style for module, style in layers.items() if module not in tied}
    for layer, style in layers.items():
        if isinstance(style, str):
            _check_layer(names[layer], layer, style, size)
    if isinstance(plan, str):
        _check_heads(names, layers, size)
    if not layers:
        raise ValueError(f"The model's own plan splits nothing. Give one, such as {_EXAMPLE}.")
    return layers if size > 1 else {}


def _given_plan(plan: Mapping[str, Any], names: dict[nn.Module, str]) -> dict[nn.Module, Any]:
    chosen: dict[nn.Module, Any] = {}
    for pattern, style in plan.items():
        matched = [module for module, name in names.items() if name_matches(name, pattern)]
        if not matched:
            linear = [name for module, name in names.items() if isinstance(module, nn.Linear)]
            raise ValueError(
                f"tensor_plan names {pattern!r}, which matches no module. A * stands for one part "
                f"of a name; this model's linear layers begin with {linear[:4]}."
            )
        for module in matched:
            if chosen.setdefault(module, style) != style:
                raise ValueError(f"tensor_plan gives {names[module]} two styles. Give it one.")
    return chosen


def _own_plan(model: nn.Module, experts: Collection[nn.Module]) -> dict[nn.Module, Any]:
    """It leaves out the experts that another axis splits."""
    taken = {id(part) for module in experts for part in (module, *module.parameters())}
    chosen: dict[nn.Module, Any] = {}
    for owner in model.modules():
        if not (plan := vars(owner).get("_tp_plan") or getattr(type(owner), "_tp_plan", None)):
            continue
        for name, part in [*owner.named_modules(), *owner.named_parameters()]:
            for pattern, style in plan.items():
                if id(part) in taken or not name_matches(name, pattern):
                    continue
                style = _FORMER_NAMES.get(style, style)
                if style not in STYLES or not isinstance(part, nn.Module):
                    raise ValueError(
                        f"{type(owner).__name__}'s own plan gives {name} the style {style!r}, "
                        "which Paceline lacks. Pass a tensor_plan that leaves that layer whole."
                    )
                chosen.setdefault(part, style)
    if not chosen:
        raise ValueError(
            f"The grid has a tensor axis, but {type(model).__name__} has no plan of its own for "
            f"splitting its layers. Give the strategy one, such as {_EXAMPLE}."
        )
    return chosen


def _through_adapters(
    layer: Any, style: Any, names: dict[nn.Module, str]
) -> Iterator[tuple[nn.Module, Any]]:
    """Of a LoRA pair, the factor on the side that is split goes with the layer that it adapts."""
    if not (isinstance(style, str) and hasattr(layer, "lora_A") and hasattr(layer, "base_layer")):
        yield layer, style
        return
    if not style.startswith(("colwise", "rowwise")) or getattr(layer, "lora_variant", None):
        raise ValueError(f"{names[layer]} cannot be split: only plain LoRA on a linear layer can.")
    factors = layer.lora_B if style.startswith("colwise") else layer.lora_A
    yield from ((part, style) for part in (layer.base_layer, *factors.values()))


def _split_axis(layer: nn.Module, style: Any) -> int | None:
    """Of its weight, where the style's name tells."""
    if not isinstance(style, str) or style == "replicated_with_grad_allreduce":
        return None
    return int(isinstance(layer, nn.Embedding) == style.startswith("colwise"))


def _check_layer(name: str, layer: nn.Module, style: str, size: int) -> None:
    axis = _split_axis(layer, style)
    if axis is None:
        return
    kind = nn.Embedding if style == "embedding_rowwise" else nn.Linear
    if not isinstance(layer, kind) or "weight" not in layer._parameters:
        raise ValueError(
            f"{name} is a {type(layer).__name__}, but {style} splits a plain {kind.__name__}. "
            "Name other layers in tensor_plan."
        )
    if isinstance(layer, nn.Embedding) and (layer.sparse or layer.max_norm is not None):
        raise ValueError(f"{name} is sparse or has a max_norm. Leave it out of tensor_plan.")
    if style not in _SELF_CONTAINED and (width := layer.weight.shape[axis]) % size:
        raise ValueError(
            f"{name} has {width} {'inputs' if axis else 'outputs'}, which {size} processes cannot "
            "share evenly. Use a tensor size that divides them."
        )


def _check_heads(names: dict[nn.Module, str], layers: dict[nn.Module, Any], size: int) -> None:
    for module, name in names.items():
        keys, width = getattr(module, "k_proj", None), getattr(module, "head_dim", None)
        keys = getattr(keys, "base_layer", keys)
        if isinstance(keys, nn.Linear) and isinstance(width, int) and layers.get(keys) == "colwise":
            if (heads := keys.out_features // width) % size == 0:
                continue
            raise ValueError(
                f"{name} has {heads} key and value heads, which {size} processes cannot share "
                "evenly. Use a tensor size that divides them."
            )
