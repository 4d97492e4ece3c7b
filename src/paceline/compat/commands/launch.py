"""`launch`."""

import argparse
import subprocess
from collections.abc import Sequence
from typing import Any

from paceline.compat.commands.parsers import add_flag, new_parser
from paceline.compat.launch import config_file, options, planning
from paceline.compat.shim import finder
from paceline.compat.utils import environment
from paceline.launching.launcher import run_job, say

_SHORT = {"quiet": ["-q"], "tee": ["-t"]}
_FLAGS = {name: option for name, option in options.OPTIONS.items() if option.is_flag}


class _Command(argparse.Action):
    """One remainder, so that argparse leaves alone all that follows the script, `--` included."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        words = values[1:] if values[:1] == ["--"] else values
        namespace.training_script = words[0] if words else None
        namespace.training_script_args = words[1:]


def launch_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    """An option that is not given is None."""
    parser = new_parser(
        subparsers,
        "launch",
        "run a script whose `import accelerate` Paceline serves",
        launch_command,
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        epilog="Options take hyphens or underscores, and win over the config file.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, action=_Command, help=argparse.SUPPRESS)
    add("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    add("--exact", action="store_true", help="get the same result on any number of processes")
    add("--config_file", "--config-file", metavar="FILE", help="default: Accelerate's own")
    for name, option in _FLAGS.items():
        kind: dict[str, Any] = {"metavar": "VALUE"}
        if option.read is options.switch:
            kind = {"action": "store_true", "default": None}
        is_shown = option.only is None and name not in options.ELSEWHERE
        kind["help"] = None if is_shown else argparse.SUPPRESS
        add_flag(parser, name, *_SHORT.get(name, ()), **kind)
    return parser


def launch_command(args: argparse.Namespace) -> None:
    """Run the job to its end. Raises CalledProcessError if it fails."""
    if status := _run(_plan(args)):
        raise subprocess.CalledProcessError(status, [args.training_script])


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """`launch_command` for a shell: a usage error or a status in place of an exception."""
    try:
        plan = _plan(args)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))
    return _run(plan)


def read_plan(argv: Sequence[str]) -> planning.LaunchPlan:
    return _plan(launch_command_parser().parse_args(argv))


def _plan(args: argparse.Namespace) -> planning.LaunchPlan:
    if not args.training_script:
        raise ValueError("Give a script, or a module with -m.")
    flags = options.Given()
    for name in _FLAGS:
        if (value := getattr(args, name)) is not None:
            flags.add(name, value, f"--{name}")
    path = args.config_file or config_file.default_path()
    from_file = config_file.read(path) if path else options.Given()
    command = [str(word) for word in (args.training_script, *args.training_script_args)]
    return planning.plan(from_file, flags, command, args.module, args.exact or finder.is_exact())


def _run(plan: planning.LaunchPlan) -> int:
    for notice in plan.notices:
        say(notice)
    with environment.patch_environment(**plan.variables):
        return run_job(plan.job)
