"""All of a process's groups at once: FSDP's, DeepSpeed's and the user's."""

import contextlib
from typing import Any

import torch.distributed as dist


def backends() -> list[Any]:
    """Each process group's, for each kind of device."""
    groups = list(dist.distributed_c10d._world.pg_map)
    return [group._get_backend(device) for group in groups for device in group._device_types]


def abort_all() -> None:
    """In one call: NCCL can deadlock when its communicators are aborted one by one."""
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):
        dist.distributed_c10d._abort_process_group()
