"""Linear layers that multiply in float8, through torchao."""

import warnings

from torch import nn

from paceline.extras import require

_MULTIPLE = 16  # Of both of a weight's sizes, for the hardware's kernels.


def convert_to_float8(model: nn.Module, *, emulate: bool, split_over: int) -> None:
    """`split_over` is the number of processes among which a layer may later be split."""
    float8 = require("torchao.float8", extra="fp8")
    # The weight's gradient sums over the batch's rows, of which there may be any number.
    config = float8.Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    for layer in _convertible(model, float8.float8_linear.Float8Linear, _MULTIPLE * split_over):
        # torchao builds a new layer. The user's own, with its hooks and its mode, takes it over.
        built = float8.convert_to_float8_training(layer, config=config)
        added = vars(built).keys() - vars(nn.Module()).keys()
        vars(layer).update({name: vars(built)[name] for name in added})
        layer.__class__ = type(built)


def _convertible(model: nn.Module, converted: type, multiple: int) -> list[nn.Linear]:
    """A subclass is left alone: it has a `forward` of its own, or its owner never calls it."""
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    tables = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    inner = [layer for layer in linear[:-1] if id(layer.weight) not in tables]
    chosen = [
        layer
        for layer in inner
        if type(layer) in (nn.Linear, converted)
        if not any(size % multiple for size in layer.weight.shape)
    ]
    rule = (
        f"fp8 takes torch.nn.Linear layers whose sizes are both multiples of {multiple}, "
        "except the model's last, which gives its output"
    )
    if not chosen:
        raise ValueError(
            f"No layer of this {type(model).__name__} can compute in fp8: {rule}. "
            "Use precision='bf16'."
        )
    share = _size(chosen) / _size(inner)
    if share < 0.5:
        warnings.warn(
            f"Only {share:.0%} of the linear layers' weights compute in fp8, and the rest in bf16: "
            f"{rule}.",
            stacklevel=2,
        )
    return chosen


def _size(layers: list[nn.Linear]) -> int:
    return sum(layer.weight.numel() for layer in layers)
