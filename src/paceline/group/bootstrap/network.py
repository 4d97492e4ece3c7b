"""Serving and reaching a key-value store, on no more of the network than the job needs."""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from paceline.group.bootstrap.cluster import LOOPBACK, gloo_interface

T = TypeVar("T")

_SIOCGIFADDR = 0x8915
# torch's client and server both look up the name of each connection. glibc asks again after 5 s,
# and gives up on three silent name servers, which is the most that it uses, after 28 s.
_GREETING_SECONDS = 35.0


def serve_store(address: str, port: int, *, for_others: bool = False) -> dist.TCPStore:
    """Port 0 is any free one. torch's own server would always listen on every interface.

    Args:
        for_others: whether other machines must reach it even if this one calls itself localhost.
    """
    host = LOOPBACK
    if is_loopback(address) and not for_others:
        host = LOOPBACK if address == "localhost" else address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", port))
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(address: str, port: int, patience: float) -> dist.TCPStore:
    """Raises TimeoutError if nothing listens within `patience` seconds, or it is not a store.

    `patience` is also the store's own timeout.
    """
    deadline = time.monotonic() + patience
    # torch's own retries print a stack of C++ frames for each, and back off for seconds.
    while True:
        try:
            socket.create_connection((address, port), timeout=min(patience, 5)).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{address}:{port}: {error.strerror or error}") from None
            time.sleep(0.05)
    limit = timedelta(seconds=max(patience, _GREETING_SECONDS))
    try:
        store = within(limit.total_seconds(), lambda: dist.TCPStore(address, port, timeout=limit))
    except (dist.DistError, TimeoutError):
        raise TimeoutError(f"{address}:{port}: something else listens there") from None
    store.set_timeout(timedelta(seconds=patience))
    return store


def within(seconds: float, call: Callable[[], T]) -> T:
    """`call()`, or TimeoutError. A store's own timeout does not cover a link that is cut."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:  # noqa: BLE001 (raised again in the caller's thread)
            future.set_exception(error)

    threading.Thread(target=run, name="paceline-store", daemon=True).start()
    return future.result(seconds)


def is_loopback(address: str) -> bool:
    """By its spelling: a machine's own name may resolve to loopback there, and not elsewhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def offer_address(store: dist.Store, address: str) -> None:
    """Tell those who know the first machine only as localhost what the others call it."""
    if not is_loopback(address):
        store.set("address", address)


def outward_address(store: dist.Store, address: str) -> str:
    """Once all have offered theirs. It is loopback only if the whole job is on this machine."""
    is_known = is_loopback(address) and store.check(["address"])
    return store.get("address").decode() if is_known else address


def interface_towards(address: str) -> str | None:
    """The interface for gloo to listen on; None where its own choice will do.

    gloo listens where the host name resolves, which on Debian is 127.0.1.1.
    """
    if is_loopback(address):
        return {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    if sys.platform != "linux" or _resolves_outwards(socket.gethostname()):
        return None
    if not _resolves_outwards(address):
        return _default_route()
    own = address_towards(address)
    return next((name for name, found in _interfaces().items() if found == own != LOOPBACK), None)


def address_towards(host: str) -> str:
    """This machine's. Connecting a datagram socket sends nothing, and only looks the route up."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return LOOPBACK


def own_address(given: str | None, server: str | None) -> str:
    """The one by which other machines most likely reach this one, as all of them reach `server`."""
    if given is not None:
        try:
            family, _, _, _, target = socket.getaddrinfo(given, 0, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as probe:
                probe.bind(target)
        except OSError as error:
            raise ValueError(
                f"address={given!r}: {error.strerror}. With a rendezvous, it must be the name or "
                "IP address of this machine. Leave it out to have it found."
            ) from None
        return str(target[0])
    interfaces = _interfaces()
    if chosen := interfaces.get(gloo_interface() or ""):
        return chosen
    routed = map(address_towards, filter(None, [server, socket.gethostname()]))
    found = [*routed, interfaces.get(_default_route() or "", LOOPBACK), *interfaces.values()]
    return next((address for address in found if not is_loopback(address)), LOOPBACK)


def network_id() -> str:
    """The same for processes that share a loopback interface. Containers may share a host name."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def _interfaces() -> dict[str, str]:
    """Their IPv4 addresses by name, on Linux."""
    if sys.platform != "linux":
        return {}
    import fcntl

    found = {}
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def _resolves_outwards(host: str) -> bool:
    try:
        return not is_loopback(str(socket.getaddrinfo(host, None)[0][4][0]))
    except OSError:
        return False


def _default_route() -> str | None:
    with contextlib.suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        return next((route[0] for route in routes if route[1] == "00000000"), None)
    return None
