"""All of a process's groups at once: FSDP's, DeepSpeed's and the user's."""

from typing import Any, NamedTuple

import torch.distributed as dist


class GroupBackend(NamedTuple):
    """What carries a process group's collectives for one kind of device."""

    group: dist.ProcessGroup
    device_type: str
    backend: Any

    def issued(self) -> int:
        """How many collectives it has been given. gloo counts sends and receives too."""
        try:
            return int(self.backend._get_sequence_number_for_group())
        except RuntimeError:  # Not every back end counts.
            return 0


def backends() -> list[GroupBackend]:
    return [
        GroupBackend(group, device.type, group._get_backend(device))
        for group in list(dist.distributed_c10d._world.pg_map)
        for device in group._device_types
    ]


def name_flattened(mesh: Any, axes: list[str], name: str) -> None:
    """Make `mesh[name]` give these axes as one."""
    mesh[axes]._flatten(name)
