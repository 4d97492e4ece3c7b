"""The process that forks the job's others, and ends them. It never starts a thread.

It leads its own process group and blocks SIGTERM. On Linux it also adopts orphans, and so finds
even the descendants that left the group.
"""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NoReturn

from paceline.launching import preloading, process
from paceline.launching.job import Job
from paceline.launching.messages import Exited, Kill, Signalled, Start, Sweep

# A scheduler sends these to every process of a job; only the user's should act on them.
_FOR_THE_USER = ("SIGINT", "SIGQUIT", "SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TIDYING_SECONDS = 0.5
_DYING_SECONDS = 30.0


@dataclass(frozen=True)
class _Child:
    rank: int
    variables: dict[str, str]
    reports: Connection


def main() -> None:
    """It returns only in a forked process, whose interpreter then ends as a script's does."""
    blocked = {signal.Signals[name] for name in _FOR_THE_USER}
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # To adopt orphans.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # In case the launcher ends while this is suspended.
    plan, orders, news = map(int, sys.argv[1:4])
    with open(plan, "rb", closefd=False) as file:
        file.seek(0)
        job, search_path = pickle.load(file)
    process.set_search_path(job, search_path)
    preloading.preload(job, interrupt=orders)
    os.close(plan)
    forkserver = _ForkServer(job, Connection(orders), Connection(news))
    preloading.preload_others(job)
    child = forkserver.serve()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
    process.run(job, child.rank, child.variables, child.reports)


class _ForkServer:
    def __init__(self, job: Job, launcher: Connection, news: Connection) -> None:
        self._launcher = launcher
        self._agent, theirs = Pipe()
        self._agent_pid = _fork()
        if self._agent_pid == 0:
            launcher.close()
            self._agent.close()
            _run_agent(job, theirs, news)
        theirs.close()
        news.close()
        self._ranks: dict[int, int] = {}  # Of the processes that are running, by their ids.
        self._reports: list[Connection] = []
        self._is_started = False
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

    def serve(self) -> _Child:
        with contextlib.suppress(EOFError, ConnectionError):  # The launcher or the agent is gone.
            while True:
                ready = wait([self._launcher, self._agent, self._alarm, *self._reports])
                if self._alarm in ready:
                    self._alarm.recv(4096)
                if self._launcher in ready and not self._pass_on(self._launcher.recv()):
                    break
                self._relay_news()
                if self._agent in ready and (child := self._obey(self._agent.recv())):
                    return child
        return self._end()

    def _pass_on(self, order: Signalled | None) -> bool:
        """False where it is time to end: on the launcher's word, or with nobody to signal."""
        if order is None or not self._is_started:
            return False
        self._agent.send(order)
        for pid in self._ranks:
            os.kill(pid, order.number)
        return True

    def _relay_news(self) -> None:
        # Reaping first lets a process's last report go ahead of the news of its end.
        ended = [(self._ranks.pop(pid, None), code) for pid, code in reap()]
        for reports in list(self._reports):
            if reports.poll():
                # A process reports once at most.
                self._reports.remove(reports)
                with reports, contextlib.suppress(EOFError, OSError):
                    self._agent.send_bytes(reports.recv_bytes())
        for rank, code in ended:
            if rank is not None:
                self._agent.send(Exited(rank, code))

    def _obey(self, order: Start | Kill | Sweep) -> _Child | None:
        if isinstance(order, Start):
            self._is_started = True
            return self._start(order)
        if isinstance(order, Kill):
            for pid, rank in self._ranks.items():
                if rank in order.ranks:
                    os.kill(pid, order.number)
            return None
        sweep(self._ranks, spare=self._agent_pid)
        self._ranks.clear()
        while self._reports:
            self._reports.pop().close()
        self._is_started = False
        self._agent.send(order)
        return None

    def _start(self, order: Start) -> _Child | None:
        for rank, variables in order.variables.items():
            ours, theirs = Pipe(duplex=False)
            self._reports.append(ours)
            if (pid := _fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                self._alarm.close()
                self._bell.close()
                for line in (self._launcher, self._agent, *self._reports):
                    line.close()
                return _Child(rank, variables, theirs)
            theirs.close()
            self._ranks[pid] = rank
        return None

    def _end(self) -> NoReturn:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._agent_pid, signal.SIGKILL)
        sweep(self._ranks)
        os.killpg(0, signal.SIGKILL)  # Where orphans cannot be adopted, this finds them.
        raise AssertionError


def _fork() -> int:
    sys.stdout.flush()
    parent = os.getpid()
    if (pid := os.fork()) == 0:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return pid


def _run_agent(job: Job, forkserver: Connection, news: Connection) -> NoReturn:
    try:
        # They import torch.
        if job.rendezvous is None:
            from paceline.launching.agent import run_agent
        else:
            from paceline.launching.elastic.agent import run_elastic_agent as run_agent

        news.send(run_agent(job, forkserver, news.send))
    except (EOFError, ConnectionError):
        pass  # The forkserver or the launcher is gone, and with it anyone to tell.
    except BaseException:  # noqa: BLE001 (it must not return into the forkserver's code)
        traceback.print_exc()
    os._exit(0)


def reap() -> Iterator[tuple[int, int]]:
    """The id and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def sweep(known: Collection[int], *, spare: int | None = None) -> None:
    """Kill the `known` children, and then every other descendant but `spare`."""
    for pid in known:
        os.kill(pid, signal.SIGKILL)
    # Most descendants end at this. Helpers that ignore it remove shared files and then exit.
    os.killpg(0, signal.SIGTERM)
    started, left = time.monotonic(), set(known)
    while (waited := time.monotonic() - started) < _DYING_SECONDS:
        left -= {pid for pid, _ in reap()}
        left |= _children() - {spare}
        if not left:
            return
        if waited > _TIDYING_SECONDS:
            for pid in left:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _children() -> set[int]:
    me, found = os.getpid(), set()
    with contextlib.suppress(FileNotFoundError):
        return set(map(int, Path(f"/proc/{me}/task/{me}/children").read_text().split()))
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == me:
                found.add(int(status.parent.name))
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
