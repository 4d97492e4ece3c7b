"""`paceline accelerate launch`."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from paceline.compat.launch import config_file, options, planning
from paceline.compat.launch.options import OPTIONS
from paceline.compat.utils import environment
from paceline.launching.launcher import run_job, say

_SHORT = {"quiet": ["-q"], "tee": ["-t"]}
_FILE_ONLY = ("distributed_type", "compute_environment")


def main(argv: Sequence[str]) -> int:
    if list(argv[:1]) != ["launch"]:
        asked = list(argv[:1]) in (["-h"], ["--help"])
        words = "usage: paceline accelerate launch [options] SCRIPT [ARGS ...]"
        print(f"{words}\nOf Accelerate's commands, there is only launch.", file=sys.stderr)
        return 0 if asked else 2
    try:
        plan = read_plan(argv[1:])
    except (ValueError, OSError, ImportError) as error:
        _parser().error(str(error))
    for notice in plan.notices:
        say(notice)
    with environment.patch_environment(**plan.variables):
        return run_job(plan.job)


def read_plan(argv: Sequence[str]) -> planning.LaunchPlan:
    given = vars(_parser().parse_args(argv))
    command, is_module, path = given.pop("command"), given.pop("module"), given.pop("config_file")
    exact = given.pop("exact")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("Give a script, or a module with -m.")
    flags = {name: options.read(name, value, f"--{name}") for name, value in given.items()}
    path = path or config_file.default_path()
    from_file = config_file.read(path) if path else {}
    return planning.plan(from_file, flags, command, is_module, exact)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline accelerate launch",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script whose `import accelerate` Paceline serves. The options are "
        "those of `accelerate launch`, with hyphens or underscores, and win over the config file.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    add("--config_file", "--config-file", metavar="FILE", help="default: Accelerate's own")
    add("--exact", action="store_true", help="get the same result on any number of processes")
    for name, option in OPTIONS.items():
        if name in _FILE_ONLY:
            continue
        kind: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        kind |= {"action": "store_true"} if option.read is options.switch else {"metavar": "VALUE"}
        shown = None if option.only is None else argparse.SUPPRESS
        add(f"--{name}", *_SHORT.get(name, ()), help=shown, **kind)
        if "_" in name:
            add(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **kind)
    return parser
