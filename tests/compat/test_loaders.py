import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from paceline import compat
from paceline.compat import Accelerator
from tests.compat.support import Stream
from tests.harness import distributed


def configured(**options):
    return Accelerator(dataloader_config=compat.DataLoaderConfiguration(**options))


def gathered(accelerator, batches, make=lambda batch: batch):
    return [accelerator.gather_for_metrics(make(batch)) for batch in accelerator.prepare(batches)]


def flat(parts):
    return [item for part in parts for item in (part.tolist() if hasattr(part, "tolist") else part)]


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("split", [False, True])
@distributed(1, 2, 3)
def test_every_process_gathers_each_sample_once(world, even, split):
    for samples in (0, 1, 5, 12, 13, 23):
        for dataset in (range(samples), Stream(range(samples))):
            for dispatch in (False, True):
                options = {"dispatch_batches": dispatch, "even_batches": even}
                accelerator = configured(split_batches=split, **options)
                found = flat(gathered(accelerator, DataLoader(dataset, 6 if split else 2)))
                assert found == list(range(samples)), (dataset, dispatch)


@distributed(2)
def test_workers_and_unbatched_loaders(world):
    accelerator = configured(dispatch_batches=False)
    for dataset in (range(5), Stream(range(5))):
        assert flat(gathered(accelerator, DataLoader(dataset, 2, num_workers=1))) == [*range(5)]
        singles = gathered(accelerator, DataLoader(dataset, None), lambda item: [item])
        assert flat(singles) == [*range(5)]
    table = DataLoader(torch.arange(5), None, sampler=BatchSampler(range(5), 2, False))
    assert flat(gathered(accelerator, table)) == [*range(5)]


@distributed(2, 3)
def test_uneven_batches_are_not_repeated_in_a_loop_that_works_alone(world):
    for dataset in (range(7), Stream(range(7))):
        batches = configured(even_batches=False).prepare(DataLoader(dataset, 1))
        assert flat(batches) == list(range(7))[world.rank :: world.size]
    for _ in batches:
        break
    world.barrier()


@distributed(2, 3)
def test_uneven_rounds_in_other_collectives(world):
    accelerator = configured(even_batches=False)
    for batch in accelerator.prepare(DataLoader(range(1, world.size + 2), 1)):
        last = accelerator.gather(batch), accelerator.reduce(batch, "mean")
    assert flat(last) == [world.size + 1] * 2


@distributed(2, 3)
def test_batches_of_varying_size(world):
    class Budgeted(BatchSampler):
        def __iter__(self):
            return iter([[0, 1, 2], [3], [4, 5, 6, 7], [8, 9], [10, 11, 12, 13, 14]])

    batches = DataLoader(range(15), batch_sampler=Budgeted(range(15), 3, False))
    assert flat(gathered(Accelerator(), batches)) == list(range(15))


@distributed(2)
def test_dispatched_batches_arrive_as_they_are(world):
    batches = [{"ids": torch.ones(2, width), "name": [f"{width}a", "b"]} for width in (3, 5, 4)]
    accelerator, names = Accelerator(), []
    for batch in accelerator.prepare(DataLoader(Stream(batches), None)):
        assert batch["name"][0] == f"{batch['ids'].shape[1]}a"
        names += accelerator.gather_for_metrics(batch["name"])
    assert names == ["3a", "b", "5a", "b", "4a", "b"]


@distributed(2)
def test_a_split_loader_is_not_split_again(world):
    sampler = DistributedSampler(range(8), world.size, world.rank, shuffle=False)
    batches = Accelerator().prepare(DataLoader(range(8), 2, sampler=sampler))
    assert flat(batches) == list(range(world.rank, 8, 2))


@pytest.mark.parametrize("seedable", [False, True])
@distributed(2)
def test_processes_with_different_seeds_share_one_shuffle(world, seedable):
    compat.set_seed(0, device_specific=True)
    accelerator = configured(use_seedable_sampler=seedable)
    batches = accelerator.prepare(DataLoader(range(21), 2, shuffle=True))
    first, second = (flat(gathered(accelerator, batches)) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second


@distributed(1, 2)
def test_skipped_batches_are_never_loaded(world):
    loaded = []

    def collate(items):
        loaded.extend(items)
        return torch.tensor(items)

    batches = Accelerator().prepare(DataLoader(range(8), 1, collate_fn=collate))
    shorter = compat.skip_first_batches(batches, 3)
    assert flat(shorter) == loaded == list(range(8))[world.rank :: world.size][3:]
    assert len(shorter) == len(loaded) == len(batches) - 3
    assert len(flat(batches)) == len(batches)


@dataclass
class Scores:
    values: torch.Tensor
    names: list


@pytest.mark.parametrize("ragged", [False, True])
@distributed(1, 2, 3)
def test_gathering_any_structure(world, ragged):
    def boxes(index):
        return torch.full((index if ragged else 3, 4), index)

    def outputs(batch):
        names = [f"n{index}" for index in batch]
        return {
            "records": [{"boxes": boxes(index)} for index in batch.tolist()],
            "tensors": [boxes(index) for index in batch.tolist()],
            "mixed": {"ids": batch, "names": names, "none": None},
            "pair": (batch, [batch.float(), batch[:, None]]),
            "array": batch.cpu().numpy(),
            "scores": Scores(batch, names),
            "tokens": batch.repeat_interleave(3),
            "repeated": batch[0].repeat(2),
            "losses": (batch[0].repeat(2),),
            "large": batch[:, None].expand(-1, 9000).bfloat16(),
        }

    parts = gathered(Accelerator(), DataLoader(range(7), 2), outputs)
    ids, names = list(range(7)), [f"n{index}" for index in range(7)]
    expected = [boxes(index).tolist() for index in ids]
    assert [one["boxes"].tolist() for one in flat(part["records"] for part in parts)] == expected
    assert [one.tolist() for one in flat(part["tensors"] for part in parts)] == expected
    assert flat(part["mixed"]["names"] for part in parts) == names
    assert flat(part["scores"].names for part in parts) == names
    assert flat(part["tokens"] for part in parts) == sorted(ids * 3)
    assert flat(part["repeated"] for part in parts) == [0, 0, 2, 2, 4, 4, 6]
    assert flat(part["losses"][0] for part in parts) == [0, 0, 2, 2, 4, 4, 6]
    assert parts[0]["mixed"]["none"] is None
    assert isinstance(parts[0]["array"], np.ndarray)
    for pick in (
        lambda part: part["mixed"]["ids"],
        lambda part: part["pair"][1][0],
        lambda part: part["array"],
        lambda part: part["scores"].values,
        lambda part: part["large"][:, -1],
    ):
        assert flat(map(pick, parts)) == ids


@distributed(2)
def test_a_loader_tells_how_much_of_a_global_batch_is_real(world):
    batches = Accelerator().prepare(DataLoader(range(7), 2))
    assert [batches.remainder for _ in batches] == [-1, 3]


@distributed(2)
def test_tensors_of_different_widths_say_how_to_gather(world):
    accelerator, mine = Accelerator(), torch.ones(1, 1 + world.rank, device=world.device)
    with pytest.raises(ValueError, match="pad_across_processes"):
        accelerator.gather(mine)
    padded = accelerator.pad_across_processes(mine, dim=1, pad_index=-1, pad_first=True)
    assert accelerator.gather(padded).tolist() == [[-1, 1], [1, 1]]


@distributed(1)
def test_loaders_that_the_script_builds_itself(world):
    def values(batches):
        return [batch.tolist() for batch in batches]

    assert values(compat.SkipDataLoader(range(5), 1, batch_size=2)) == [[2, 3], [4]]
    assert list(compat.SkipBatchSampler(DataLoader(range(5), 2).batch_sampler, 2)) == [[4]]
    shard = compat.BatchSamplerShard(DataLoader(range(5), 2).batch_sampler, 2, 1)
    batches = compat.DataLoaderShard(range(5), world.device, batch_sampler=shard)
    assert [(x.device.type, batches.end_of_dataloader) for x in batches] == [
        (world.device.type, False),
        (world.device.type, True),
    ]
    assert (values(batches), batches.total_batch_size) == ([[2, 3], [1, 2]], 4)
    stream = compat.IterableDatasetShard(Stream(range(5)), 2, num_processes=2, process_index=1)
    assert list(stream) == [2, 3, 1, 2]


@distributed(2)
def test_a_dispatcher_that_the_script_builds_itself(world):
    batches = compat.DataLoaderDispatcher(dataset=range(5), batch_size=2)
    found = [Accelerator().gather_for_metrics(batch).tolist() for batch in batches]
    assert found == [[0, 1, 2, 3], [4]]


@distributed(1)
def test_a_stateful_loader_is_one_of_torchdatas(world):
    from torchdata.stateful_dataloader import StatefulDataLoader

    ours = compat.DataLoaderShard(range(8), batch_size=2, use_stateful_dataloader=True)
    assert isinstance(ours, StatefulDataLoader) and isinstance(ours, compat.DataLoaderShard)
    assert not isinstance(compat.DataLoaderShard(range(8)), StatefulDataLoader)
    assert len(list(pickle.loads(pickle.dumps(compat.skip_first_batches(ours, 1))))) == 3
    next(iter(ours))
    (theirs := StatefulDataLoader(range(8), 2)).load_state_dict(ours.state_dict())
    assert next(iter(theirs)).tolist() == [2, 3]


@distributed(2)
def test_a_shuffle_from_the_global_generator_is_the_main_ones(world):
    class Shuffled(torch.utils.data.Sampler):
        generator = None

        def __iter__(self):
            return iter(torch.randperm(8, generator=self.generator).tolist())

    config = compat.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = Accelerator(dataloader_config=config)
    batches = accelerator.prepare(DataLoader(range(8), 2, sampler=Shuffled()))
    torch.manual_seed(world.rank)
    assert sorted(torch.cat([accelerator.gather(x) for x in batches]).tolist()) == list(range(8))
    assert len(set(world.gather([torch.rand(()).item()]))) == 2
