import dataclasses
import math
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import paceline
from paceline.group.group import comm_of, group_of
from paceline.group.subgroups import background_comm, partition
from tests.harness import distributed, run

# On one machine the calls go through shared memory, and on two through gloo.
LAYOUTS = pytest.mark.parametrize(("count", "machines"), [(1, 1), (2, 1), (3, 1), (3, 2)])


@dataclasses.dataclass
class Detection:
    boxes: torch.Tensor
    label: str


@LAYOUTS
@pytest.mark.parametrize("length", [0, 1, 7])
def test_gather_undoes_split(count, machines, length):
    def check(world):
        items = [{"id": str(i), "boxes": torch.full((i, 4), i)} for i in range(length)]
        gathered = world.gather(iter(world.split(items)))
        assert [item["id"] for item in gathered] == [item["id"] for item in items]
        assert all(
            torch.equal(a["boxes"], b["boxes"]) for a, b in zip(gathered, items, strict=True)
        )

    run(count, check, machines=machines)


@LAYOUTS
def test_gather_to_main_sends_the_others_nothing(count, machines):
    def check(world):
        host, received = comm_of(world).host, []

        def counted(*args, send=host.all_to_all_uneven):
            received.extend(parts := send(*args))
            return parts

        host.all_to_all_uneven = counted
        try:
            for length in (0, 1, 7):
                items = [torch.full((50_000 * i,), i) for i in range(length)]
                got = world.gather(iter(world.split(items)), to="main")
                torch.testing.assert_close(got, items if world.is_main else [])
        finally:
            del host.all_to_all_uneven
        assert (sum(map(len, received)) > 0) == (world.is_main and world.size > 1)
        with pytest.raises(ValueError, match="to=0: use 'all' or 'main'"):
            world.gather([1], to=0)

    run(count, check, machines=machines)


@distributed(2)
def test_ranks_that_gather_to_different_places_are_out_of_step(world):
    with pytest.raises(paceline.OutOfStepError, match=r"gather\(to='main'\)"):
        world.gather([1], to="main" if world.is_main else "all")


@LAYOUTS
def test_gather_keeps_any_value(count, machines):
    def check(world):
        big = torch.arange(600_000.0, device=world.device)
        tensors = [
            big,
            big[5:8],
            big[:6].view(2, 3).T,
            big[::2][:1],
            torch.tensor(1.5, dtype=torch.bfloat16),
            torch.tensor([True, False]),
            torch.tensor([1 + 2j]).conj(),
            torch.empty(0, 3),
            torch.eye(3).to_sparse(),
        ]
        for got in world.gather([(tensors, Detection(big[:4], "ü\n"), None)]):
            for arrived, sent in zip(got[0], tensors, strict=True):
                torch.testing.assert_close(arrived, sent.cpu(), rtol=0, atol=0)
            assert got[0][1].untyped_storage().nbytes() == 12
            assert type(got[1]) is Detection
            assert (got[1].label, got[2]) == ("ü\n", None)

    run(count, check, machines=machines)


@distributed(1, 2)
def test_gather_copies_each_item_as_it_is_consumed(world):
    def reusing():
        item = [torch.zeros(1)]
        for _ in range(2):
            item[0] += 1
            yield item

    assert [item[0].item() for item in world.gather(reusing())] == sorted([1, 2] * world.size)


@distributed(1, 2)
def test_gather_refuses_what_it_would_misread(world):
    for bare in (torch.ones(2), "text", {"a": 1}, 3, np.ones(2)):
        with pytest.raises(TypeError, match=r"gather\(\[value\]\)"):
            world.gather(bare)
    with pytest.raises(ValueError, match=r"requires grad.*detach"):
        world.gather([{"x": torch.ones(2, requires_grad=True)}])
    with pytest.raises(TypeError, match="cannot be sent"):
        world.gather([lambda: 1])


@LAYOUTS
def test_reduce(count, machines):
    def check(world):
        rank, ranks = world.rank, range(world.size)
        assert world.reduce(2**70 + rank) == sum(2**70 + r for r in ranks)
        assert world.reduce(rank, "mean") == (world.size - 1) / 2
        assert (world.reduce(rank, "min"), world.reduce(rank, "max")) == (0, world.size - 1)
        assert math.isnan(world.reduce(math.nan if rank == ranks[-1] else 1.0, "max"))
        mine = torch.arange(300_000, device=world.device).view(3, -1).T + rank
        assert torch.equal(world.reduce(mine, "max"), mine - rank + ranks[-1])
        assert torch.equal(world.reduce(mine), (mine - rank) * world.size + sum(ranks))
        assert mine[0, 0] == rank
        assert world.reduce(torch.tensor([True, rank == 0])).tolist() == [world.size, 1]
        assert world.reduce(np.array([1.0, rank])).tolist() == [world.size, sum(ranks)]
        assert world.reduce(torch.tensor(1.5) if world.is_main else 0) == 1.5
        with pytest.raises(ValueError, match="'median'"):
            world.reduce(1, "median")

    run(count, check, machines=machines)


@LAYOUTS
def test_broadcast(count, machines):
    def check(world):
        sent = {"name": "run", "weights": torch.arange(400_000.0, device=world.device)}
        got = world.broadcast(sent if world.is_main else None)
        assert got["name"] == "run"
        assert torch.equal(got["weights"], sent["weights"])

    run(count, check, machines=machines)


@distributed(3)
def test_main_first(world, tmp_path):
    with world.main_first():
        if world.is_main:
            time.sleep(0.1)
            (tmp_path / "download").write_text("whole")
        assert (tmp_path / "download").read_text() == "whole"


@distributed(3, machines=2)
def test_node_and_alone_are_groups(world):
    assert world.node.gather([world.rank]) == ([0, 1] if world.rank < 2 else [2])
    assert world.local_rank == world.node.rank == world.rank % 2
    assert (world.alone.rank, world.alone.size, world.alone.is_main) == (0, 1, True)
    for group in (world, world.node, world.alone):
        ones = torch.ones(1)
        dist.all_reduce(ones, group=group.process_group)
        assert ones == group.size


@distributed(4, machines=2)
def test_a_partition_across_machines(world):
    part = group_of(partition(comm_of(world), [[0, 1, 2], [3]]))
    assert part.gather([world.rank]) == ([0, 1, 2] if world.rank < 3 else [3])
    assert part.node.gather([world.rank]) == ([0, 1] if world.rank < 2 else [world.rank])
    assert group_of(background_comm(comm_of(part))).reduce(1) == part.size


@distributed(1, 2)
def test_init_again(world):
    assert world.launched
    assert paceline.init() is world
    assert paceline.init(device=world.device, timeout=600) is world
    for conflict in ({"timeout": 5}, {"backend": "mpi"}, {"device": "meta"}):
        with pytest.raises(ValueError, match=f"{next(iter(conflict))}=.*already"):
            paceline.init(**conflict)


@distributed(3)
def test_seed_is_the_same_everywhere(world):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1, device=world.device).item()

    drawn = paceline.seed(world)
    first = draws()
    assert world.gather([(drawn, first)]) == [(drawn, first)] * 3
    assert paceline.seed(world, drawn) == drawn
    assert draws() == first
    assert paceline.seed(world, 2**64 - 1) == 2**64 - 1
    with pytest.raises(ValueError, match="seed=-1"):
        paceline.seed(world, -1)
