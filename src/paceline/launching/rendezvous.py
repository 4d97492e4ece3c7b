"""How a job's launchers meet: a rendezvous of fixed machines, for torch's elastic agent.

torch's static rendezvous cannot restart several machines together, and its dynamic one, which
`elastic/` builds on, chooses the ranks itself. Both listen on every interface.
"""

import contextlib
import errno
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import MappingProxyType

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from paceline.group.bootstrap.cluster import DEFAULT_PORT, LOOPBACK, SECRET_VARIABLE, given_secret
from paceline.group.bootstrap.descriptors import raise_file_limit
from paceline.group.bootstrap.network import (
    connect_store,
    offer_address,
    outward_address,
    serve_store,
    within,
)
from paceline.group.membership import ROUND_KEY
from paceline.group.monitor.diagnosis import spans
from paceline.group.signing import Signer
from paceline.launching.failure_store import FailureStore, SharedFailureStore
from paceline.launching.job import Job
from paceline.launching.messages import LaunchError

_NOTICE_SECONDS = 15.0
_LEAVE_SECONDS = 5.0
_MACHINE_0_IS_GONE = "The launcher of machine 0 has ended or cannot be reached."


class Rendezvous(RendezvousHandler):
    """What the agent reads after each `next_rendezvous`.

    Attributes:
        attempt: how many of the job's restarts have been used.
        round: a number that grows with each start of the processes.
        address: where the ranks' store is, on `processes_port`.
        outward_address: what other machines call that machine.
        variables: further ones for the ranks.
        services: by name, what the ranks may ask of the rendezvous.
    """

    rank: int
    count: int
    attempt: int
    round: int
    failures: FailureStore
    address: str
    outward_address: str
    processes_port: int
    variables: Mapping[str, str] = MappingProxyType({})
    services: Mapping[str, Callable[..., object]] = MappingProxyType({})

    def get_backend(self) -> str:
        return "paceline"

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """A job ends through its `failures`."""

    def num_nodes_waiting(self) -> int:
        """torch's agent would end the ranks at once to take them in, in the middle of a step."""
        return 0


class StaticRendezvous(Rendezvous):
    def __init__(self, job: Job, notify: Callable[[str], None], *, is_local: bool = False) -> None:
        self.rank = job.machine_rank or 0
        self.count = job.machines or 1
        self.attempt = -1
        self.failures = FailureStore()
        self.processes_port = 0
        self._job = job
        self._notify = notify
        self.address = job.address if job.address and self.count > 1 else LOOPBACK
        self.outward_address = self.address
        self._is_local = is_local
        self._name = f"{socket.gethostname()} ({secrets.token_hex(4)})"
        self._server: dist.Store | None = None
        self._processes_store: dist.TCPStore | None = None
        signer = Signer(given_secret())
        self._store = self._connect() if self.count > 1 else dist.HashStore()
        self._store.set_timeout(timedelta(seconds=job.wait))
        if self.count > 1:
            self._store = self._admitted(signer)
        self._run_id = self._store.compare_set("run", "", secrets.token_hex(8)).decode()

    def next_rendezvous(self) -> RendezvousInfo:
        self.failures.close()
        try:
            return within(self._job.wait + self._job.silence, self._meet)
        except (dist.DistError, TimeoutError):
            raise LaunchError(_MACHINE_0_IS_GONE) from None

    def shutdown(self) -> bool:
        self.failures.close()
        with contextlib.suppress(dist.DistError, TimeoutError):
            within(_LEAVE_SECONDS if self._server else 1, self._leave)
        return True

    def get_run_id(self) -> str:
        return self._run_id

    def _admitted(self, signer: Signer) -> dist.Store:
        """The part of the store whose name only those with machine 0's secret can work out."""
        if self._server is not None:
            challenge = secrets.token_hex(16)
            self._store.set("secret", f"{challenge}:{signer.proof(challenge)}")
        try:
            found = within(self._job.silence, lambda: self._store.get("secret"))
        except (dist.DistError, TimeoutError):
            raise LaunchError(_MACHINE_0_IS_GONE) from None
        challenge, _, proof = found.decode().partition(":")
        if proof != signer.proof(challenge):
            raise LaunchError(
                "This launcher was turned away, since it does not have the same secret as machine "
                f"0. Give every machine the same {SECRET_VARIABLE}, or unset it on all."
            )
        name = signer.derive("keys").proof(challenge)
        return dist.PrefixStore(name, self._store) if name else self._store

    def _connect(self) -> dist.Store:
        port, patience = self._job.port or DEFAULT_PORT, self._job.wait
        trouble = f"No launcher answered at {self.address}:{port}."
        notice, quiet = f"Waiting for machine 0 at {self.address}:{port}.", _NOTICE_SECONDS
        if self.rank == 0:
            # It waits as long as the others, since a new pod's name may take a minute to resolve.
            hint = " The address must be that of machine 0, which this one claims to be."
            trouble, notice = trouble + hint, notice + hint
            raise_file_limit(self.count)
            try:
                self._server = serve_store(self.address, port, for_others=not self._is_local)
            except OSError as error:
                trouble = _port_trouble(port, error)
                if error.errno != errno.EADDRINUSE:
                    raise LaunchError(trouble) from None
                notice = f"Port {port} is in use. Looking for another launcher on it."
                patience, quiet = 3.0, 5.0
        reminder = threading.Timer(quiet, self._notify, [notice])
        reminder.start()
        try:
            # Machine 0 goes by the address too, and so finds any other that claims its rank.
            return connect_store(self.address, port, patience)
        except TimeoutError:
            raise LaunchError(trouble) from None
        finally:
            reminder.cancel()

    def _meet(self) -> RendezvousInfo:
        # A launcher that replaces a lost one joins the attempt that the others are waiting at.
        is_new = self.attempt < 0
        self.attempt = self._store.add("attempt", 0) if is_new else self.attempt + 1
        self._store.compare_set("attempt", str(self.attempt - 1), str(self.attempt))
        self.round = self.attempt
        store = self._attempt_store(self._store)
        store.add("came", 1)
        offer_address(store, self.address)
        self._claim_rank(store)
        self._await_others(store)
        self.outward_address = outward_address(store, self.address)
        if self.rank == 0:  # Only now has every process of the last attempt let go of its store.
            store.set("port", str(self._serve_processes()))
        self.processes_port = int(store.get("port"))
        where = RendezvousStoreInfo(self.address, self.processes_port)
        self.failures = FailureStore()
        if self.count > 1:
            own_line = self._attempt_store(self._store.clone())  # type: ignore[attr-defined]
            self.failures = SharedFailureStore(own_line, self.rank, self.count, self._job.silence)
        return RendezvousInfo(store, self.rank, self.count, where)

    def _attempt_store(self, store: dist.Store) -> dist.Store:
        return dist.PrefixStore(f"attempt-{self.attempt}", store)

    def _claim_rank(self, store: dist.Store) -> None:
        terms = json.dumps({"machines": self.count, "restarts": self._job.restarts})
        agreed = store.compare_set("terms", "", terms).decode()
        holder = store.compare_set(f"machine/{self.rank}", "", self._name).decode()
        if holder != self._name:
            words = (
                f"Two machines both claim rank {self.rank}: {holder} and {self._name}. Give each "
                f"its own --machine-rank, from 0 to {self.count - 1}, and each job its own --port."
            )
        elif agreed != terms:
            words = f"The launchers disagree: one was given {agreed}, and another {terms}."
        else:
            store.add("joined", 1)
            return
        store.set("refusal", words)  # Only a job that has not started reads it.
        raise LaunchError(words)

    def _serve_processes(self) -> int:
        """A new store for each attempt: a script's own `init_process_group` would read old keys."""
        self._processes_store = None
        port = self._job.port if self._job.port and self.count == 1 else 0
        try:
            self._processes_store = serve_store(self.outward_address, port)
        except OSError as error:
            raise LaunchError(_port_trouble(port, error)) from None
        self._processes_store.set(ROUND_KEY, f"{self._run_id}/{self.round}")
        return self._processes_store.port

    def _await_others(self, store: dist.Store) -> None:
        started, has_said = time.monotonic(), False
        while store.add("joined", 0) < self.count:
            if store.check(["refusal"]):
                raise LaunchError(store.get("refusal").decode())
            waited = time.monotonic() - started
            is_over = waited > self._job.wait
            if is_over or (waited > _NOTICE_SECONDS and not has_said):
                missing = spans(r for r in range(self.count) if not store.check([f"machine/{r}"]))
                if is_over:
                    raise LaunchError(f"Machine {missing} did not join in {waited:.0f} s.")
                self._notify(f"Waiting for machine {missing} to join.")
                has_said = True
            time.sleep(0.05)

    def _leave(self) -> None:
        """Machine 0 keeps the store up until all who came have read how the job ended."""
        store = self._attempt_store(self._store)
        store.add("left", 1)
        while self._server is not None and store.add("left", 0) < store.add("came", 0):
            time.sleep(0.05)


def _port_trouble(port: int, error: OSError) -> str:
    reason = os.strerror(error.errno) if error.errno else error
    return f"Cannot listen on port {port}: {reason}. Choose another with --port."
