"""`Shards` over Hugging Face streams and WebDataset, from local files."""

import itertools
import json

import pytest
import torch
from torch.utils.data import DataLoader

import paceline
from tests.data.loaders import whole_steps
from tests.harness import distributed, run

LENGTHS = (13, 2, 9, 4, 16)


def ids(index):
    return range(100 * index, 100 * index + LENGTHS[index])


def in_parts(open_shard, folder, parts, count=None):
    """Two epochs, restarted on each number of processes for so many steps."""

    def part(world, length):
        shards = paceline.Shards(open_shard, count or len(LENGTHS))
        steps = paceline.Steps(world, shards, batches_per_step=6, epochs=2, seed=0)
        checkpoints = paceline.Checkpoints(world, folder, {"steps": steps})
        checkpoints.load()
        found = whole_steps(world, itertools.islice(steps, length))
        checkpoints.save(steps.state_dict()["index"])
        checkpoints.wait()
        return found

    return [step for processes, length in parts for step in run(processes, part, length)[0]]


def plain_steps(open_shard, count=None):
    def read(world):
        shards, steps = paceline.Shards(open_shard, count or len(LENGTHS)), []
        for epoch in range(2):
            shards.set_epoch(epoch)
            batches = list(shards)
            steps += [batches[start : start + 6] for start in range(0, len(batches), 6)]
        return steps

    return run(1, read)[0]


def json_stream(folder):
    from datasets import config, load_dataset

    config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it would report to the hub.
    files = sorted(map(str, folder.glob("*.jsonl")))
    cache = str(folder / "cache")
    return load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=cache)


@pytest.fixture
def json_files(tmp_path):
    for index in range(len(LENGTHS)):
        lines = (json.dumps({"id": row}) + "\n" for row in ids(index))
        (tmp_path / f"{index}.jsonl").write_text("".join(lines))
    return tmp_path


def test_hugging_face_shards_resume_by_their_state(json_files):
    log = json_files / "log"

    def tokenize(row):
        with log.open("a") as file:
            print(row["id"], file=file)
        return row

    def open_shard(index):
        return json_stream(json_files).shard(len(LENGTHS), index).map(tokenize).batch(2)

    want = plain_steps(open_shard)
    once = len(log.read_text().split())
    assert once == 2 * sum(LENGTHS)
    log.unlink()
    assert in_parts(open_shard, json_files / "run", [(2, 3), (3, 3), (1, 99)]) == want
    # At each of two restarts, the shards still open had read one batch ahead.
    assert once < len(log.read_text().split()) <= once + 2 * 3 * 2


@pytest.mark.parametrize("kind", ["shuffled", "workers"])
def test_hugging_face_shards_with_buffers_and_workers(json_files, kind):
    def open_shard(index):
        from torchdata.stateful_dataloader import StatefulDataLoader

        stream = json_stream(json_files).shard(2, index)
        if kind == "shuffled":
            return stream.shuffle(seed=0, buffer_size=4).batch(2)
        return StatefulDataLoader(stream, 2, num_workers=2, collate_fn=list)

    want = plain_steps(open_shard, 2)
    assert (want[: len(want) // 2] != want[len(want) // 2 :]) == (kind == "shuffled")
    assert in_parts(open_shard, json_files / "run", [(2, 2), (3, 99)], 2) == want


@pytest.fixture
def tars(tmp_path):
    import webdataset

    paths = [str(tmp_path / f"{index}.tar") for index in range(len(LENGTHS))]
    for index, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for row in ids(index):
                writer.write({"__key__": str(row), "txt": "text"})
    return paths


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset_shards_with_augmentation(tars, workers, tmp_path):
    def open_shard(index):
        import webdataset

        options = {"nodesplitter": None, "shardshuffle": False, "empty_check": False}
        dataset = webdataset.WebDataset(tars[index::2], **options).shuffle(4, seed=index)
        rows = dataset.map(lambda sample: (int(sample["__key__"]), torch.rand(()).item()))
        return DataLoader(rows, 2, num_workers=workers, collate_fn=list)

    def without_draws(steps):
        return [[[row for row, _ in batch] for batch in step] for step in steps]

    want = in_parts(open_shard, tmp_path / "whole", [(1, 99)], 2)
    assert without_draws(want) == without_draws(plain_steps(open_shard, 2))
    assert in_parts(open_shard, tmp_path / "parts", [(3, 2), (2, 99)], 2) == want


@distributed(1, 2)
def test_a_webdataset_that_looks_at_the_ranks_is_refused(world, tars):
    import webdataset

    for options in {}, {"nodesplitter": webdataset.split_by_node}:

        def open_shard(index, options=options):
            return webdataset.WebDataset(tars[index], shardshuffle=False, **options)

        with pytest.raises(ValueError, match="Build it with nodesplitter=None"):
            list(paceline.shard(world, paceline.Shards(open_shard, 2)))
