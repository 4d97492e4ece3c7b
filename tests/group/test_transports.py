"""Shared memory and gloo behind one interface, passing the same tests."""

import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from paceline.group.group import comm_of
from paceline.group.transport import TorchTransport, is_transport_error
from paceline.group.transport.shared_memory import SharedMemoryTransport, open_shared_memory
from tests.harness import attempt, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

KINDS = pytest.mark.parametrize(
    "kind", [SharedMemoryTransport, TorchTransport], ids=["shared", "gloo"]
)
COUNTS = pytest.mark.parametrize("count", [2, 3])
LENGTHS = (0, 1, 2, 1000, 300_001)  # The last takes several turns of the shared window.
ON_CPU = {"device": "cpu"} if torch.cuda.is_available() else None


def on_transport(count, kind, check, start=run, **options):
    def with_transport(world):
        comm = comm_of(world)
        is_shared = kind is SharedMemoryTransport
        transport = (
            comm.tensors if is_shared else comm.context.open_gloo(comm.child_name(), comm.ranks)
        )
        assert type(transport) is kind
        return check(transport)

    return start(count, with_transport, init=ON_CPU, **options)


def values(rank, length, dtype=torch.float64):
    """Small whole numbers, whose sums are exact in every type."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 20, (length,), generator=generator).to(dtype)


def everyones(transport, length, dtype=torch.float64):
    return torch.stack([values(rank, length, dtype) for rank in range(transport.size)])


@KINDS
@COUNTS
def test_collectives(kind, count):
    def check(transport):
        for length in LENGTHS:
            for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.uint8):
                rows = everyones(transport, length, dtype)
                expected = {"sum": rows.sum(0).to(dtype), "min": rows.amin(0), "max": rows.amax(0)}
                for op, result in expected.items():
                    transport.all_reduce(mine := rows[transport.rank].clone(), op)
                    assert torch.equal(mine, result)
                assert torch.equal(transport.all_gather(rows[transport.rank].clone()), rows)
                parts = rows[:, : length - length % count].unflatten(1, (count, length // count))
                received = transport.start_all_to_all(parts[transport.rank].flatten())()
                assert torch.equal(received, parts[:, transport.rank])
                transport.broadcast(mine := rows[transport.rank].clone(), transport.size - 1)
                assert torch.equal(mine, rows[-1])

    on_transport(count, kind, check)


@KINDS
@COUNTS
def test_parts_of_any_length_reach_their_receivers(kind, count):
    def check(transport):
        rank, ranks = transport.rank, range(count)
        for length in (
            lambda sender, receiver: 0,
            lambda sender, receiver: (sender + 2 * receiver) % 3,
            lambda sender, receiver: 400_001 * receiver * (sender == 0),
            lambda sender, receiver: 300_001 * (sender + 1) + receiver,
        ):
            parts = [values(rank * count + to, length(rank, to), torch.uint8) for to in ranks]
            received = transport.all_to_all_uneven(torch.cat(parts), list(map(len, parts)))
            for sender, part in zip(ranks, received, strict=True):
                want = values(sender * count + rank, length(sender, rank), torch.uint8)
                assert torch.equal(part, want)

    on_transport(count, kind, check)


@KINDS
@COUNTS
def test_every_process_gets_the_same_bits_every_time(kind, count):
    def check(transport):
        mine = torch.randn(100_003, generator=torch.Generator().manual_seed(transport.rank))
        buffer, totals = transport.allocate(len(mine), mine.dtype), []
        for finish in (lambda: buffer.start_last_sum()(), lambda: buffer.start_sum()()):
            buffer.tensor.copy_(mine)
            finish()
            totals.append(buffer.tensor.clone())
        return totals

    first, *others = (total for totals in on_transport(count, kind, check) for total in totals)
    assert all(torch.equal(first, other) for other in others)


@KINDS
@COUNTS
def test_allocated_buffers(kind, count):
    def check(transport):
        for length in LENGTHS:
            for dtype in (torch.float64, torch.bfloat16, torch.complex64):
                buffer = transport.allocate(length, dtype)
                assert torch.equal(buffer.tensor, torch.zeros(length, dtype=dtype))
                buffer.tensor.copy_(values(transport.rank, length, dtype))
                buffer.start_last_sum()()
                assert torch.equal(buffer.tensor, everyones(transport, length, dtype).sum(0))

    on_transport(count, kind, check)


@KINDS
@COUNTS
def test_background_sums_keep_their_order_among_other_calls(kind, count):
    def check(transport):
        buffers = [transport.allocate(length, torch.float64) for length in LENGTHS]
        for turn in range(6):
            for buffer in buffers:
                buffer.tensor.copy_(values(transport.rank, len(buffer.tensor)) + turn)
            time.sleep(0.01 * (turn % transport.size == transport.rank))
            waits = [buffer.start_sum() for buffer in buffers]
            transport.all_reduce(ones := torch.ones(1))
            assert ones == transport.size
            for wait, buffer in reversed(list(zip(waits, buffers, strict=True))):
                wait()
                expected = (everyones(transport, len(buffer.tensor)) + turn).sum(0)
                assert torch.equal(buffer.tensor, expected)

    on_transport(count, kind, check)


@KINDS
@pytest.mark.parametrize("in_background", [False, True])
def test_a_dead_peer_is_noticed(kind, in_background):
    def check(transport):
        buffer = transport.allocate(10, torch.float32)
        transport.all_reduce(torch.ones(1))
        if transport.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError) as caught:
            buffer.start_sum()() if in_background else buffer.start_last_sum()()
        return is_transport_error(caught.value)

    assert on_transport(2, kind, check, attempt, fresh=True, timeout=30)[0] is True


def test_a_dead_peer_is_noticed_though_its_loader_worker_lives(tmp_path):
    def check(transport):
        if transport.rank == 1:
            if os.fork() == 0:
                signal.alarm(40)
                while not (tmp_path / "noticed").exists():
                    time.sleep(0.01)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="has left"):
            transport.all_reduce(torch.ones(1))
        (tmp_path / "noticed").touch()

    assert on_transport(2, SharedMemoryTransport, check, attempt, fresh=True, timeout=30)[0] is None


@KINDS
def test_abort_wakes_a_waiting_call(kind, tmp_path):
    def check(transport):
        while transport.rank == 1 and not (tmp_path / "woken").exists():
            time.sleep(0.01)
        if transport.rank == 0:
            threading.Timer(0.1, transport.abort).start()
        with pytest.raises(RuntimeError) as caught:
            transport.all_reduce(torch.ones(1))
        (tmp_path / "woken").touch()
        return is_transport_error(caught.value)

    assert on_transport(2, kind, check, fresh=True, timeout=30) == [True, True]


def test_waiting_for_a_late_process_takes_no_processor_time():
    def check(transport):
        transport.all_reduce(torch.ones(1))
        time.sleep(0.3 * transport.rank)
        before = time.thread_time()
        transport.all_reduce(torch.ones(1))
        return time.thread_time() - before

    assert on_transport(2, SharedMemoryTransport, check)[0] < 0.05


def test_the_memory_is_private_and_nothing_is_left_after_sigkill(tmp_path):
    def check(transport):
        buffer = transport.allocate(1 << 20, torch.float32)
        maps = Path("/proc/self/maps").read_text().splitlines()
        address = buffer.tensor.data_ptr()
        for mapping in maps:
            start, end = (int(bound, 16) for bound in mapping.split()[0].split("-"))
            if start <= address < end:
                (tmp_path / f"map{transport.rank}").write_text(mapping)
        (tmp_path / "name").write_text(transport._signals._name)
        assert transport._signals._name in Path("/proc/net/unix").read_text()
        buffer.start_last_sum()()
        os.kill(os.getpid(), signal.SIGKILL)

    on_transport(2, SharedMemoryTransport, check, attempt, fresh=True)
    for rank in range(2):  # No path leads to it, so the system frees it with its last user.
        assert (tmp_path / f"map{rank}").read_text().endswith("/memfd:paceline (deleted)")
    assert (tmp_path / "name").read_text() not in Path("/proc/net/unix").read_text()


@pytest.mark.parametrize("limit", ["RLIMIT_FSIZE", "RLIMIT_AS"])
def test_gloo_takes_over_when_memory_is_short(limit):
    """The first limit stops process 0 from reserving it, and the second process 1 from mapping."""

    def check(world):
        comm, length = comm_of(world), 1 << 23
        if limit == "RLIMIT_FSIZE":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, resource.RLIM_INFINITY))
            timeout = comm.context.transport_timeout
            gloo = comm.context.open_gloo("test", comm.ranks)
            assert open_shared_memory(gloo, gloo, timeout) is None
        elif world.rank == 1:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 6 * length, resource.RLIM_INFINITY))
        buffer = comm.tensors.allocate(length, torch.float32)
        resource.setrlimit(getattr(resource, limit), (resource.RLIM_INFINITY,) * 2)
        assert buffer.tensor.untyped_storage().resizable()  # torch's own memory, not a mapping.
        buffer.tensor.fill_(world.rank + 1)
        buffer.start_last_sum()()
        assert buffer.tensor.eq(3).all()
        assert world.gather([world.rank]) == [0, 1]

    run(2, check, fresh=True, init=ON_CPU)


def test_a_named_back_end_is_used_for_everything():
    def kinds(world):
        return {type(comm_of(world).host), type(comm_of(world).tensors)}

    assert run(2, kinds, fresh=True, init={"backend": "gloo"}) == [{TorchTransport}] * 2


@COUNTS
def test_fsdps_collectives(count):
    def check(transport):
        for length in LENGTHS[1:]:
            rows = everyones(transport, length * count)
            transport.reduce_scatter(total := rows.new_empty(length), rows[transport.rank])
            assert torch.equal(total, rows.sum(0).view(count, -1)[transport.rank])
            transport.gather_shards(whole := rows.new_empty(length * count), total)
            assert torch.equal(whole, rows.sum(0))

    on_transport(count, TorchTransport, check)


def test_only_gloos_own_threads_give_way():
    def policies(world):
        comm, before = comm_of(world), set(os.listdir("/proc/self/task"))
        kept = comm.context.open_gloo(comm.child_name(), comm.ranks)
        new = set(os.listdir("/proc/self/task")) - before
        return kept.size, os.sched_getscheduler(0), {os.sched_getscheduler(int(n)) for n in new}

    assert run(2, policies, init=ON_CPU) == [(2, os.SCHED_OTHER, {os.SCHED_BATCH})] * 2


@COUNTS
def test_a_last_sum_is_right_whether_or_not_another_takes_it_along(count):
    def check(transport):
        mine, total = transport.rank + 1, sum(range(count + 1))
        halves, singles = (transport.allocate(3, one) for one in (torch.bfloat16, torch.float32))
        for length, op in [(0, "sum"), (1, "sum"), (5, "max"), (1 << 18, "sum")]:
            other = torch.full([length], mine, dtype=torch.float64)
            waits = []
            for buffer in halves, singles:
                buffer.tensor.copy_(mine * torch.arange(3))
                waits.append(buffer.start_last_sum())
            transport.all_reduce(other, op)
            for wait in waits:
                wait()
            assert other.eq(total if op == "sum" else count).all()
            assert halves.tensor.tolist() == singles.tensor.tolist() == [0, total, 2 * total]

    on_transport(count, TorchTransport, check)
