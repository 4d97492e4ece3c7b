"""Seeing every operator that runs, and process groups that send nothing."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DispatchMode = TorchDispatchMode
without_modes = _disable_current_modes


GROUPED_MM = torch.ops.aten._grouped_mm.default


def infers_shapes() -> bool:
    """Whether operators now run on torch's own fake tensors, as DTensor's rules make them."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def start_fake_groups(rank: int, size: int) -> None:
    """Every process group from now on takes any collective, and does nothing."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)


def ranks_of_collective(args: tuple[Any, ...]) -> list[int]:
    """Of one of torch's own operators, which takes a group or a group's name."""
    if boxed := [one for one in args if isinstance(one, torch.ScriptObject)]:
        return dist.get_process_group_ranks(dist.ProcessGroup.unbox(boxed[0]))
    named: Any = dist.distributed_c10d
    group = args[-1] if isinstance(args[-1], dist.ProcessGroup) else None
    return dist.get_process_group_ranks(group or named._resolve_process_group(args[-1]))


def returns_nothing(op: Any) -> bool:
    return not op._schema.returns
