"""megatron-core's own process-wide state: its groups and its random generators."""

from typing import Any

import torch
import torch.distributed as dist

from paceline.extras import require
from paceline.group import Grid
from paceline.group.group import comm_of


def core() -> Any:
    return require("megatron.core", extra="megatron", package="megatron-core")


def initialize(grid: Grid) -> None:
    comm = comm_of(grid.world)
    try:
        torch.cuda.current_device()
    except (AssertionError, RuntimeError) as error:
        raise RuntimeError(
            "megatron-core's layers run only on CUDA devices, and this process has none. "
            "For tensor parallelism without one, use DDP or FSDP on the grid."
        ) from error
    if comm.size != comm.context.size:
        raise ValueError(
            f"megatron-core works over all {comm.context.size} processes of the job, but this "
            f"group has {comm.size}. Make the grid from the world."
        )
    state = core().parallel_state
    _ = grid.world.process_group  # Under a plain `python`, this starts it.
    comm.barrier("Megatron.initialize")
    if not state.is_initialized():
        with comm.tracked("Megatron.initialize"):
            state.initialize_model_parallel(grid.tensor.size, create_gloo_process_groups=False)
    check_layout(comm_of(grid.tensor).ranks, comm_of(grid.data).ranks)
    reseed()


def check_layout(tensor: list[int], data: list[int]) -> None:
    """These are this process's groups, by ranks in the job."""
    state = core().parallel_state
    if not state.is_initialized():
        raise ValueError(
            "megatron-core has no layout of processes yet. "
            "Call paceline.Megatron.initialize(grid), and then build the model."
        )
    groups = state.get_tensor_model_parallel_group(), state.get_data_parallel_group()
    its_tensor, its_data = map(dist.get_process_group_ranks, groups)
    if (its_tensor, its_data) != (list(tensor), list(data)):
        raise ValueError(
            f"megatron-core splits layers over processes {its_tensor} and data over {its_data}, "
            f"but here they are {tensor} and {data}. Give Megatron.initialize and the Engine the "
            "same grid. For another layout, first call parallel_state.destroy_model_parallel()."
        )


def reseed() -> None:
    """Its generators, which differ between the processes that split a layer, follow torch's."""
    core().tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed() % 2**63)
