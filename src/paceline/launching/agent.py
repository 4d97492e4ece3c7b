"""torch's elastic agent, with processes that the forkserver forks."""

import dataclasses
import json
import signal
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events.api import Event, EventSource

from paceline.group.bootstrap.cluster import TERMS_VARIABLE, interface_variables, scheduler_cluster
from paceline.group.bootstrap.descriptors import raise_file_limit
from paceline.group.bootstrap.network import interface_towards
from paceline.group.monitor.diagnosis import processes
from paceline.launching.causes import INQUIRY
from paceline.launching.job import Job
from paceline.launching.messages import (
    Exited,
    Failure,
    Kill,
    LaunchError,
    Outcome,
    Report,
    Signalled,
    Start,
    Sweep,
    process_name,
)
from paceline.launching.rank_server import RankServer
from paceline.launching.rendezvous import Rendezvous, StaticRendezvous

_TICK = 0.05
# These count from the first sign of a failure.
_INQUIRY_SECONDS = 1.0  # When the processes are asked what they are failing with.
_CAUSE_SECONDS = 1.5  # How long a symptom waits for its cause to show.
_EXIT_SECONDS = 3.5  # How long the processes have to run their exit handlers.
_ANSWER_SECONDS = 10.0  # Beyond the limit on silence, for a rank's request to the agent.


def run_agent(job: Job, forkserver: Connection, notify: Callable[[str], None]) -> Outcome:
    try:
        job, is_local = _placed(job)
        rendezvous = StaticRendezvous(job, notify, is_local=is_local)
    except (LaunchError, ValueError) as error:
        return Outcome(Failure(headline=str(error)))
    return Agent(job, rendezvous, forkserver, notify).outcome()


def _placed(job: Job) -> tuple[Job, bool]:
    """The launchers that one `srun` or `mpirun` starts are the machines of one job.

    The second result is whether those are known to share one host.
    """
    found = scheduler_cluster() if job.machines is None and job.function is None else None
    if found is None or found.size == 1:
        return job, False
    placed = dataclasses.replace(
        job,
        machines=found.size,
        machine_rank=found.rank,
        address=found.address,
        port=job.port or found.port,
    )
    return placed, not found.spans_machines


class Agent(SimpleElasticAgent):
    def __init__(
        self,
        job: Job,
        rendezvous: Rendezvous,
        forkserver: Connection,
        notify: Callable[[str], None],
    ) -> None:
        spec = WorkerSpec(
            role="default",
            local_world_size=job.processes or 1,
            rdzv_handler=rendezvous,
            entrypoint="paceline",
            max_restarts=job.restarts,
            monitor_interval=1e-4,  # `_monitor_workers` does the waiting.
        )
        super().__init__(spec)
        self.failure: Failure | None = None
        self.results: dict[int, bytes] = {}
        self._job = job
        self._handler = rendezvous
        self._forkserver = forkserver
        self._notify = notify
        self._is_signalled = False
        self._names: dict[int, str] = {}
        self._running: set[int] = set()
        self._accounted_for: set[int] = set()  # Their ends are no news: they failed, or were ended.
        self._server = RankServer()

    def outcome(self) -> Outcome:
        """Run the job to its end."""
        try:
            self.run()
        except LaunchError as error:
            # Where a restart came to nothing, what called for it still matters most.
            return Outcome(Failure(headline=str(error), details=str(self.failure or "")))
        finally:
            self._handler.shutdown()
        return Outcome(self.failure, self.results)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        job, rendezvous, workers = self._job, self._handler, worker_group.workers
        self._remaining_restarts = job.restarts - rendezvous.attempt
        self.failure, self.results = None, {}
        self._server.begin_round(rendezvous.services)
        raise_file_limit(workers[0].world_size)  # Machine 0's serves the ranks' store.
        interface = interface_towards(rendezvous.outward_address)
        network = interface_variables(interface, one_machine=rendezvous.count == 1)
        order = {worker.global_rank: network | self._variables(worker) for worker in workers}
        self._names = {rank: process_name(its_variables) for rank, its_variables in order.items()}
        self._running, self._accounted_for = set(order), set()
        self._forkserver.send(Start(order))
        return {worker.local_rank: worker.global_rank for worker in workers}

    def _variables(self, worker: Worker) -> dict[str, str]:
        """The names are torchrun's, so that scripts run under both."""
        rendezvous = self._handler
        terms = {
            "job": rendezvous.get_run_id(),
            "round": rendezvous.round,
            "is_elastic": self._job.rendezvous is not None,
            "port": self._server.port,
            "token": self._server.lines.token,
            "patience": self._job.silence + _ANSWER_SECONDS,
        }
        values = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_RANK": worker.local_rank,
            "LOCAL_WORLD_SIZE": self._job.processes or 1,
            "GROUP_RANK": rendezvous.rank,
            "GROUP_WORLD_SIZE": rendezvous.count,
            "ROLE_RANK": worker.global_rank,
            "ROLE_WORLD_SIZE": worker.world_size,
            "ROLE_NAME": "default",
            "MASTER_ADDR": rendezvous.address,
            "MASTER_PORT": rendezvous.processes_port,
            "TORCHELASTIC_RESTART_COUNT": rendezvous.attempt,
            "TORCHELASTIC_MAX_RESTARTS": self._job.restarts,
            "TORCHELASTIC_RUN_ID": rendezvous.get_run_id(),
            "TORCHELASTIC_USE_AGENT_STORE": True,
            TERMS_VARIABLE: json.dumps(terms),
            **rendezvous.variables,
        }
        return {name: str(value) for name, value in values.items()}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._listen()
        failures = self._handler.failures
        if failures.failure is not None:
            self._wind_down()
            return RunResult(WorkerState.FAILED)
        if not self._running and failures.finish():
            ranks = (worker.global_rank for worker in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        return RunResult(WorkerState.HEALTHY)

    def _wind_down(self) -> None:
        failures, started = self._handler.failures, time.monotonic()
        self._await_cause(started + _INQUIRY_SECONDS)
        if INQUIRY and not failures.knows_cause:
            self._signal_the_rest(INQUIRY)
        self._await_cause(started + _CAUSE_SECONDS)
        # After a signal, one may exit with a status that asks to be requeued while others save.
        is_deliberate = failures.failure is not None and failures.failure.is_deliberate
        while self._running and is_deliberate and self._is_stopping(started):
            self._listen()
        self._signal_the_rest(signal.SIGTERM, spare=self._rescuers)
        self._accounted_for |= self._running
        while self._running and time.monotonic() < started + _EXIT_SECONDS:
            self._listen()
        while self._rescuers and time.monotonic() < started + self._job.grace:
            self._listen()
        if late := self._rescuers:
            self._notify(
                f"{processes(late)} did not finish saving within --grace ({self._job.grace:g} s)."
            )
        self.failure = failures.failure

    def _is_stopping(self, since: float) -> bool:
        """Whether a signal has asked the ranks to save and end. The launcher keeps the time."""
        return self._is_signalled

    @property
    def _rescuers(self) -> set[int]:
        """The running ranks that save on failure."""
        return self._running.intersection(self._server.lines.rescuers.copy())

    def _await_cause(self, deadline: float) -> None:
        while not self._handler.failures.knows_cause and time.monotonic() < deadline:
            if not self._running and self._handler.count == 1:
                break
            self._listen()

    def _signal_the_rest(self, number: int, spare: Collection[int] = ()) -> None:
        ranks = self._running.difference(self._accounted_for, spare)
        self._forkserver.send(Kill(list(ranks), number))

    def _listen(self) -> None:
        failures = self._handler.failures
        self._server.lines.tell(
            loss=failures.failure is not None,
            is_growing=failures.is_growing,
            lost_machines=failures.lost_machines,
        )
        if self._forkserver.poll(_TICK):
            self._note(self._forkserver.recv())

    def _note(self, message: Signalled | Report | Exited) -> None:
        match message:
            case Signalled():
                self._is_signalled, self._remaining_restarts = True, 0
            case Report(rank, bytes(result)):
                self.results[rank] = result
            case Report(rank, Failure() as failure):
                self._blame(rank, failure)
            case Exited(rank, code):
                self._running.discard(rank)
                who = self._names[rank]
                if INQUIRY and code == -INQUIRY:
                    return  # It had replaced itself with another program, which cannot answer.
                if code != 0:
                    self._blame(rank, Failure.from_exit(who, code))
                elif self._job.function is not None and rank not in self.results:
                    self._blame(rank, Failure(headline=f"{who} exited without returning."))

    def _blame(self, rank: int, failure: Failure) -> None:
        if rank not in self._accounted_for:
            self._accounted_for.add(rank)
            self._handler.failures.post(failure)

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self._forkserver.send(Sweep())
        while not isinstance(message := self._forkserver.recv(), Sweep):
            self._note(message)

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        self._stop_workers(worker_group)
        if self._is_signalled:
            raise LaunchError("A signal came just as the job was about to restart.")
        number = self._handler.attempt + 1
        self._notify(f"{self.failure}\npaceline: Restart {number} of {self._job.restarts}.")
        self._initialize_workers(worker_group)

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """The forkserver ends whatever is left, as it must when this process is killed."""

    def _exit_barrier(self) -> None:
        """`_monitor_workers` has waited for the other machines, any of which could still fail."""

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        # torch's own looks this machine's name up for every event, which can take seconds.
        return Event(f"paceline.{state}", source=source)
