"""`estimate-memory`: the size of a model's weights, from its config alone."""

import argparse
import importlib
from typing import TYPE_CHECKING, Any

from paceline.compat.commands.parsers import add_flag, new_parser

if TYPE_CHECKING:
    from torch import nn

_BYTES = {"float32": 4, "float16": 2, "int8": 1, "int4": 0.5}
# Weights, gradients and Adam's two moments, all in the one dtype.
_COPIES_IN_TRAINING = 4


def estimate_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    parser = new_parser(
        subparsers,
        "estimate-memory",
        "show how much memory a model's weights need, without loading them",
        estimate_command,
    )
    parser.add_argument("model_name", help="a model on the Hugging Face Hub, or its folder")
    add_flag(parser, "library_name", choices=["timm", "transformers"], default="transformers")
    add_flag(parser, "dtypes", nargs="+", choices=list(_BYTES), default=list(_BYTES))
    add_flag(parser, "trust_remote_code", action="store_true", help="run the model's own code")
    return parser


def estimate_command(args: argparse.Namespace) -> None:
    model = _empty_model(args.model_name, args.library_name, args.trust_remote_code)
    largest, total = _largest_layer(model), _elements(model)
    rows = [("dtype", "Largest layer", "Total size", "Training with Adam")]
    for dtype in args.dtypes:
        size = _BYTES[dtype]
        training = _shown(total * size * _COPIES_IN_TRAINING) if "float" in dtype else "N/A"
        rows.append((dtype, _shown(largest * size), _shown(total * size), training))
    print(f"Memory for {args.model_name}, without activations")
    for row in rows:
        print("{:<8}{:>15}{:>13}{:>21}".format(*row))


def _empty_model(name: str, library: str, trust_remote_code: bool) -> Any:
    import torch

    module = importlib.import_module(library)
    if library == "timm":
        with torch.device("meta"):
            return module.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=False)
    config = module.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    # The class that was saved, so that the head counts too.
    saved = getattr(module, next(iter(config.architectures or ()), ""), None)
    own = [kind for kind in getattr(config, "auto_map", {}) if "AutoModelFor" in kind]
    with torch.device("meta"):
        if saved is not None and not own:
            return saved(config)
        auto = getattr(module, own[0] if own else "AutoModel")
        return auto.from_config(config, trust_remote_code=trust_remote_code)


def _elements(module: "nn.Module", recurse: bool = True) -> int:
    """Tied weights count once."""
    return sum(one.numel() for one in (*module.parameters(recurse), *module.buffers(recurse)))


def _largest_layer(model: "nn.Module") -> int:
    """The most that must be on one device, since a device map keeps it whole."""
    whole = getattr(model, "_no_split_modules", None) or ()
    return max(_elements(one, recurse=type(one).__name__ in whole) for one in model.modules())


def _shown(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.2f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
