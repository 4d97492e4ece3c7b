"""Where this process stands in its job, as its launcher's variables tell it."""

import json
import multiprocessing
import os
import re
import sys
import warnings
import zlib
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
SECRET_VARIABLE = "PACELINE_SECRET"
TERMS_VARIABLE = "PACELINE_MEMBERSHIP"
SHORTEST_SECRET = 16

# Below the ports that the system hands out to outgoing connections.
_DERIVED_PORTS = range(15000, 29400)
# SLURM numbers its own steps (batch, extern, interactive) from here up.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
# Each MPI's variables for the rank, the size, and the number of processes on this machine.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI.
)
_RANGE = r"\d+(?:-\d+)?"
_HOST = rf"(?:[^\s,\[\]]|\[{_RANGE}(?:,{_RANGE})*\])+"


@dataclass(frozen=True, kw_only=True)
class ClusterEnvironment:
    launcher: str
    rank: int
    size: int
    machine: str | None  # The launcher's name for this machine; None leaves it to the host name.
    address: str
    port: int
    hosts_store: bool  # Whether this process serves the job's key-value store.
    spans_machines: bool | None  # None where the variables do not say.
    job: str = ""  # The scheduler's name for the job, where it has one.


@dataclass(frozen=True, kw_only=True)
class LauncherTerms:
    """How to reach the launcher, and which start of which job this is. torchrun gives no `job`."""

    rank: int
    store: tuple[str, int]
    spans_machines: bool
    job: str = ""
    round: int = 0
    is_elastic: bool = False
    port: int = 0
    token: str = ""
    patience: float = 0.0


def launcher_terms() -> LauncherTerms | None:
    """None unless `paceline launch` or torchrun started this process."""
    if not (_get("RANK") and _get("TORCHELASTIC_RUN_ID")):
        return None
    cluster, own = _from_torchrun(), json.loads(_get(TERMS_VARIABLE) or "{}")
    if own.get("job") != _get("TORCHELASTIC_RUN_ID"):  # It is that of a launcher further out.
        own = {}
    store, spans = (cluster.address, cluster.port), bool(cluster.spans_machines)
    return LauncherTerms(rank=cluster.rank, store=store, spans_machines=spans, **own)


def given_secret() -> bytes | None:
    """An empty one is refused too: it is what `$(cat FILE)` leaves where the file is missing."""
    if (text := os.environ.get(SECRET_VARIABLE)) is None:
        return None
    if len(text := text.strip()) < SHORTEST_SECRET:
        raise ValueError(
            f"{SECRET_VARIABLE} has {len(text)} characters, and needs {SHORTEST_SECRET} or more. "
            "Make one with `openssl rand -hex 32`, or unset it."
        )
    return os.fsencode(text)


def gloo_interface() -> str | None:
    """The first of those that the user has chosen."""
    return (_get("GLOO_SOCKET_IFNAME") or "").partition(",")[0] or None


def detect_cluster() -> ClusterEnvironment | None:
    """None under a plain `python`. The innermost launcher wins: torchrun's, MPI's, SLURM's."""
    if _get("RANK"):
        return _from_torchrun()
    found = scheduler_cluster()
    if _get("WORLD_SIZE"):  # Batch scripts often export it beside the scheduler's own.
        size = _number("WORLD_SIZE", least=1)
        if found is None and size > 1:
            _require("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT")
        if found is not None and found.size != size:
            raise ValueError(
                f"WORLD_SIZE={size}, but {found.launcher} started {found.size} processes. "
                "Unset WORLD_SIZE, or make them agree."
            )
    if found is None and _get("PET_NNODES") not in (None, "1", "1:1"):
        warnings.warn(
            f"PET_NNODES={_get('PET_NNODES')}, but no launcher started this process, so each "
            "machine trains alone. Start the script with `paceline launch` or torchrun.",
            stacklevel=4,
        )
    return found


def scheduler_cluster() -> ClusterEnvironment | None:
    """This process's place among those that `mpirun` or `srun` started."""
    for rank, size, local_size in _MPI_VARIABLES:
        # srun sets the PMI_ variables too, and says more itself.
        is_from_srun = rank == "PMI_RANK" and not _get(local_size) and _get("SLURM_STEP_ID")
        if (_get(rank) or _get(size)) and not is_from_srun:
            return _from_mpi(rank, size, local_size)
    return _from_slurm() if _is_srun_task() else None


def launcher_machine() -> str | None:
    """The launcher's name for this machine, for a process group that someone else started."""
    return _get("GROUP_RANK")


def interface_variables(interface: str | None, *, one_machine: bool) -> dict[str, str]:
    """What points the back ends at a network interface, unless the user has chosen one."""
    names = ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if one_machine else [])]
    return {name: interface for name in names if interface and not _get(name)}


def use_interface(interface: str | None, *, one_machine: bool) -> None:
    """The back ends take this setting from the environment only."""
    os.environ.update(interface_variables(interface, one_machine=one_machine))


def first_host(name: str) -> str:
    """The first host of the SLURM node list in a variable: "gpu07" of "gpu[07-09,12],login"."""
    hosts = os.environ[name].strip()
    match = re.fullmatch(rf"({_HOST})(?:[, ]{_HOST})*", hosts)
    if match is None:
        raise ValueError(
            f"{name}={hosts!r} is not a node list like 'gpu[01-04,07]'. Set MASTER_ADDR to the "
            "name of the machine that runs task 0."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1])


def _from_torchrun() -> ClusterEnvironment:
    _require("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    if _get("LOCAL_RANK") and _get("LOCAL_WORLD_SIZE"):
        _rank_and_size("LOCAL_RANK", "LOCAL_WORLD_SIZE")
        _number("LOCAL_WORLD_SIZE", least=1, most=size, because=f"WORLD_SIZE={size}")
    has_agent = _get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return ClusterEnvironment(
        launcher="paceline launch or torchrun" if has_agent else "RANK and WORLD_SIZE",
        rank=rank,
        size=size,
        machine=launcher_machine(),
        address=os.environ["MASTER_ADDR"],
        port=_number("MASTER_PORT", least=int(size > 1), most=65535),
        hosts_store=rank == 0 and not has_agent,
        spans_machines=_spans_machines(size),
    )


def _spans_machines(size: int) -> bool | None:
    if _get("LOCAL_WORLD_SIZE"):
        return _number("LOCAL_WORLD_SIZE", least=1) < size
    for name in ("GROUP_WORLD_SIZE", "PET_NNODES", "NNODES", "SLURM_STEP_NUM_NODES"):
        if _get(name):
            return _get(name) != "1"
    # Older Kubernetes operators make each pod one rank, and tell the first that it is localhost.
    has_siblings = _get("LOCAL_RANK") or multiprocessing.parent_process()
    return True if size > 1 and _get("KUBERNETES_SERVICE_HOST") and not has_siblings else None


def _from_mpi(rank_name: str, size_name: str, local_size_name: str) -> ClusterEnvironment:
    rank, size = _rank_and_size(rank_name, size_name)
    local_size = 1
    if _get(local_size_name):
        local_size = _number(local_size_name, least=1, most=size, because=f"{size_name}={size}")
    address = LOOPBACK if local_size == size else _get("MASTER_ADDR")
    if address is None:
        raise ValueError(
            f"{size_name}={size} and {local_size_name}={_get(local_size_name)}: this job spans "
            "machines, and MPI does not say where rank 0 runs. Set MASTER_ADDR to that machine's "
            "name on every process, as by `mpirun -x MASTER_ADDR=$(hostname)`."
        )
    job = _get("PMIX_NAMESPACE") or _get("OMPI_MCA_ess_base_jobid") or ""
    spans = local_size < size if _get(local_size_name) else None
    return _scheduled("MPI", rank, size, address, job, spans)


def _is_srun_task() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is one process."""
    if not _get("SLURM_STEP_ID") or not _get("SLURM_STEP_NUM_TASKS"):
        return False
    if not 0 <= _number("SLURM_STEP_ID", least=-sys.maxsize) < _SLURM_SPECIAL_STEPS:
        return False
    # Nor is a command typed into the shell of `srun --pty` started on the step's other tasks.
    is_at_terminal = _get("SLURM_PTY_PORT") and any(map(os.isatty, (0, 1, 2)))
    return not is_at_terminal or _get("SLURM_TASK_PID") == str(os.getpid())


def _from_slurm() -> ClusterEnvironment:
    rank, size = _rank_and_size("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    _require("SLURM_STEP_ID", "SLURM_JOB_ID", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NODELIST")
    address = LOOPBACK
    if spans := _number("SLURM_STEP_NUM_NODES", least=1) > 1:
        address = _get("MASTER_ADDR") or first_host("SLURM_STEP_NODELIST")
    job = f"{_get('SLURM_JOB_ID')}.{_get('SLURM_STEP_ID')}"
    return _scheduled("SLURM", rank, size, address, job, spans)


def _scheduled(
    launcher: str, rank: int, size: int, address: str, job: str, spans: bool | None
) -> ClusterEnvironment:
    port = DEFAULT_PORT
    if size == 1:
        port = 0  # Nobody has to find it.
    elif _get("MASTER_PORT"):
        port = _number("MASTER_PORT", least=1, most=65535)
    elif job:
        port = _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]
    return ClusterEnvironment(
        launcher=launcher,
        rank=rank,
        size=size,
        machine=None,
        address=address,
        port=port,
        hosts_store=rank == 0,
        spans_machines=spans,
        job=job,
    )


def _get(name: str) -> str | None:
    """Shell scripts often export an empty value for one that they lack."""
    return os.environ.get(name) or None


def _require(*names: str) -> None:
    if missing := [name for name in names if not _get(name)]:
        given = ", ".join(f"{name}={_get(name)}" for name in names if _get(name))
        raise ValueError(
            f"The launcher's variables are incomplete: {given}, but no {' or '.join(missing)}. "
            "Set them all, or unset them to run as one process."
        )


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    _require(rank_name, size_name)
    size = _number(size_name, least=1)
    return _number(rank_name, least=0, most=size - 1, because=f"{size_name}={size}"), size


def _number(name: str, *, least: int, most: int | None = None, because: str = "") -> int:
    text = os.environ[name]
    number = int(text) if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text) else None
    if number is None or number < least or (most is not None and number > most):
        allowed = f"{least} or more" if most is None else f"from {least} to {most}"
        reason = f", since {because}" if because else ""
        raise ValueError(f"{name}={text!r}: it must be a whole number, {allowed}{reason}.")
    return number
