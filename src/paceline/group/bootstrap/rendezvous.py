"""The key-value store through which a job's processes first meet.

A launcher's store outlives a restart, with the dead processes' addresses in it, and torchrun's
machines do not always count restarts alike. So process 0 opens a new meeting, the others take
their seats in the newest, and only a verdict given after they sat down lets them go on.
"""

import logging
import socket
import time
from collections.abc import Iterator

import torch.distributed as dist

from paceline.group.bootstrap import network
from paceline.group.bootstrap.cluster import ClusterEnvironment, use_interface
from paceline.group.bootstrap.descriptors import reserve_sockets
from paceline.group.monitor.diagnosis import processes

logger = logging.getLogger("paceline")

_ALL_HERE = "all here"
_HINT_SECONDS = 30.0
_servers: list[dist.Store] = []  # A store's server stops when it is collected.


def open_store(cluster: ClusterEnvironment, timeout: float) -> dist.Store:
    """A store of this start's own, once every process of the job has come."""
    address, port = cluster.address, cluster.port
    reserve_sockets(cluster.rank, cluster.size)
    if cluster.hosts_store:
        try:
            server = network.serve_store(address, port, for_others=bool(cluster.spans_machines))
        except OSError as error:
            raise OSError(
                f"Process 0 cannot listen on port {port}: {error.strerror}. Either another job has "
                "that port, so set MASTER_PORT to a free one, or two processes both claim rank 0."
            ) from None
        _servers.append(server)
        port = server.port
    try:
        connected = network.connect_store(address, port, timeout)
    except TimeoutError as error:
        raise TimeoutError(
            f"Process {cluster.rank} could not reach process 0 or its launcher in {timeout:g} s "
            f"({error}). Check MASTER_ADDR and MASTER_PORT, and that it has started."
        ) from None
    store = dist.PrefixStore(f"paceline/{cluster.job}", connected)
    meeting = (_host_meeting if cluster.rank == 0 else _join_meeting)(store, cluster, timeout)
    address = network.outward_address(meeting, address)
    use_interface(network.interface_towards(address), one_machine=network.is_loopback(address))
    return meeting


def _host_meeting(store: dist.Store, cluster: ClusterEnvironment, timeout: float) -> dist.Store:
    size, number = cluster.size, store.add("meetings", 1)
    meeting = _meeting(store, number)
    network.offer_address(meeting, cluster.address)
    meeting.set("size", str(size))
    hint, hint_at = _loopback_hint(cluster), time.monotonic() + _HINT_SECONDS
    for _ in _polls(timeout, 1):
        if hint and time.monotonic() > hint_at:
            logger.warning("Process 0 is waiting for the others.%s", hint)
            hint = ""
        if (newest := store.add("meetings", 0)) != number:
            meeting = _meeting(store, newest)
            meeting.set("objection", _clash(0))
        if meeting.check(["objection"]):
            meeting.set("verdict", words := meeting.get("objection").decode())
            if cluster.hosts_store:
                time.sleep(0.5)  # For the others to read it.
            raise ValueError(words)
        if meeting.add("seated", 0) == size - 1:
            meeting.set("verdict", _ALL_HERE)
            return meeting
    raise _too_late(meeting, cluster, timeout)


def _join_meeting(store: dist.Store, cluster: ClusterEnvironment, timeout: float) -> dist.Store:
    number, meeting, is_seated = 0, None, False
    for _ in _polls(timeout, cluster.size):
        if (newest := store.add("meetings", 0)) != number:
            if _meeting(store, newest).check(["size"]):
                number, meeting = newest, _meeting(store, newest)
                is_seated = _sit_down(meeting, cluster)
        elif meeting is not None and meeting.check(["verdict"]):
            if (verdict := meeting.get("verdict").decode()) != _ALL_HERE:
                raise ValueError(verdict)
            if is_seated:
                return meeting
    raise _too_late(meeting if is_seated else None, cluster, timeout)


def _sit_down(meeting: dist.Store, cluster: ClusterEnvironment) -> bool:
    """An objection to an old meeting is harmless: nobody is left to rule on it."""
    if (size := int(meeting.get("size"))) != cluster.size:
        objection = (
            f"Process 0 was told that the job has {size} processes, and process {cluster.rank} "
            f"that it has {cluster.size}. Give them all the same WORLD_SIZE."
        )
    elif meeting.add(f"seat/{cluster.rank}", 1) > 1:
        objection = _clash(cluster.rank)
    else:
        network.offer_address(meeting, cluster.address)
        meeting.add("seated", 1)
        return True
    meeting.set("objection", objection)
    return False


def _meeting(store: dist.Store, number: int) -> dist.Store:
    return dist.PrefixStore(str(number), store)


def _polls(timeout: float, pollers: int) -> Iterator[None]:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        yield
        time.sleep(max(0.005, pollers / 2000))


def _clash(rank: int) -> str:
    return (
        f"Two processes both claim rank {rank}, one of them on {socket.gethostname()}. "
        "Give each its own RANK, and each machine its own node rank."
    )


def _too_late(
    meeting: dist.Store | None, cluster: ClusterEnvironment, timeout: float
) -> TimeoutError:
    seats = range(1, cluster.size)
    missing = meeting and [rank for rank in seats if not meeting.check([f"seat/{rank}"])]
    return TimeoutError(
        f"{processes(missing or [0])} of {cluster.size} did not call paceline.init() within "
        f"{timeout:g} s. Check that all have started and call it, or pass a longer timeout."
        f"{_loopback_hint(cluster)}"
    )


def _loopback_hint(cluster: ClusterEnvironment) -> str:
    """Nothing is authenticated, so a job that may be on one machine is not opened to others."""
    is_open_question = cluster.hosts_store and cluster.spans_machines is None
    if not (is_open_question and network.is_loopback(cluster.address)):
        return ""
    return (
        f" It listens only on loopback, since MASTER_ADDR={cluster.address}. If the others run on "
        "other machines, set MASTER_ADDR to this machine's name, or LOCAL_WORLD_SIZE to its "
        "number of processes."
    )
