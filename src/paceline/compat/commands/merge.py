"""`merge-weights`."""

import argparse
from typing import Any

from paceline.compat.commands.parsers import add_flag, new_parser


def merge_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    parser = new_parser(
        subparsers, "merge-weights", "write a sharded model's weights as one file", merge_command
    )
    add = parser.add_argument
    add("checkpoint_directory", help="a pytorch_model_fsdp_0 folder, Accelerate's or Paceline's")
    add("output_path", help="the folder for model.safetensors")
    add_flag(parser, "unsafe_serialization", action="store_true", help="write pytorch_model.bin")
    add_flag(parser, "remove_checkpoint_dir", action="store_true", help="delete the shards after")
    return parser


def merge_command(args: argparse.Namespace) -> None:
    # Imported late, so that no other command waits for torch.
    from paceline.compat.checkpoint.merging import merge_fsdp_weights

    is_safe = not args.unsafe_serialization
    merge_fsdp_weights(
        args.checkpoint_directory, args.output_path, is_safe, args.remove_checkpoint_dir
    )
    print(f"Wrote the weights of {args.checkpoint_directory} to {args.output_path}")
