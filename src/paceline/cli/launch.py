"""`paceline launch`."""

import argparse
from collections.abc import Sequence
from typing import Any

from paceline.launching.job import Job, machine_range
from paceline.launching.launcher import run_job, say
from paceline.launching.pods import pod_options, unused_rank_notices


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = vars(parser.parse_args(argv))
    options = {name: value for name, value in given.items() if value is not None}
    options |= command_options(options.pop("command"), options.pop("is_module"))
    try:
        if "machines" in options:
            options |= machine_range(options["machines"])
        job = Job(**options, **pod_options(options), also_preload=["paceline.engine"])
    except ValueError as error:
        parser.error(str(error))
    for notice in unused_rank_notices(job.machines):
        say(notice)
    return run_job(job)


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")


def command_options(command: list[str], is_module: bool) -> dict[str, Any]:
    """For a `Job`, from what `add_command` parsed."""
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        return {}
    return {"module" if is_module else "script": command[0], "arguments": command[1:]}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline launch",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script on several processes. What follows SCRIPT is the script's own.",
        allow_abbrev=False,
    )
    add_command(parser)
    add = parser.add_argument
    add("-n", "--processes", type=int, metavar="N", help="on this machine (default: one per GPU)")
    add("--restarts", type=int, metavar="N", help="start again after up to N failures")
    add(
        "--grace",
        type=float,
        default=Job.grace,
        metavar="SECONDS",
        help="time to finish after SIGTERM (default: %(default)g)",
    )
    add(
        "--no-preload",
        dest="preload",
        action="store_false",
        help="let each process import torch itself, after whatever the script sets first",
    )
    add = parser.add_argument_group(
        "several machines",
        "Run it on each. Under srun, mpirun or Kubeflow these are found automatically.",
    ).add_argument
    add("--machines", metavar="N|MIN:MAX", help="how many; a range needs --rendezvous")
    add(
        "--rendezvous",
        metavar="PLACE",
        help="a shared folder or etcd://HOST:PORT; machines may then be lost and added",
    )
    add("--machine-rank", type=int, metavar="R", help="this one's number, from 0")
    add("--address", metavar="HOST", help="that of machine 0; with --rendezvous, this one's")
    add("--port", type=int, help="where machine 0 listens (default: 29500; alone, any free port)")
    add(
        "--silence",
        type=float,
        metavar="SECONDS",
        help=f"after which a silent machine counts as lost (default: {Job.silence:g})",
    )
    add(
        "--wait",
        type=float,
        metavar="SECONDS",
        help=f"how long to wait for enough machines (default: {Job.wait:g})",
    )
    return parser
