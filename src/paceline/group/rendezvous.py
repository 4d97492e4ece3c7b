"""The key-value store through which a job's processes first meet."""

from datetime import timedelta

import torch.distributed as dist

from paceline.group.cluster import Placement


def open_store(placement: Placement, timeout: float) -> dist.Store:
    store = dist.TCPStore(
        placement.address,
        placement.port,
        is_master=placement.hosts_store,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
    )
    # A launcher's store outlives a restart, and still holds the dead processes' addresses.
    return dist.PrefixStore(f"attempt-{placement.attempt}", store)
