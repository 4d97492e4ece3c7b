"""The `paceline` command. Each subcommand is a module with `main(argv) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import paceline

_COMMANDS = {
    "launch": "run a script on several processes",
    "verify": "check that a script trains alike on one process and on several",
    "plan": "predict a script's memory and traffic on many processes",
    "doctor": "show versions, devices and the cluster, and check that processes can talk",
    "export": "write a checkpoint's weights as plain safetensors",
    "accelerate": "Accelerate's commands, such as launch, with their own flags",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="paceline", description=paceline.__doc__)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    # Only the first word: the rest is the subcommand's own, and its module may import torch.
    chosen = parser.parse_args(arguments[:1])
    if chosen.version:
        print(f"paceline {paceline.__version__}")
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return 2
    status: int = importlib.import_module(f"paceline.cli.{chosen.command}").main(arguments[1:])
    return status
