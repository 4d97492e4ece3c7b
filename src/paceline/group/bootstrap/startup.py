"""`init`: start the connection between processes, once."""

import secrets
import socket
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline._torch import warn_if_untested
from paceline._torch.loader_workers import shield_loader_workers
from paceline.group import devices
from paceline.group.bootstrap.cluster import (
    SECRET_VARIABLE,
    detect_cluster,
    given_secret,
    launcher_machine,
)
from paceline.group.bootstrap.descriptors import reserve_sockets
from paceline.group.bootstrap.exchange import Exchange
from paceline.group.bootstrap.rendezvous import open_store
from paceline.group.bootstrap.store_sockets import (
    address_towards_store,
    keep_from_children,
    reachable_address,
)
from paceline.group.communicator import Communicator
from paceline.group.context import DistributedContext
from paceline.group.group import Group, comm_of, group_of
from paceline.group.monitor.diagnosis import processes
from paceline.group.monitor.lifelines import Lifelines
from paceline.group.signing import Signer
from paceline.group.subgroups import build_world
from paceline.tensors.hardware import hardware_id


class _Default(int):
    """A default that a second call can tell from the same number passed on purpose."""


_TIMEOUT = _Default(600)
_world: Group | None = None
_store: dist.Store | None = None  # Kept for another `init`, where the first was refused.


def init(
    *,
    device: str | torch.device | None = None,
    backend: str | None = None,
    timeout: float = _TIMEOUT,
) -> Group:
    """Connect to the job's other processes, and return the group of them all.

    Every process calls it. Calling it again returns the same group.

    Args:
        device: where to compute; by default this process's GPU, or the CPU where there is none.
        backend: the torch.distributed back end; by default the device's own.
        timeout: how many seconds to wait for a process that is only slow.
    """
    global _world
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e8:
        raise ValueError(f"timeout={timeout!r}: give a number of seconds, above 0 and below 1e8.")
    if _world is None:
        shield_loader_workers()
        _world = group_of(_start(device, backend, float(timeout)))
        if _world.is_main:
            warn_if_untested()
    else:
        _refuse_conflicts(comm_of(_world).context, device, backend, timeout)
    return _world


def started_world() -> Group | None:
    """What `init` returned, if it has been called."""
    return _world


def _start(device: str | torch.device | None, backend: str | None, timeout: float) -> Communicator:
    global _store
    adopted = dist.is_initialized()
    if adopted:
        _refuse_other_backend(backend, dist.get_backend_config())
        if device is None and dist.get_backend() == "gloo":
            device = "cpu"
        rank, size, machine = dist.get_rank(), dist.get_world_size(), launcher_machine()
        reserve_sockets(rank, size)
        default: Any = dist.group.WORLD
        store, hosts_store = default.get_group_store(), rank == 0
    elif cluster := detect_cluster():
        rank, size, machine = cluster.rank, cluster.size, cluster.machine
        store = _store = _store or open_store(cluster, timeout)
        store.set_timeout(timedelta(seconds=timeout))
        hosts_store = cluster.hosts_store
    else:
        _refuse_unknown_backend(backend)
        given_secret()  # One process needs none, but rehearses the check.
        chosen = devices.claim_device(devices.device_kind(device, 1), 0)
        return build_world(DistributedContext(chosen, backend, timeout), [[0]])

    exchange = Exchange(store, rank, size)
    with exchange.failing_together():
        _refuse_unknown_backend(None if adopted else backend)
        kind = devices.device_kind(device, size)
        signer, nonce = Signer(given_secret()), secrets.token_hex(8)
    name, choice = f"{socket.gethostname()}/{machine}", f"{kind.type}, with backend={backend!r}"
    found = exchange.all_gather([name, choice, address_towards_store(store), nonce])
    names, choices, addresses, nonces = zip(*found, strict=True)
    # Every rank has a part in the key, so that no message of an earlier start can be replayed.
    signer = signer.derive(f"ranks {nonces}")
    if len(set(choices)) > 1:
        exchange.refuse(ValueError(_describe_choices(names, choices)))
    machines: dict[str, list[int]] = {}
    for member, name in enumerate(names):
        machines.setdefault(name, []).append(member)
    index = machines[names[rank]].index(rank)
    if adopted:  # The script may have chosen its devices, and NCCL have started on them.
        in_use = exchange.all_gather(devices.index_in_use(kind))
        index = in_use[rank] if any(in_use) else index
    address = reachable_address(addresses, rank)
    lifelines = Lifelines(exchange.store, rank, size, address) if size > 1 else None
    with exchange.failing_together():
        chosen = devices.claim_device(kind, index)
    context = DistributedContext(chosen, backend, timeout, exchange.store, rank, size)
    context.machines = [name.rpartition("/")[2] for name in names]
    context.start_id, context.signer = nonces[0], signer
    gpu = "nccl" in context.backend and hardware_id(chosen)
    gpus, proofs = zip(*exchange.all_gather([gpu, signer.proof(str(rank))]), strict=True)
    if strangers := [one for one, proof in enumerate(proofs) if proof != signer.proof(str(one))]:
        exchange.refuse(ValueError(_describe_strangers(rank, strangers)))
    if any(gpus) and len(set(gpus)) < size:
        exchange.refuse(ValueError(_describe_shared_gpu(gpus)))
    if hosts_store and size > 1:
        keep_from_children(store)
    # Before the back ends connect, since they wait out the timeout for a rank that fails there.
    context.watch(lifelines, hosts_store=hosts_store, owns_groups=not adopted)
    if not adopted:
        dist.init_process_group(
            context.backend,
            store=store,
            rank=rank,
            world_size=size,
            timeout=context.transport_timeout,
        )
    return build_world(context, list(machines.values()))


def _describe_choices(machines: Sequence[str], choices: Sequence[str]) -> str:
    lines = []
    for choice in dict.fromkeys(choices):
        ranks = [rank for rank, theirs in enumerate(choices) if theirs == choice]
        host = machines[ranks[0]].partition("/")[0]
        lines.append(f"  {processes(ranks).lower()}, such as on {host}: {choice}\n")
    return (
        f"The processes would use different devices or back ends.\n{''.join(lines)}"
        "Check that every machine shows its GPUs, and pass paceline.init() the same device and "
        "backend on all."
    )


def _describe_strangers(rank: int, strangers: list[int]) -> str:
    return (
        f"Process {rank} does not share a secret with {processes(strangers).lower()}. Give every "
        f"process the same {SECRET_VARIABLE}, or unset it on all."
    )


def _describe_shared_gpu(identities: Sequence[str]) -> str:
    identity, _ = Counter(identities).most_common(1)[0]
    ranks = [rank for rank, other in enumerate(identities) if other == identity]
    return (
        f"Processes {ranks} would share one GPU, which NCCL does not allow. "
        "Start one process per GPU, or pass device='cpu' or backend='gloo'."
    )


def _refuse_unknown_backend(asked: str | None) -> None:
    names = [part.rpartition(":")[2] for part in str(asked).split(",")]
    if asked is not None and not all(map(dist.is_backend_available, names)):
        known = (name for name in dist.Backend.backend_list if name not in ("undefined", "fake"))
        choices = ", ".join(repr(name) for name in known if dist.is_backend_available(name))
        raise ValueError(
            f"backend={asked!r} is not available in this build of torch. "
            f"Use one of {choices}, or leave it out."
        )


def _refuse_other_backend(asked: str | None, running: str) -> None:
    names = {part.rpartition(":")[2] for part in running.split(",")}
    if asked is not None and asked != running and asked not in names:
        raise ValueError(
            f"backend={asked!r}, but the processes are already connected by {running!r}. "
            "Leave it out, or pass it where they first connect."
        )


def _refuse_conflicts(
    context: DistributedContext,
    device: str | torch.device | None,
    backend: str | None,
    timeout: float,
) -> None:
    _refuse_other_backend(backend, context.backend)
    fix = "Leave it out, or pass it to the first paceline.init()."
    if device is not None:
        asked, running = torch.device(device), context.device
        if asked.type != running.type or asked.index not in (None, running.index or 0):
            raise ValueError(f"device={device!r}, but this process already uses {running}. {fix}")
    if timeout is not _TIMEOUT and timeout != context.timeout:
        raise ValueError(f"timeout={timeout!r}, but it is already {context.timeout:g}. {fix}")
