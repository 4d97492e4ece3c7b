import dataclasses
import itertools
import random
from collections import UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline
from paceline.tensors.device import to_device
from tests.data.loaders import Counted, Noisy, Rows, WhoLoaded, mark_dataset, plain
from tests.harness import distributed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def gathered(group, loader, **options):
    return [plain(batch) for batch in group.gather(paceline.shard(group, loader, **options))]


@distributed(1, 2, 3)
def test_each_sample_comes_once_and_in_order(world):
    batches = paceline.shard(world, DataLoader(range(10), 2))
    outputs = world.gather([{"id": index} for index in batch.tolist()] for batch in batches)
    assert list(itertools.chain(*outputs)) == [{"id": index} for index in range(10)]


@distributed(2, 3)
def test_batches_of_varying_size_stay_whole(world):
    sampler = [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9], [10, 11, 12, 13, 14]]
    dataset = Counted(15)
    assert gathered(world, DataLoader(dataset, batch_sampler=sampler)) == sampler
    assert dataset.loaded == list(itertools.chain(*world.split(sampler)))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__() if batch[0] != 2)


class Configured(DataLoader):
    def __init__(self, length):
        super().__init__(Counted(length), 2, collate_fn=lambda rows: [-row for row in rows])


class InBulk(Counted):
    def __getitems__(self, indices):
        return [100 + index for index in indices]


def refilled_batches():
    class Refilling:
        def __iter__(self):
            batch = []
            for start in (0, 2, 4):
                batch[:] = [start, start + 1]
                yield batch

    return DataLoader(Counted(6), batch_sampler=Refilling())


LOADERS = {
    "no batching": lambda: DataLoader(range(5), None),
    "drop_last": lambda: DataLoader(range(7), 2, drop_last=True),
    "a sampler": lambda: DataLoader(range(7), 2, sampler=[6, 6, 0, 3, 1]),
    "a subclass that changes batches": lambda: Doubling(range(9), 2),
    "a subclass with its own arguments": lambda: Configured(7),
    "__getitems__": lambda: DataLoader(InBulk(5), 2),
    "one list filled again": refilled_batches,
    "a stream": lambda: DataLoader(Rows(range(7)), 2),
    "a list": lambda: ["a", "b", "c"],
    "a generator": lambda: (number for number in range(5)),
    "nothing": list,
}


@pytest.mark.parametrize("reading", ["all", "main"])
@pytest.mark.parametrize("kind", LOADERS)
@distributed(3)
def test_any_loader_gives_what_it_gives_alone(world, kind, reading):
    want = [plain(batch) for batch in LOADERS[kind]()]
    assert gathered(world, LOADERS[kind](), reading=reading) == want


@pytest.mark.parametrize("sampler", [None, [3, -1, 0], torch.tensor([2, 1, 1])], ids=str)
@distributed(2)
def test_tensor_datasets(world, sampler):
    dataset = TensorDataset(torch.arange(15.0).view(5, 3), torch.arange(5))
    loader = DataLoader(dataset, 2, sampler=sampler)
    torch.testing.assert_close(world.gather(paceline.shard(world, loader)), list(loader))


@distributed(2)
def test_the_main_process_sends_batches_unchanged(world):
    batches = [{"x": torch.ones(2, n), "name": f"width {n}"} for n in (3, 5)]
    (mine,) = paceline.shard(world, iter(batches) if world.is_main else None, reading="main")
    assert mine["name"] == batches[world.rank]["name"]
    assert torch.equal(mine["x"].cpu(), batches[world.rank]["x"])


@distributed(2)
def test_a_split_loader_is_not_split_again(world):
    loader = DataLoader(range(8), 2, sampler=DistributedSampler(range(8), shuffle=False))
    assert gathered(world, loader) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    with pytest.raises(ValueError, match="already split"):
        paceline.shard(world, loader, reading="main")
    if world.is_main:
        with pytest.warns(UserWarning, match="repeats 1 of 7"):
            paceline.shard(world, DataLoader(range(7), sampler=DistributedSampler(range(7))))
    else:
        paceline.shard(world, DataLoader(range(7), sampler=DistributedSampler(range(7))))


@distributed(3)
def test_a_loader_split_too_few_ways_is_refused(world):
    sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
    with pytest.raises(ValueError, match="2 ways, but there are 3"):
        paceline.shard(world, DataLoader(range(8), sampler=sampler))


@distributed(2)
def test_loaders_that_differ_between_processes_are_refused(world):
    with pytest.raises(ValueError, match=r"5 on process 0 but 6 on process 1.*reading='own'"):
        paceline.shard(world, DataLoader(range(5 + world.rank)))
    order = random.Random(world.rank).sample(range(20), 20)
    with pytest.raises(ValueError, match="other batches on process 1"):
        list(paceline.shard(world, DataLoader(range(20), sampler=order)))


@distributed(2)
def test_draws_follow_position_with_any_workers(world):
    def draws(group, workers, epoch=0):
        loader = DataLoader(Noisy(), 2, shuffle=True, num_workers=workers)
        return gathered(group, loader, epoch=epoch)

    paceline.seed(world, 3)
    want = draws(world.alone, 0)
    assert draws(world, 0) == draws(world, 2) == want != draws(world, 0, epoch=1)
    assert len({value for batch in want for row in batch for value in row[2:]}) == 30


@distributed(1)
def test_the_loader_and_the_generators_are_left_as_they_were(world):
    def draws():
        return torch.rand(()).item(), np.random.randn(), random.gauss(0, 1)

    paceline.seed(world, 1)
    want = [draws() for _ in range(6)]
    generator = torch.Generator().manual_seed(5)
    loader = DataLoader(Noisy(), 2, shuffle=True, generator=generator)
    before = dict(vars(loader)), generator.get_state().tolist()
    paceline.seed(world, 1)
    assert [draws() for _ in paceline.shard(world, loader)] + [draws()] == want
    assert (vars(loader), generator.get_state().tolist()) == before


@distributed(2)
def test_persistent_workers_persist_and_are_set_up(world):
    loader = DataLoader(
        WhoLoaded(), None, num_workers=2, persistent_workers=True, worker_init_fn=mark_dataset
    )
    first = list(paceline.shard(world, loader))
    assert [mark for _, mark in first] == [0, 1, 0, 1]
    for number, batch in enumerate(paceline.shard(world, loader)):
        assert batch == first[number]
        if number == 0:  # A second loop over the loader must not take over the first one's workers.
            assert len(list(paceline.shard(world, loader))) == 4
    assert number == 3


@distributed(2)
def test_a_gather_inside_the_loop_says_to_gather_after_it(world):
    with pytest.raises(paceline.OutOfStepError, match="gather once, after the loop"):
        for batch in paceline.shard(world, range(3)):
            world.gather([batch])
        world.gather([])


@pytest.mark.parametrize(
    ("loader", "options", "error", "words"),
    [
        (5, {}, TypeError, "is a int"),
        ({"x": 1}, {}, TypeError, "is a dict"),
        ([1], {"reading": "each"}, ValueError, "reading='each': use 'all'"),
        ([1], {"epoch": -1}, ValueError, "epoch=-1"),
        (DataLoader(Rows([1]), num_workers=2, in_order=False), {}, ValueError, "in_order=False"),
    ],
)
@distributed(1)
def test_bad_input(world, loader, options, error, words):
    with pytest.raises(error, match=words):
        paceline.shard(world, loader, **options)


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    tensor: torch.Tensor
    name: str = "kept"


def test_batches_reach_the_device_with_their_types():
    one = torch.ones(2)
    batch = {
        "pair": Pair(one, [one, "text"]),
        "record": Record(one),
        "user": UserDict(a=one),
        "default": defaultdict(list, a=one),
        "fixed": MappingProxyType({"a": one}),
        "space": SimpleNamespace(a=(one,)),
        "packed": pack_sequence([one]),
    }
    moved = to_device(batch, torch.device("meta"))
    assert {key: type(part) for key, part in moved.items()} == {
        key: type(part) for key, part in batch.items()
    }
    tensors = [moved["pair"].first, moved["pair"].second[0], moved["record"].tensor]
    tensors += [moved[key]["a"] for key in ("user", "default", "fixed")]
    assert all(tensor.is_meta for tensor in [*tensors, moved["space"].a[0], moved["packed"].data])
    assert moved["packed"].batch_sizes.is_cpu
    assert (moved["pair"].second[1], moved["record"].name) == ("text", "kept")
    assert batch["user"]["a"] is batch["record"].tensor is one


class Views(list):
    def __init__(self, first, second):
        super().__init__([first, second])
        self.name = "kept"


class OnOneDevice(Mapping):
    """As a TensorDict, which casts whatever is put in it."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getitem__(self, key):
        return {"x": self.tensor}[key]

    def __iter__(self):
        return iter("x")

    def __len__(self):
        return 1

    def to(self, device):
        return OnOneDevice(self.tensor.to(device))


def test_containers_with_constructors_of_their_own_reach_the_device():
    one = torch.ones(2)
    batch = Views(one, one), OnOneDevice(one), torch.nn.Linear
    views, mapping, kind = to_device(batch, torch.device("meta"))
    assert (type(views), views.name, kind) == (Views, "kept", torch.nn.Linear)
    assert views[1].is_meta and mapping["x"].is_meta and batch[0][1] is one
