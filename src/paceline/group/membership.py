"""What a process and its launcher tell each other about losing and gaining machines."""

import contextlib
import functools
import json
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from paceline.group.bootstrap import network
from paceline.group.bootstrap.cluster import LOOPBACK, LauncherTerms, launcher_terms
from paceline.group.bootstrap.relayed_store import RelayedStore
from paceline.group.bootstrap.startup import started_world
from paceline.group.group import comm_of
from paceline.group.threads import start_daemon

ROUND_KEY = "paceline/round"  # In the ranks' store, which a launcher serves for one round only.
_STORE_SECONDS = 10.0


class Membership:
    """This process's place in one round of a job. A round is one start of the job's processes.

    Attributes:
        job: the job's identity. It is empty under torchrun, which does not number its rounds.
        round: it grows with each start, and is the same on all machines.
        loss: whether the launcher has said, since `expect_rescue`, that a process is lost.
        is_growing: whether it has said that a machine is waiting to be taken in.
    """

    def __init__(self, terms: LauncherTerms) -> None:
        self.job = terms.job
        self.round = terms.round
        self.loss = False
        self.is_growing = False
        self._terms = terms
        self._expects_rescue = False
        self._stores: list[dist.Store] = []  # torch keeps no reference to a Python store.

    def may_write(self) -> bool:
        """False if this machine was dropped, is cut off, or belongs to a round that is over."""
        if not self.job or not (self._terms.is_elastic or self._terms.spans_machines):
            return True
        for _ in range(2):  # A suspension of the whole job uses up one try.
            with contextlib.suppress(dist.DistError, TimeoutError):
                if self._terms.is_elastic:
                    return bool(self._ask("may_write"))
                found = network.within(_STORE_SECONDS, partial(self._ranks_store().get, ROUND_KEY))
                return found.decode() == f"{self.job}/{self.round}"
        return False

    def expect_rescue(self) -> None:
        """Say that this process saves on failure, so that the launcher tells it and waits."""
        if self._expects_rescue:
            return
        self._expects_rescue = True
        if not self.job:
            self._take_sigterm_as_loss()
            return
        notices = self._call("expect_rescue")
        self._note(next(notices))
        start_daemon("membership", self._follow, notices)

    def leave(self) -> NoReturn:
        """End this process, so that the job can grow. It costs no restart."""
        if self.job:
            self._ask("leave")
        sys.exit(0)

    def survivors_store(self) -> dist.Store:
        """This round's. In an elastic job it outlives any machine, and otherwise all but the first.

        Raises `torch.distributed.DistError` where it cannot be reached, as its methods do.
        """
        if self._terms.is_elastic:
            self._stores.append(store := RelayedStore(self._ask))
            return store
        # torchrun's store outlives a restart, and each `init` has a part of it to itself.
        world = started_world()
        start = "" if world is None else comm_of(world).context.start_id
        return dist.PrefixStore(f"paceline/survivors/{start}", self._ranks_store())

    def _take_sigterm_as_loss(self) -> None:
        """It is how torchrun tells the survivors, which it kills 30 seconds later."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "loss", True))

    def _ranks_store(self) -> dist.Store:
        try:
            return network.connect_store(*self._terms.store, _STORE_SECONDS)
        except TimeoutError as error:
            raise dist.DistNetworkError(f"The job's store cannot be reached: {error}") from None

    def _follow(self, notices: Iterator[Any]) -> None:
        with contextlib.suppress(dist.DistError):  # The launcher is gone, and this process next.
            for notice in notices:
                self._note(notice)

    def _note(self, notice: dict[str, Any]) -> None:
        self.loss, self.is_growing = notice["loss"], notice["is_growing"]
        if (world := started_world()) is not None:
            comm_of(world).context.lose_machines(notice["lost_machines"])

    def _ask(self, what: str, *arguments: object) -> Any:
        return next(self._call(what, *arguments))

    def _call(self, what: str, *arguments: object) -> Iterator[Any]:
        """The launcher's answers, of which only the first has a time limit."""
        terms = self._terms
        try:
            line = socket.create_connection((LOOPBACK, terms.port), terms.patience)
            with line, line.makefile("rb") as answers:
                line.sendall(
                    json.dumps([terms.token, terms.rank, what, arguments]).encode() + b"\n"
                )
                for text in answers:
                    answer, trouble = json.loads(text)
                    if trouble:
                        raise dist.DistNetworkError(trouble)
                    line.settimeout(None)
                    yield answer
        except OSError as error:
            raise dist.DistNetworkError(f"The launcher does not answer: {error}") from None
        raise dist.DistNetworkError("The launcher has ended, or has begun another round.")


@functools.cache
def current() -> Membership | None:
    """None unless `paceline launch` or torchrun started this process."""
    terms = launcher_terms()
    return None if terms is None else Membership(terms)
