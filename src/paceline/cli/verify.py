"""`paceline verify`."""

import argparse
import sys
from collections.abc import Sequence

from paceline.cli.launch import add_command, command_options
from paceline.launching.job import Job
from paceline.verification.runs import Status, Verification


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    if given.processes < 2:
        parser.error(f"-n {given.processes}: give 2 or more, to compare with one process.")
    if given.steps < 1:
        parser.error(f"--steps {given.steps}: give 1 or more.")
    try:
        job = Job(
            **command_options(given.command, given.is_module),
            processes=given.processes,
            machines=1,
            also_preload=["paceline.verification.probes"],
        )
    except ValueError as error:
        parser.error(str(error))
    status, words = Verification(job, given.steps).run()
    print(words, file=sys.stdout if status in (Status.AGREE, Status.PART) else sys.stderr)
    return int(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline verify",
        usage="%(prog)s [-n N] [--steps K] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script's first updates on one process and on N, and compare them.",
        epilog="The status is 0 where they agree, 1 where they part, and 3 where the script fails.",
        allow_abbrev=False,
    )
    add_command(parser)
    add = parser.add_argument
    add("-n", "--processes", type=int, default=2, metavar="N", help="(default: %(default)s)")
    add("--steps", type=int, default=5, metavar="K", help="updates to run (default: %(default)s)")
    return parser
