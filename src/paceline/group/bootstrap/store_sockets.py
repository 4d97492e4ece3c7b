"""The sockets under the job's store: the network that they show, and who else holds them."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from paceline.group.bootstrap.network import address_towards, is_loopback


def address_towards_store(store: dist.Store) -> str:
    return address_towards(getattr(_innermost(store), "host", None) or socket.gethostname())


def reachable_address(addresses: Sequence[str], rank: int) -> str:
    """Given each rank's `address_towards_store`, which on the store's machine may be loopback."""
    outer = (one for one in (addresses[rank], *addresses) if not is_loopback(one))
    return address_towards(next(outer, addresses[rank]))


def keep_from_children(store: dist.Store) -> None:
    """For the process that serves it. If it died, its loaders' workers would keep the server's
    sockets open, and the other ranks' calls to the store would block."""
    port = getattr(_innermost(store), "port", None)
    if port is not None and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _drop_sockets_on(port))


def _drop_sockets_on(port: int) -> None:
    # With a default timeout, Python would make each socket non-blocking, for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    with contextlib.suppress(OSError), open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                found = socket.socket(fileno=descriptor)
                try:
                    is_internet = found.family in (socket.AF_INET, socket.AF_INET6)
                    if is_internet and found.getsockname()[1] == port:
                        # Not `close`: torch still owns the number.
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)
                finally:
                    found.detach()
    socket.setdefaulttimeout(timeout)


def _innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
