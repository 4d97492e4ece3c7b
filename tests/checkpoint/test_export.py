"""`paceline export`, and the checkpoint of format 1 that every later version must open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from paceline.checkpoint.format import regions
from paceline.checkpoint.format.weight_files import parse_size
from paceline.cli.export import main
from tests.checkpoint.states import Holder, Tied, assert_same, load, save, training_state, whole
from tests.harness import run

FORMAT_1 = Path(__file__).parent / "format-1"


def export(*arguments):
    return main([str(argument) for argument in arguments])


def assert_weights(found, expected):
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def saving(world):
        state = training_state(world, 1, sharded=True, updates=1)
        save(world, folder, 4, **state)
        return whole(state)["model"]

    folder = tmp_path_factory.mktemp("run")
    return folder, run(3, saving)[0]


def test_one_file_loads_strictly(saved, tmp_path, monkeypatch):
    folder, weights = saved
    monkeypatch.setattr(regions, "CHUNK_BYTES", 24)
    assert export(folder, tmp_path / "out") == 0
    assert export(folder / "step-00000004", tmp_path / "one.safetensors") == 0
    for path in (tmp_path / "out/model.safetensors", tmp_path / "one.safetensors"):
        (model := Tied().double()).load_state_dict(load_file(path))
        assert_weights(model.state_dict(), weights)


def test_several_files_have_an_index_and_replace_earlier_ones(saved, tmp_path, capsys):
    folder, weights = saved
    (tmp_path / "config.json").write_text("{}")
    assert export(folder, tmp_path) == 0
    assert export(folder, tmp_path) == 1
    assert "Pass --overwrite" in capsys.readouterr().err
    assert export(folder, tmp_path, "--overwrite", "--max-shard-size=100", "--dtype=bfloat16") == 0
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    found = {key: load_file(tmp_path / file)[key] for key, file in index["weight_map"].items()}
    halved = {k: v.bfloat16() if v.is_floating_point() else v for k, v in weights.items()}
    assert_weights(found, halved)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["config.json", *shards, "model.safetensors.index.json"]


def test_one_of_several_models_must_be_named(alone, tmp_path, capsys):
    student, teacher = nn.Linear(2, 2), nn.Linear(2, 3)
    engine = Holder({"model": student.state_dict(), "optimizers": []})
    save(alone, tmp_path / "run", engine=engine, teacher=teacher, steps=Holder({"index": 1}))
    assert export(tmp_path / "run", tmp_path) == 1
    assert "Choose one of 'engine', 'teacher' with --name" in capsys.readouterr().err
    assert export(tmp_path / "run", tmp_path, "--name", "steps") == 1
    assert export(tmp_path / "run", tmp_path, "--name", "engine") == 0
    assert_weights(load_file(tmp_path / "model.safetensors"), student.state_dict())


def test_nothing_is_written_from_a_bad_checkpoint(saved, tmp_path, capsys):
    damaged = shutil.copytree(saved[0] / "step-00000004", tmp_path / "best")
    (damaged / "tensors-00002.safetensors").unlink()
    for source, words in [
        (damaged, "tensors-00002.safetensors cannot be read"),
        (damaged / "state.json", "is neither a checkpoint"),
        (tmp_path, "is neither a checkpoint"),
        (tmp_path / "missing", "does not exist"),
    ]:
        assert export(source, tmp_path / "out") == 1
        assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_sizes():
    sizes = [7, "7", "2KB", "2 kib", "1.1GB", "500M"]
    assert list(map(parse_size, sizes)) == [7, 7, 2000, 2048, 1_100_000_000, 500_000_000]
    for size in (0, "-1", "big", "", "1,5GB"):
        with pytest.raises(ValueError, match="is not a size"):
            parse_size(size)


def test_format_1_still_opens(alone, tmp_path):
    """Two processes wrote it, with the weights sharded. It is never to be written again."""
    model = nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    notes = Holder()
    assert load(alone, FORMAT_1, model=model, optimizer=optimizer, notes=notes) == (7, [])
    weights = {"weight": torch.arange(6.0).view(3, 2) - 0.5, "bias": torch.full((3,), -0.5)}
    assert_weights(model.state_dict(), weights)
    assert_same(optimizer.state[model.weight]["momentum_buffer"], torch.ones(3, 2))
    assert optimizer.param_groups[0]["momentum"] == 0.9
    assert_same(notes.state.pop("own").saved, (torch.tensor(0), torch.tensor(1)))
    assert_same(notes.state, {1: (float("inf"), b"a"), "numpy": [np.int8(3), np.arange(2.0)]})
    assert torch.initial_seed() == 100
    assert export(FORMAT_1, tmp_path) == 0
    assert_weights(load_file(tmp_path / "model.safetensors"), weights)


def test_the_folder_above_a_run_s_is_pointed_down(alone, tmp_path, capsys):
    save(alone, tmp_path / "checkpoints", model=Tied())
    assert export(tmp_path, tmp_path / "out") == 1
    assert f"Give one of '{tmp_path / 'checkpoints'}'" in capsys.readouterr().err
