"""The environment of launched processes. Its names are torchrun's, so scripts run under both."""

import contextlib
import os
from pathlib import Path


def for_nursery(processes: int) -> dict[str, str]:
    """Numerical libraries size their thread pools as they are imported."""
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))} | dict(os.environ)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(cores or 1, quota // period))
    return cores or 1


def for_process(
    *,
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
    machine_rank: int,
    machines: int,
    address: str,
    port: int,
    attempt: int,
    restarts: int,
    run_id: str,
) -> dict[str, str]:
    values = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": machine_rank,
        "GROUP_WORLD_SIZE": machines,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": restarts,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in values.items()}
