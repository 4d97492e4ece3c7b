"""`paceline export`: a checkpoint's weights as plain safetensors, or its LoRA adapter for peft."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from paceline.documents import shortened

_DEFAULT_SHARD_SIZE = "5GB"


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(message)
        try:
            _export(arguments)
        except (ValueError, OSError) as error:
            _say(error)
            return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline export",
        description="Write a checkpoint's model weights as safetensors, which load_state_dict "
        "and transformers' from_pretrained read. Of a model with a LoRA adapter, it writes "
        "the adapter for peft. It needs one process, and little memory unless it merges.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="one checkpoint, or a run's folder for its newest whole one")
    add("out", type=Path, help="a folder, or the name of one file, ending in .safetensors")
    add("--name", help="which engine or module, where the checkpoint holds several")
    add(
        "--dtype",
        choices=["float16", "bfloat16", "float32", "float64"],
        help="convert floating-point weights (default: as saved)",
    )
    add(
        "--max-shard-size",
        metavar="SIZE",
        help=f"divide a folder's weights into files of this size (default: {_DEFAULT_SHARD_SIZE})",
    )
    add("--overwrite", action="store_true", help="replace weights that are already there")
    add("--adapter", help="which LoRA adapter, where the model has several")
    add("--merge", action="store_true", help="write the base model with the adapter added to it")
    add("--base", type=Path, help="for --merge, the base model's folder, if trainable_only was set")
    return parser


def _export(arguments: argparse.Namespace) -> None:
    # Imported late, so that --help does not wait for torch.
    from paceline.checkpoint import adapters
    from paceline.checkpoint.export import stored_weights
    from paceline.checkpoint.format.values import dtype_named
    from paceline.checkpoint.format.weight_files import weight_files, write_weights
    from paceline.checkpoint.weights import model_name, open_checkpoint

    folder, file, limit = _destination(arguments)
    reader = open_checkpoint(arguments.checkpoint.expanduser())
    name = model_name(reader, arguments.name, "--name")
    dtype = arguments.dtype and dtype_named(arguments.dtype)
    weights, adapter = stored_weights(reader, name, dtype), None
    if limit is not None and adapters.has_lora(reader, name):
        adapter = adapters.Adapter(reader, name, arguments.adapter)
    elif arguments.merge or arguments.adapter:
        raise ValueError(f"{reader.folder} describes no LoRA adapter of {name!r}.")
    elif limit is not None and (
        name in reader.notes("adapters") or any(".lora_" in key for key in weights)
    ):
        _say(
            "The model has adapters, but the checkpoint describes no LoRA adapter. Read this "
            "export with load_state_dict: from_pretrained would not find its weights. If the "
            "checkpoint is an old one of LoRA, load it and save it again."
        )
    if adapter is None and reader.notes("frozen").get(name):
        _say("The checkpoint leaves out the frozen weights, and so does this export.")
    if adapter is not None and not arguments.merge:
        weights, file, limit = adapter.weights(weights), adapters.WEIGHTS, None
    elif limit is not None and (folder / adapters.CONFIG).exists():
        raise ValueError(
            f"{folder} holds an adapter, which from_pretrained would add. Give another."
        )
    if not arguments.overwrite and (earlier := weight_files(folder, file)):
        raise ValueError(f"{earlier[0]} exists. Pass --overwrite to replace it.")

    if adapter is not None and limit is not None:
        model = adapter.merged(arguments.base and arguments.base.expanduser())
        adapters.write_model(model.to(dtype) if dtype else model, folder, limit)
        print(f"Wrote the merged model of {reader.folder} to {folder}")
        return
    written = write_weights(folder, weights, limit, file)
    if adapter is not None:
        adapter.write_config(folder)
    megabytes = sum(tensor.nbytes for tensor in weights.values()) / 1e6
    where = written[0] if len(written) == 1 else f"{len(written) - 1} files in {folder}"
    print(f"Wrote {len(weights)} tensors ({megabytes:,.1f} MB) of {reader.folder} to {where}")


def _destination(arguments: argparse.Namespace) -> tuple[Path, str, int | None]:
    """The folder, the file's name, and the size of a file, which is None where OUT names one."""
    from paceline.checkpoint.format.manifest import MANIFEST, STATE
    from paceline.checkpoint.format.weight_files import parse_size

    out = arguments.out.expanduser()
    if arguments.base and not arguments.merge:
        raise ValueError("--base is for --merge. Add that, or leave --base out.")
    if out.suffix == ".safetensors" and not out.is_dir():
        for flag in ("max_shard_size", "merge", "adapter"):
            if getattr(arguments, flag) not in (None, False):
                flag = flag.replace("_", "-")
                raise ValueError(f"{out} is one file. For --{flag}, give a folder.")
        folder, name, limit = out.parent, out.name, None
    else:
        limit = parse_size(arguments.max_shard_size or _DEFAULT_SHARD_SIZE)
        folder, name = out, "model.safetensors"
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give a folder, or a name ending in .safetensors.")
    if (folder / MANIFEST).exists() and (folder / STATE).exists():
        raise ValueError(f"{folder} is a checkpoint, which a later save may remove. Give another.")
    return folder, name, limit


def _say(message: object) -> None:
    print(shortened(f"paceline export: {message}"), file=sys.stderr)
