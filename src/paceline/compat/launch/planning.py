"""From launch options to a job and the variables that its processes get."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paceline.compat.launch.options import (
    MODES,
    OPTIONS,
    STRATEGIES,
    Given,
    refuse_unsupported,
    unread,
)
from paceline.compat.shim.finder import install
from paceline.compat.utils import environment
from paceline.launching.job import Job
from paceline.launching.pods import pod_options, unused_rank_notices

# The launch options for fields of a `Job`.
_PLACING = {
    "machines": "num_machines",
    "machine_rank": "machine_rank",
    "address": "main_process_ip",
    "port": "main_process_port",
    "restarts": "max_restarts",
}
_LAUNCHER_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)


@dataclass(frozen=True)
class LaunchPlan:
    job: Job
    variables: dict[str, str]
    notices: list[str]


def plan(
    from_file: Given, flags: Given, command: Sequence[str], is_module: bool, exact: bool = False
) -> LaunchPlan:
    """Flags win over a pod's variables, and those over the file. Raises ValueError."""
    written, notices = _undistributed(from_file.values, flags.values)
    chosen, unused = _merge(_in_pod(written, flags.values), flags.values)
    spellings = from_file.spellings | flags.spellings
    refuse_unsupported(chosen, spellings)
    notices += unused + [
        f"{spellings[name]}, which has no effect there, here or in Accelerate."
        for name in chosen
        if OPTIONS[name].read is unread
    ]
    machines, total = chosen.get("num_machines", 1), chosen.get("num_processes")
    devices = chosen.get("gpu_ids", "all")
    if total is None and chosen.get("cpu"):
        total = machines
    if machines < 1 or (total is not None and (total < 1 or total % machines)):
        raise ValueError(
            f"num_processes={total} and num_machines={machines}: num_processes counts the "
            "processes of all machines, and each machine gets equally many, at least one."
        )
    variables = {
        variable: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in chosen.items()
        if (variable := OPTIONS[name].variable)
    }
    if devices.lower() != "all":
        variables["CUDA_VISIBLE_DEVICES"] = devices
    if chosen.get("enable_cpu_affinity"):
        notices.append("enable_cpu_affinity has no effect: processes are not bound to cores.")
    if (path := chosen.get("deepspeed_config_file")) and not os.path.isfile(path):
        raise ValueError(f"There is no deepspeed_config_file {path!r} in {os.getcwd()}.")
    connected = machines > 1 or any(chosen.get(flag) for flag in STRATEGIES)
    several: dict[str, Any] = {}
    if machines > 1:
        several["machines"] = machines
        several["machine_rank"] = _machine_rank(chosen, machines)
        several["address"] = chosen.get("main_process_ip")
    job = Job(
        script=None if is_module else command[0],
        module=command[0] if is_module else None,
        arguments=tuple(command[1:]),
        processes=total and total // machines,
        port=chosen.get("main_process_port") or None,
        restarts=chosen.get("max_restarts", 0),
        setup=functools.partial(set_up_process, connected, exact),
        **several,
    )
    return LaunchPlan(job, variables, notices + unused_rank_notices(chosen.get("num_machines")))


def _undistributed(
    from_file: dict[str, Any], flags: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """`distributed_type: NO` is one process, whatever the file counts, unless a flag says more."""
    if from_file.get("distributed_type") != "NO" or any(flags.get(mode) for mode in MODES):
        return from_file, []
    if flags.get("num_processes", 1) > 1 or flags.get("num_machines", 1) > 1:
        words = "The flags ask for several processes, and win over the file's distributed_type: NO."
        return from_file, [f"{words} Accelerate would start one."]
    counts = [name for name in ("num_processes", "num_machines") if from_file.get(name, 1) > 1]
    sizes = [name for name in from_file if OPTIONS[name].section == "parallelism_config"]
    kept = {name: value for name, value in from_file.items() if name not in (*counts, *sizes)}
    unused = ", ".join(counts + (["parallelism_config"] if sizes else []))
    notice = f"The file has distributed_type: NO, so one process starts. Unused: {unused}."
    return kept | {"num_processes": 1}, [notice] if unused else []


def _in_pod(from_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The file is often part of an image, and so the same on every machine of every job."""
    given = {field: flags.get(name) for field, name in _PLACING.items()}
    pod = pod_options(given | {"processes": flags.get("num_processes")})
    found = from_file | {name: pod[field] for field, name in _PLACING.items() if field in pod}
    if "processes" in pod:
        found["num_processes"] = pod["processes"] * (found | flags).get("num_machines", 1)
    elif found.get("num_machines", 1) != from_file.get("num_machines", 1):
        found.pop("num_processes", None)  # It counted another job's.
    return found


def _machine_rank(chosen: dict[str, Any], machines: int) -> int | None:
    """With c10d, torchrun numbers the machines itself, so SLURM scripts give all one command."""
    rank: int | None = chosen.get("machine_rank")
    is_open = rank is None or (rank == 0 and chosen.get("rdzv_backend") == "c10d")
    if is_open and environment.whole_number("SLURM_STEP_NUM_TASKS") == machines:
        return environment.whole_number("SLURM_PROCID")
    return rank


def _merge(from_file: dict[str, Any], flags: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    from_file = dict(from_file)
    kind = from_file.get("distributed_type", "NO")
    modes = [name for name in MODES if flags.get(name)]
    if len(modes) > 1 or (flags.get("cpu") and flags.get("multi_gpu")):
        named = " and ".join(f"--{name}" for name in (modes if len(modes) > 1 else ["cpu", *modes]))
        raise ValueError(f"{named} exclude each other. Keep one.")
    if not modes:
        from_file |= {flag: True for flag, (name, _) in STRATEGIES.items() if name == kind}
        from_file["multi_gpu"] = kind.startswith("MULTI_") and kind != "MULTI_CPU"
    if kind == "MULTI_CPU":
        from_file["cpu"] = True
    if flags.get("multi_gpu"):
        from_file.pop("cpu", None)
    if any(OPTIONS[name].section == "parallelism_config" for name in from_file | flags):
        from_file["use_parallelism_config"] = True
    notices = []
    for flag, (strategy, section) in STRATEGIES.items():
        if (from_file | flags).get(flag):
            continue
        names = {name for name, option in OPTIONS.items() if option.section == section}
        if strays := sorted(names & flags.keys()):
            raise ValueError(f"--{strays[0]} has no effect without --{flag}. Add it, or neither.")
        if names & from_file.keys():
            notices.append(f"The file's {section} is not used, as this is no {strategy} job.")
            from_file = {name: value for name, value in from_file.items() if name not in names}
    return from_file | flags, notices


def set_up_process(connected: bool, exact: bool) -> None:
    """As under Accelerate, a lone process is a plain one, unless its strategy must connect."""
    install(exact)
    if not connected and os.environ["WORLD_SIZE"] == "1":
        for name in list(filter(_LAUNCHER_VARIABLE.fullmatch, os.environ)):
            del os.environ[name]
