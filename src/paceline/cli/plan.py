"""`paceline plan`."""

import argparse
import dataclasses
import functools
import pickle
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.cli.launch import add_command, command_options
from paceline.environment import patched
from paceline.launching.job import Job
from paceline.launching.launcher import supervise
from paceline.planning.report import report

_MOST_PROCESSES = 1 << 17
# With no accelerator in sight, a script's own check for one picks the CPU.
_VARIABLES = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"}


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    if not 1 <= given.processes <= _MOST_PROCESSES:
        parser.error(f"-n {given.processes}: give a number from 1 to {_MOST_PROCESSES}.")
    try:
        options = command_options(given.command, given.is_module)
        job = Job(**options, processes=1, machines=1, also_preload=["paceline.planning.probes"])
    except ValueError as error:
        parser.error(str(error))
    found = _run(job, given.processes)
    if isinstance(found, list) and isinstance(found[0], int):  # It has asked for stages.
        found = _run(dataclasses.replace(job, processes=found[0]), given.processes)
    if isinstance(found, str):
        print(found, file=sys.stderr)
        return 1
    print(report(found, given.processes))
    return 0


def _run(job: Job, processes: int) -> list[Any] | str:
    """What each stage has found, or why there is nothing."""
    with tempfile.TemporaryDirectory(prefix="paceline-plan-") as name, patched(**_VARIABLES):
        setup = functools.partial(_install_probes, Path(name), processes)
        failure = supervise(dataclasses.replace(job, setup=setup)).failure
        files = [Path(name, f"{stage}.pickle") for stage in range(job.processes or 1)]
        if all(file.exists() for file in files):
            return [pickle.loads(file.read_bytes()) for file in files]
    if failure is not None:
        return f"{failure}\n\nThe script failed on fake tensors, as one of {processes} processes."
    return "The script made no update with a paceline.Engine, so there is nothing to plan."


def _install_probes(folder: Path, processes: int) -> None:
    from paceline.planning.probes import install  # It imports torch.

    install(folder, processes)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline plan",
        usage="%(prog)s -n N (SCRIPT | -m MODULE) [ARGS ...]",
        description="Predict each process's peak memory and traffic, without an accelerator.",
        allow_abbrev=False,
    )
    add_command(parser)
    add = parser.add_argument
    add("-n", "--processes", type=int, required=True, metavar="N", help="in the whole job")
    return parser
