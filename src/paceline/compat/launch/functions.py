"""Launching a function instead of a script."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from paceline.compat.constants import DistributedType, PrecisionType, member
from paceline.compat.shim import finder
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils import environment
from paceline.launching.job import Job
from paceline.launching.launcher import results_of
from paceline.launching.pickling import Pickled


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str = "29500",
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: Any = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
) -> None:
    """Call `function(*args)` on `num_processes` processes of this machine; one is this process."""
    if rdzv_endpoint or rdzv_conf or log_line_prefix_template:
        raise refusal("rdzv_endpoint, rdzv_conf or log_line_prefix_template", "Leave it out.")
    precision = member(PrecisionType, mixed_precision, "mixed_precision")
    with environment.patch_environment(accelerate_mixed_precision=precision):
        if num_processes == 1 and num_nodes == 1:
            function(*args)
            return
        several: dict[str, Any] = {}
        if num_nodes > 1:
            several = {"machines": num_nodes, "machine_rank": node_rank, "address": master_addr}
            several["port"] = int(use_port)
        _run(function, args, processes=num_processes, restarts=max_restarts, **several)


def debug_launcher(
    function: Callable[..., Any], args: Sequence[Any] = (), num_processes: int = 2
) -> None:
    """Call `function(*args)` on several CPU processes."""
    with environment.patch_environment(accelerate_use_cpu="true", accelerate_mixed_precision="no"):
        alone = functools.partial(_as_if_unlaunched, function)
        _run(alone if num_processes == 1 else function, args, processes=num_processes)


class PrepareForLaunch:
    """Wraps a function for `torch.multiprocessing.spawn`, which passes each process its index.

    The caller sets WORLD_SIZE, and MASTER_ADDR and MASTER_PORT. With `debug`, CPU processes meet
    through the file that ACCELERATE_DEBUG_RDV_FILE names.
    """

    def __init__(
        self, launcher: Callable[..., Any], distributed_type: Any = "NO", debug: bool = False
    ) -> None:
        self.launcher = launcher
        self.distributed_type = member(DistributedType, distributed_type, "distributed_type")
        self.debug = debug
        if self.distributed_type == DistributedType.XLA:
            raise refusal("PrepareForLaunch for TPUs")

    def __call__(self, index: int, *args: Any) -> None:
        variables = {"fork_launched": 1}
        if self.debug or self.distributed_type.value.startswith("MULTI_"):
            per_machine = environment.whole_number("NPROC") or 1
            first = per_machine * (environment.whole_number("NODE_RANK") or 0)
            variables |= {"local_rank": index, "rank": first + index}
        with environment.patch_environment(**variables):
            if self.debug:
                _meet_through_file(index)
            self.launcher(*args)


def _meet_through_file(rank: int) -> None:
    import torch.distributed as dist

    size = environment.whole_number("WORLD_SIZE")
    if size is None or (path := environment.text("ACCELERATE_DEBUG_RDV_FILE")) is None:
        raise ValueError("debug=True needs the variables WORLD_SIZE and ACCELERATE_DEBUG_RDV_FILE.")
    dist.init_process_group("gloo", store=dist.FileStore(path, size), rank=rank, world_size=size)


def _run(function: Callable[..., Any], args: Sequence[Any], **options: Any) -> None:
    call = Pickled(_without_result, functools.partial(function, *args))
    setup = functools.partial(finder.install, finder.is_exact()) if finder.is_installed() else None
    results_of(Job(function=call, setup=setup, **options))


def _as_if_unlaunched(function: Callable[..., Any], *args: Any) -> None:
    """So that its `distributed_type` is NO."""
    with environment.patch_environment(rank=""):
        function(*args)


def _without_result(function: Callable[[], Any]) -> None:
    function()  # What it returns, often a model, need not be picklable.
