"""The agent of a machine in an elastic job: when to end a round, and what it costs."""

import math
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from paceline.launching.agent import Agent
from paceline.launching.elastic.rendezvous import ElasticRendezvous, JobEndedError
from paceline.launching.job import Job
from paceline.launching.messages import Failure, Kill, LaunchError, Outcome, Role


def run_elastic_agent(job: Job, forkserver: Connection, notify: Callable[[str], None]) -> Outcome:
    try:
        rendezvous = ElasticRendezvous(job, notify)
    except (LaunchError, ValueError) as error:
        return Outcome(Failure(headline=str(error)))
    try:
        return ElasticAgent(job, rendezvous, forkserver, notify).outcome()
    except JobEndedError as ended:
        return Outcome(ended.failure)


class ElasticAgent(Agent):
    """To torch's agent, every round but the last one fails. The shared state counts restarts."""

    _handler: ElasticRendezvous

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        # torch's own asks the other machines through a store, and would wait for a lost one.
        counts = [machine.processes for machine in self._handler.failures.round.seats]
        first, size = sum(counts[:group_rank]), sum(counts)
        return [Worker(r, first + r, first + r, size, size) for r in range(counts[group_rank])]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        started = super()._start_workers(worker_group)
        self._remaining_restarts = sys.maxsize
        self._is_interrupted = False  # Then a status of 0 does not mean that the script is done.
        self._deadline = math.inf
        return started

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._listen()
        attempt = self._handler.failures
        if attempt.is_dropped:
            self._handler.check_ending()
            self.failure = Failure(headline=self._describe_drop())
            self._notify(f"{self.failure} Its processes were ended, and it joins again.")
        elif attempt.failure is not None:
            self._wind_down()
            self._tell_free_failure()
        elif not self._is_round_over():
            return RunResult(WorkerState.HEALTHY)
        elif self._is_signalled and not self._running:
            raise JobEndedError(None)  # For this machine. The others go on without it.
        return RunResult(WorkerState.FAILED)

    def _is_round_over(self) -> bool:
        """Without a failure, it ends for growth, or because a launcher was sent a signal."""
        attempt, now = self._handler.failures, time.monotonic()
        if attempt.is_growing and self._running and not self._is_interrupted:
            self._make_room()
        if self._server.lines.leavers or attempt.is_breaking_up:
            self._is_interrupted = True
        if self._is_interrupted and not self._is_signalled:
            self._deadline = min(self._deadline, now + self._job.grace)
        if self._running:
            return now > self._deadline
        if self._is_interrupted or self._is_signalled:
            return True
        attempt.finish()
        return False

    def _make_room(self) -> None:
        """Ranks that save on failure stop by themselves. Others may have a `Stop`."""
        if not self._server.lines.rescuers:
            self._is_interrupted = True
            self._signal_the_rest(signal.SIGTERM)
            self._accounted_for |= self._running

    def _is_stopping(self, since: float) -> bool:
        is_in_time = time.monotonic() < since + self._job.grace
        is_asked = self._is_interrupted or self._handler.failures.round.is_stopping
        return self._is_signalled or (is_asked and is_in_time)

    def _listen(self) -> None:
        super()._listen()
        attempt = self._handler.failures
        attempt.seat.is_stopping = self._is_signalled and not attempt.seat.is_finished
        if self._running and attempt.is_dropped:
            self._accounted_for |= self._running
            self._forkserver.send(Kill(list(self._running), signal.SIGKILL))

    def _describe_drop(self) -> str:
        if self._handler.failures.seat.is_cut_off:
            return f"This machine could not reach the rendezvous for {self._job.silence:g} s."
        return "The job went on without this machine, which was silent or cut off."

    def _tell_free_failure(self) -> None:
        """One that costs a restart is told once all machines have agreed on its cause."""
        shared, failure = self._handler.failures.round, self.failure
        if self._is_signalled:
            return
        if shared.lost:
            self._notify(f"{shared.loss} The job goes on without it.")
        elif (shared.is_growing or shared.is_stopping) and failure and failure.role is Role.CAUSE:
            self._notify(str(failure))

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        self._stop_workers(worker_group)
        if self._is_signalled:
            raise LaunchError("A signal came just as the job was about to restart.")
        if (shared := self._handler.failures.round).lost:
            self.failure = Failure(headline=shared.loss)
        elif shared.is_growing:
            self._notify("Taking in another machine.")
        self._initialize_workers(worker_group)
