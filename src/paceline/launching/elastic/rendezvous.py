"""How an elastic job's launchers meet, at the start and after every change of machines."""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo

from paceline.group.bootstrap import network
from paceline.group.bootstrap.cluster import LOOPBACK, SECRET_VARIABLE, given_secret
from paceline.group.bootstrap.descriptors import raise_file_limit
from paceline.group.signing import Signer
from paceline.launching.elastic.attempt import Attempt
from paceline.launching.elastic.clock import AwakeClock
from paceline.launching.elastic.etcd import EtcdPlace
from paceline.launching.elastic.folder import FolderPlace
from paceline.launching.elastic.member import Member, Seat
from paceline.launching.elastic.peers import Beacon
from paceline.launching.elastic.place import Place, SignedPlace
from paceline.launching.elastic.state import JobState, Machine, Terms
from paceline.launching.job import Job, etcd_location
from paceline.launching.messages import Failure, LaunchError
from paceline.launching.rendezvous import Rendezvous

_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 2.0


class JobEndedError(Exception):
    """While this machine was waiting for a round."""

    def __init__(self, failure: Failure | None) -> None:
        self.failure = failure


class ElasticRendezvous(Rendezvous):
    failures: Attempt

    def __init__(self, job: Job, notify: Callable[[str], None]) -> None:
        assert job.rendezvous is not None and job.machines is not None
        self.attempt, self.round = 0, -1
        self._job = job
        self._notify = notify
        self._server: dist.TCPStore | None = None
        self._terms = Terms(
            least=job.min_machines or job.machines,
            most=job.machines,
            restarts=job.restarts,
            silence=job.silence,
            command=_command(job),
        )
        raise_file_limit(job.machines)
        etcd, secret = etcd_location(job.rendezvous), given_secret()
        place: Place
        if etcd is None:
            place = FolderPlace(job.rendezvous)
            secret = secret or place.secret()
        else:
            place = EtcdPlace(*etcd)
        if secret is not None:
            self.variables = {SECRET_VARIABLE: os.fsdecode(secret)}
        self._place = SignedPlace(place, Signer(secret).derive("rendezvous"))
        token, address = secrets.token_hex(8), network.own_address(job.address, etcd and etcd[0])
        beacon = Beacon(token, address)
        machine = Machine(
            token=token,
            host=socket.gethostname(),
            network=network.network_id(),
            address=address,
            port=beacon.port,
            processes=job.processes or 1,
            terms=self._terms,
        )
        self._member = Member(self._place, job.rendezvous, machine, beacon)

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            if self.round >= 0:
                self.failures.close()
            self._server = None
            self._take_seat(self._await_round())
            if self._await_store():
                break
        seats = self.failures.round.seats
        self._notify(
            f"Starting {_count(sum(one.processes for one in seats), 'process', 'processes')} on "
            f"{_count(self.count, 'machine', 'machines')}. This is machine {self.rank}."
        )
        where = RendezvousStoreInfo(self.address, self.processes_port)
        return RendezvousInfo(dist.HashStore(), self.rank, self.count, where)

    def shutdown(self) -> bool:
        if self.round >= 0:
            self.failures.close()
        self._member.leave()
        return True

    def get_run_id(self) -> str:
        return self._member.state.job

    def check_ending(self) -> None:
        """Raise if the job has ended, or this machine can have no further part in it."""
        if self._member.refusal is not None:
            raise LaunchError(self._member.refusal)
        if self._member.has_ended:
            raise JobEndedError(self._member.state.ending)

    def _await_round(self) -> JobState:
        """The first state that has this machine in a new round."""
        clock, said, saying, saying_since, stalled_since = AwakeClock(5.0), "", "", 0.0, 0.0
        while True:
            self.check_ending()
            state, now = self._member.state, clock.now()
            me = state.find(self._member.machine.token)
            self._tell_restart(state)
            if me is not None and state.is_seated(me.ticket) and state.roster.round > self.round:
                return state
            words, is_stalled = self._describe_wait(state, me)
            if words != saying:
                saying, saying_since = words, now
            if words and words != said and now - saying_since > _NOTICE_SECONDS:
                self._notify(f"{words} Waiting{f' up to {self._job.wait:g} s' * is_stalled}.")
                said = words
            if not is_stalled:
                stalled_since = now
            elif now - stalled_since > self._job.wait:
                raise LaunchError(f"{words} Gave up after {self._job.wait:g} s (--wait).")
            time.sleep(_POLL_SECONDS)

    def _describe_wait(self, state: JobState, me: Machine | None) -> tuple[str, bool]:
        """What holds this machine up, and whether that may last for ever."""
        member, roster, terms = self._member, state.roster, self._terms
        if (trouble := member.trouble) or member.is_cut_off:
            why = trouble or "it does not answer"
            return f"The rendezvous at {self._job.rendezvous} cannot be reached: {why}.", True
        if others := member.out_of_reach:
            return (
                f"This machine cannot reach {len(others)} of the job's {len(state.machines)}, such "
                f"as {others[0].host} at {others[0].address}:{others[0].port}. If that address is "
                "wrong, give that machine its own with --address."
            ), True
        if me is None:
            return "", False
        if not roster.is_complete:
            if (count := len(roster.participants)) >= terms.least:
                return "", False
            here = _count(count, "machine is", "machines are")
            return f"{here} here, and the job needs {terms.least}.", True
        if me.ticket in roster.spare:
            return f"The job has its {terms.most} machines, so this one is a spare.", False
        is_new = state.round.rank_of(me.ticket) is None
        return "The job is running, and will take this machine in." * is_new, False

    def _tell_restart(self, state: JobState) -> None:
        if state.restarts > self.attempt and self.round >= 0:
            self._notify(
                f"{state.last_failure}\npaceline: Restart {state.restarts} of {self._job.restarts}."
            )
        self.attempt = state.restarts

    def _take_seat(self, state: JobState) -> None:
        seats, token = state.round.seats, self._member.machine.token
        self.rank, self.count = [one.token for one in seats].index(token), len(seats)
        self.round = state.roster.round
        is_one_host = len({one.network for one in seats}) == 1
        self.address = self.outward_address = LOOPBACK if is_one_host else seats[0].address
        seat = Seat(round=self.round, rank=self.rank, ticket=seats[self.rank].ticket)
        if self.rank == 0:
            self._server = network.serve_store(self.address, 0)
            seat.store_port = self._server.port
        self.failures = Attempt(self._member, self._place, seat, state.round)
        self.services = self.failures.services
        self._member.seat = seat

    def _await_store(self) -> bool:
        """False if the round breaks before it has started a process here."""
        attempt = self.failures
        while not (attempt.is_dropped or attempt.is_breaking_up):
            if port := attempt.round.store_port:
                self.processes_port = port
                return True
            time.sleep(_POLL_SECONDS)
        return False


def _command(job: Job) -> str:
    """The script's folder may differ between machines, and its arguments may hold a password."""
    name = os.path.basename(job.script) if job.script else f"-m {job.module}"
    digest = hashlib.sha256(ascii(list(job.arguments)).encode()).hexdigest()[:8]
    return f"{name} <arguments {digest}>" if job.arguments else name


def _count(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"
