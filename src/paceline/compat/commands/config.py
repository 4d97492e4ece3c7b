"""`config default`."""

import argparse
import sys
from typing import Any

from paceline.compat.commands.parsers import add_flag, new_parser
from paceline.compat.launch import config_file


def get_config_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    parser = new_parser(subparsers, "config", "write a config file for launch", _refuse_questions)
    add_flag(parser, "config_file", help=argparse.SUPPRESS)
    kinds = parser.add_subparsers(metavar="default")
    default = new_parser(kinds, "default", "write a file for this machine's GPUs", _write_default)
    where = "default: where Accelerate keeps its own"
    add_flag(default, "config_file", default=argparse.SUPPRESS, metavar="FILE", help=where)
    add_flag(default, "mixed_precision", choices=["no", "fp16", "bf16"], default="no")
    return parser


def _refuse_questions(args: argparse.Namespace) -> int:
    print(
        "Paceline does not ask Accelerate's questions. Run `paceline accelerate config default`, "
        "and edit the file that it writes.",
        file=sys.stderr,
    )
    return 2


def _write_default(args: argparse.Namespace) -> None:
    if path := config_file.write_basic_config(args.mixed_precision, args.config_file):
        print(f"Wrote {path}")
    else:  # No failure: set-up scripts run this again and again.
        print(f"{args.config_file or config_file.default_path()} exists, and stays as it is.")
