"""`paceline export`: a checkpoint's weights as safetensors, for peft or in torch's own format."""

import argparse
import contextlib
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from paceline.documents import shortened

if TYPE_CHECKING:
    from paceline.urls import Location, Url

_DEFAULT_SHARD_SIZE = "5GB"
_LEFT_OUT = "The checkpoint leaves out the frozen weights, and so does this export."


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(message)
        try:
            _export(arguments)
        except (ValueError, OSError, ImportError) as error:
            _say(error)
            return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline export",
        description="Write a checkpoint's model weights as safetensors, which load_state_dict "
        "and transformers' from_pretrained read. Of a model with a LoRA adapter, it writes "
        "the adapter for peft. It needs one process, and little memory unless it merges. "
        "Both places may be URLs, such as s3://bucket/run.",
    )
    add = parser.add_argument
    add("checkpoint", help="one checkpoint, or a run's folder for its newest whole one")
    add("out", help="a folder, or the name of one file, ending in .safetensors")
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
    add(
        "--format",
        choices=["safetensors", "dcp"],
        default="safetensors",
        help="dcp is a folder of torch.distributed.checkpoint's (default: safetensors)",
    )
    add("--with-optimizer", action="store_true", help="for dcp, write the optimizers' state too")
    return parser


def _export(arguments: argparse.Namespace) -> None:
    # Imported late, so that --help does not wait for torch.
    from paceline.checkpoint import adapters
    from paceline.checkpoint.export import stored_weights
    from paceline.checkpoint.format.values import dtype_named
    from paceline.checkpoint.format.weight_files import weight_files, write_weights
    from paceline.checkpoint.weights import model_name, open_checkpoint
    from paceline.urls import location_of

    folder, file, limit = _destination(arguments)
    reader = open_checkpoint(location_of(arguments.checkpoint))
    name = model_name(reader, arguments.name, "--name")
    dtype = arguments.dtype and dtype_named(arguments.dtype)
    if arguments.format == "dcp":
        from paceline.checkpoint.torch_export import torch_files, write_torch_folder

        if reader.notes("frozen").get(name):
            _say(_LEFT_OUT)
        with _writing(folder, torch_files, arguments.overwrite) as local:
            count = write_torch_folder(reader, name, local, dtype, arguments.with_optimizer)
        print(f"Wrote {count} tensors of {reader.folder} to {folder}")
        return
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
        _say(_LEFT_OUT)
    if adapter is not None and not arguments.merge:
        weights, file, limit = adapter.weights(weights), adapters.WEIGHTS, None
    elif limit is not None and (folder / adapters.CONFIG).exists():
        raise ValueError(
            f"{folder} holds an adapter, which from_pretrained would add. Give another."
        )
    writing = _writing(folder, lambda at: weight_files(at, file), arguments.overwrite)
    if adapter is not None and limit is not None:
        with writing as local:
            model = adapter.merged(arguments.base and arguments.base.expanduser())
            adapters.write_model(model.to(dtype) if dtype else model, local, limit)
        print(f"Wrote the merged model of {reader.folder} to {folder}")
        return
    with writing as local:
        written = [folder / path.name for path in write_weights(local, weights, limit, file)]
        if adapter is not None:
            adapter.write_config(local)
    megabytes = sum(tensor.nbytes for tensor in weights.values()) / 1e6
    where = written[0] if len(written) == 1 else f"{len(written) - 1} files in {folder}"
    print(f"Wrote {len(weights)} tensors ({megabytes:,.1f} MB) of {reader.folder} to {where}")


@contextlib.contextmanager
def _writing(
    folder: "Location", files_in: Callable[["Location"], list["Location"]], overwrite: bool
) -> Iterator[Path]:
    """Where to write. For a store it is a temporary folder, which is uploaded once it is whole.

    `files_in` lists an export's weight files, the one that a reader opens first at the front.
    """
    if (earlier := files_in(folder)) and not overwrite:
        raise ValueError(f"{earlier[0]} exists. Pass --overwrite to replace it.")
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="paceline-export-") as temporary:
        yield (local := Path(temporary))
        weights = [path.name for path in files_in(local)]
        for path in earlier if [path.name for path in earlier] != weights or weights[1:] else ():
            path.unlink()  # An index must never lead to a mix of old and new.
        for name in [*sorted({path.name for path in local.iterdir()} - {*weights}), *weights[::-1]]:
            _upload(local / name, folder / name)


def _upload(path: Path, url: "Url") -> None:
    def fill(target: BinaryIO) -> None:
        with open(path, "rb") as source:
            shutil.copyfileobj(source, target, 2**24)

    url.write(fill)


def _destination(arguments: argparse.Namespace) -> tuple["Location", str, int | None]:
    """The folder, the file's name, and the size of a file, which is None where OUT names one."""
    from paceline.checkpoint.format.manifest import MANIFEST, STATE
    from paceline.checkpoint.format.weight_files import parse_size
    from paceline.urls import Url, location_of

    out = location_of(arguments.out)
    if isinstance(out, Url):
        out.check()
    if arguments.with_optimizer and arguments.format != "dcp":
        raise ValueError("--with-optimizer is for --format dcp. Add that, or leave it out.")
    is_file = out.suffix == ".safetensors" and not out.is_dir()
    if is_file and arguments.format == "dcp":
        raise ValueError(f"{out} is one file. For --format dcp, give a folder.")
    for flag in ("max_shard_size", "merge", "adapter"):
        if getattr(arguments, flag) not in (None, False):
            flag = flag.replace("_", "-")
            if is_file:
                raise ValueError(f"{out} is one file. For --{flag}, give a folder.")
            if arguments.format == "dcp":
                raise ValueError(f"--{flag} is for safetensors. Leave it or --format dcp out.")
    if arguments.base and not arguments.merge:
        raise ValueError("--base is for --merge. Add that, or leave --base out.")
    if is_file:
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
