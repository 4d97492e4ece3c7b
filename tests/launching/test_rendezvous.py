"""What machines learn of each other, with their launchers' parts in one process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from paceline.environment import patched
from paceline.launching import failure_store
from paceline.launching.job import Job
from paceline.launching.messages import Failure, LaunchError, Role
from paceline.launching.rendezvous import StaticRendezvous
from tests.launching.commands import free_port, wait_until


@pytest.fixture
def machines(monkeypatch):
    monkeypatch.setattr(failure_store, "_POLL_SECONDS", 0.005)
    store = dist.HashStore()
    stores = [failure_store.SharedFailureStore(store, rank, 3, 30.0) for rank in range(3)]
    yield stores
    for opened in stores:
        opened.close()


def all_say(machines, headline):
    wait_until(lambda: all(m.failure and m.failure.headline == headline for m in machines), 30)


def test_a_cause_outranks_an_earlier_symptom_and_later_causes(machines):
    machines[0].post(Failure(headline="lost a peer", role=Role.SYMPTOM))
    all_say(machines, "lost a peer")
    machines[1].post(Failure(headline="under a symptom", role=Role.COVERED_CAUSE))
    all_say(machines, "under a symptom")
    machines[2].post(Failure(headline="the cause", exception=b"pickled"))
    all_say(machines, "the cause")
    machines[1].post(Failure(headline="too late"))
    assert [(m.failure.headline, m.failure.exception) for m in machines] == [
        ("the cause", None),
        ("the cause", None),
        ("the cause", b"pickled"),
    ]


def test_a_job_is_finished_only_when_every_machine_is(machines):
    first, second, last = machines
    assert not first.finish() and not second.finish()
    wait_until(lambda: last._store.add("finished", 0) == 2, 30)
    assert not first.finish()
    wait_until(lambda: [machine.finish() for machine in machines] == [True] * 3, 30)


def test_a_silent_machine_is_named(machines):
    for machine in machines:
        machine.silence = 1.0
    machines[2].close()
    all_say(machines[:2], "The launcher of machine 2 has ended or cannot be reached.")
    assert [machine.lost_machines for machine in machines[:2]] == [{2}, {2}]


@pytest.mark.parametrize(
    ("first", "second"), [("a" * 16, None), (None, "a" * 16), ("a" * 16, "b" * 16)]
)
def test_a_launcher_with_another_secret_is_turned_away_and_takes_no_rank(first, second):
    def launcher(rank, secret):
        job = Job(module="train", machines=2, machine_rank=rank, address="127.0.0.1", port=port)
        with patched(PACELINE_SECRET=secret):
            return StaticRendezvous(job, print)

    port = free_port()
    launchers = [launcher(0, first)]
    with pytest.raises(LaunchError, match="turned away"):
        launcher(1, second)
    launchers.append(launcher(1, first))
    with ThreadPoolExecutor() as pool:
        assert [one.rank for one in pool.map(StaticRendezvous.next_rendezvous, launchers)] == [0, 1]
        list(pool.map(StaticRendezvous.shutdown, launchers))


@pytest.mark.parametrize("server_claims_first", [True, False])
def test_both_claimants_of_rank_0_learn_of_the_clash(server_claims_first):
    def meet(launcher):
        with pytest.raises(LaunchError, match="both claim rank 0"):
            launcher.next_rendezvous()
        launcher.shutdown()
        launcher._server = None  # As when its process ends.

    job = Job(module="train", machines=2, machine_rank=0, address="127.0.0.1", port=free_port())
    server, other = StaticRendezvous(job, print), StaticRendezvous(job, print)
    first, second = (server, other) if server_claims_first else (other, server)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(meet, first)
        wait_until(lambda: second._store.add("attempt-0/joined", 0), 30)
        meet(second)
        waiting.result()
