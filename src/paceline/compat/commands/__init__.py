"""Accelerate's command line. Each command's module adds a parser, whose `func` does the work."""

import argparse
import sys
from collections.abc import Sequence

from paceline.compat.commands import config, env, estimate, execute, launch, merge
from paceline.documents import shortened


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="paceline accelerate", description="Accelerate's commands, served by Paceline."
    )
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", title="commands")
    launch.launch_command_parser(commands)
    execute.exec_command_parser(commands)
    config.get_config_parser(commands)
    env.env_command_parser(commands)
    estimate.estimate_command_parser(commands)
    merge.merge_command_parser(commands)
    arguments = parser.parse_args(argv)
    if arguments.subcommand is None:
        parser.print_help(sys.stderr)
        return 2
    if arguments.subcommand == "launch":
        return launch.run(arguments, commands.choices["launch"])
    try:
        return int(arguments.func(arguments) or 0)
    except (ValueError, OSError, ImportError) as error:
        print(shortened(f"{parser.prog} {arguments.subcommand}: {error}"), file=sys.stderr)
        return 1
