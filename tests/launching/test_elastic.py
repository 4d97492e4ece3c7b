"""How an elastic job's launchers meet and part, with their rendezvous in one process."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from paceline.environment import patched
from paceline.group.bootstrap.cluster import LauncherTerms
from paceline.group.membership import Membership
from paceline.launching.elastic import member, rendezvous
from paceline.launching.elastic.rendezvous import ElasticRendezvous, JobEndedError
from paceline.launching.job import Job
from paceline.launching.messages import Failure, LaunchError, Role
from paceline.launching.rank_server import RankServer
from tests.launching.commands import free_port, wait_until


@pytest.fixture
def arrive(tmp_path, monkeypatch):
    """Starts a launcher's rendezvous, and keeps its notices in `said`."""
    monkeypatch.setattr(member, "_TICK", 0.01)
    monkeypatch.setattr(rendezvous, "_NOTICE_SECONDS", 0.05)
    launchers = []

    def arrive(least=2, most=2, secret=None, **options):
        options = {"rendezvous": str(tmp_path / "meet"), "wait": 60} | options
        job, said = Job(module="train", min_machines=least, machines=most, **options), []
        with patched(PACELINE_SECRET=secret):
            launchers.append(ElasticRendezvous(job, said.append))
        launchers[-1].said = said
        return launchers[-1]

    yield arrive
    for launcher in launchers:
        launcher.shutdown()


def meet(*launchers):
    """By rank."""
    with ThreadPoolExecutor(len(launchers)) as pool:
        list(pool.map(ElasticRendezvous.next_rendezvous, launchers))
    assert sorted(one.rank for one in launchers) == list(range(launchers[0].count))
    return sorted(launchers, key=lambda one: one.rank)


def fail(*launchers, words="a bug"):
    launchers[0].failures.post(Failure(headline="lost a peer", role=Role.SYMPTOM))
    launchers[-1].failures.post(Failure(headline=words))
    wait_until(lambda: all(str(one.failures.failure) == words for one in launchers), 30)


def rank_of(launcher):
    """What one of its processes would get from `membership.current()`."""
    server = RankServer()
    server.begin_round(launcher.services)
    line = {"port": server.port, "token": server.lines.token, "patience": 60}
    place = {"rank": launcher.rank, "store": ("", 0), "spans_machines": True, "is_elastic": True}
    return Membership(LauncherTerms(job=launcher.get_run_id(), **line, **place))


def test_failures_cost_restarts_and_then_end_the_job_on_all(arrive):
    launchers = meet(arrive(restarts=1), arrive(restarts=1))
    fail(*launchers)
    assert [(one.round, one.attempt) for one in meet(*launchers)] == [(1, 1)] * 2
    assert all("a bug\npaceline: Restart 1 of 1." in one.said for one in launchers)
    fail(*launchers, words="another")
    launchers[1].failures.close()
    for launcher in launchers:
        with pytest.raises(JobEndedError) as ended:
            launcher.next_rendezvous()
        assert str(ended.value.failure) == "another"


def test_a_spare_takes_a_lost_machines_place_at_no_cost(arrive):
    first, second = meet(arrive(), arrive())
    spare = arrive()
    wait_until(lambda: first._member.state.roster.spare, 30)
    assert not first.failures.is_growing
    fail(first, second)
    first._member.leave()
    wait_until(lambda: second.failures.lost_machines == {0}, 30)
    assert meet(spare, second) == [second, spare]
    assert (spare.round, spare.attempt, spare.address) == (1, 0, "127.0.0.1")


def test_a_newcomer_makes_the_job_grow_without_a_last_call(arrive, monkeypatch):
    monkeypatch.setattr(member, "_LAST_CALL_SECONDS", 0)
    (first,) = meet(arrive(1, 3))
    monkeypatch.setattr(member, "_LAST_CALL_SECONDS", 1e6)
    second = arrive(1, 3)
    wait_until(lambda: first.failures.is_growing, 30)
    assert first.failures.failure is None
    assert meet(second, first) == [first, second]


def test_a_machine_that_hangs_in_the_rendezvous_is_dropped_and_may_not_write(arrive, monkeypatch):
    monkeypatch.setattr(member, "_LAST_CALL_SECONDS", 1e6)
    first, second = meet(arrive(1, silence=2), arrive(1, silence=2))
    stale, survivor = rank_of(first), rank_of(second)
    assert stale.may_write()
    thawed, read = threading.Event(), first._place.read
    first._place.read = lambda key: thawed.wait() and read(key)
    assert not stale.may_write()
    wait_until(lambda: second.failures.lost_machines == {0}, 30)
    assert "has been silent for 2 s" in str(second.failures.failure)
    assert survivor.may_write()
    meet(second)
    assert not survivor.may_write()
    thawed.set()
    first.failures.close()
    wait_until(lambda: second.failures.is_growing, 30)
    assert meet(first, second) == [second, first]
    assert not stale.may_write()
    assert rank_of(first).may_write()


def test_the_survivors_store(arrive):
    launchers = meet(arrive(), arrive())
    ranks = list(map(rank_of, launchers))
    first, second = (dist.PrefixStore("a/../b", rank.survivors_store()) for rank in ranks)
    with ThreadPoolExecutor() as pool:
        counts = pool.map(lambda store: [store.add("n", 1) for _ in range(9)], [first, second])
        assert sorted(count for some in counts for count in some) == list(range(1, 19))
    assert first.compare_set("writer", "", "0") == second.compare_set("writer", "", "1") == b"0"
    first.set("empty", "")
    assert (second.get("empty"), second.check(["empty", "missing"])) == (b"", False)
    assert second.delete_key("empty") and not first.check(["empty"])
    with pytest.raises(dist.DistStoreError, match="was not set"):
        ranks[0].survivors_store().wait(["missing"], timedelta(seconds=0.05))
    launchers[0].shutdown()
    assert second.get("writer") == b"0"
    with pytest.raises(dist.DistError, match="no longer part"):
        ranks[0].survivors_store().get("writer")


def test_the_job_ends_when_all_have_finished_and_the_place_serves_again(arrive):
    first, second = meet(arrive(), arrive())
    first.failures.finish()
    wait_until(lambda: second.failures.round.finished, 30)
    assert not first.failures.finish()
    wait_until(lambda: second.failures.finish() and first.failures.finish(), 30)
    again, _ = meet(arrive(restarts=3), arrive(restarts=3))
    assert (again.get_run_id(), again.round) == (first.get_run_id(), 1)


def test_too_few_machines(arrive):
    alone = arrive(wait=2)
    with pytest.raises(LaunchError, match=r"1 machine is here, and the job needs 2\. Gave up"):
        alone.next_rendezvous()
    assert alone.said == ["1 machine is here, and the job needs 2. Waiting up to 2 s."]


def test_no_etcd(arrive):
    with pytest.raises(LaunchError, match="cannot be reached: Connection refused"):
        arrive(rendezvous=f"etcd://127.0.0.1:{free_port()}", wait=1).next_rendezvous()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"secret": "b" * 16}, "turned away"),
        ({"secret": None}, "turned away"),
        ({"secret": "a" * 16, "most": 3}, "disagree: this one was given --machines 2:3 "),
        ({"secret": "a" * 16, "arguments": ["--lr=1"]}, r"disagree.* -m train <arguments \w+>, "),
    ],
)
def test_a_stranger_is_refused_and_the_job_goes_on(arrive, options, words):
    first, _ = meet(arrive(secret="a" * 16), arrive(secret="a" * 16))
    with pytest.raises(LaunchError, match=words):
        arrive(**options).next_rendezvous()
    assert rank_of(first).may_write()
    assert first._member.state.tickets == 2


def test_a_folder_in_the_home_folder(arrive, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    meet(arrive(), arrive(rendezvous="~/meet"))


def test_a_deleted_folder(arrive, tmp_path):
    (alone,) = meet(arrive(1, 1))
    shutil.move(tmp_path / "meet", tmp_path / "elsewhere")
    assert not rank_of(alone).may_write()
    with pytest.raises(LaunchError, match="state is gone"):
        alone.next_rendezvous()


def test_an_address_that_is_not_this_machines(arrive):
    with pytest.raises(ValueError, match="name or IP address of this machine"):
        arrive(address="192.0.2.7")
