"""`exec`: for a program that starts Python processes its own way, as `trl sft` does."""

import argparse
import os
from pathlib import Path
from typing import Any

from paceline.compat.commands.parsers import new_parser
from paceline.compat.shim import finder, startup
from paceline.compat.utils import environment


def exec_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    parser = new_parser(
        subparsers,
        "exec",
        "run a program, and serve `import accelerate` in every Python process that it starts",
        exec_command,
        usage="%(prog)s [--exact] PROGRAM [ARGS ...]",
    )
    add = parser.add_argument
    add("--exact", action="store_true", help="get the same result on any number of processes")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def exec_command(args: argparse.Namespace) -> None:
    """The program takes this process's place, and so gets its signals and gives its status."""
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        raise ValueError("Give a program, as in `paceline accelerate exec trl env`.")
    folders = (str(Path(startup.__file__).parent), environment.text("PYTHONPATH"))
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        startup.EXACT: str(args.exact or finder.is_exact()),
    }
    with environment.patch_environment(**variables):
        try:
            os.execvp(words[0], words)
        except OSError as error:
            raise OSError(f"Cannot run {words[0]!r}: {error.strerror}.") from None
