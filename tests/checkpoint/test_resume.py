"""A run with an Engine and Steps, stopped and resumed, is the unbroken run."""

import random

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import paceline
from paceline.cli.export import main
from tests.checkpoint.states import Tied, assert_same, load, save
from tests.harness import distributed, run

pytestmark = pytest.mark.filterwarnings("ignore:batches_per_step")


class Noisy(Dataset):
    def __init__(self, length=36):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return (index + random.randrange(2) + torch.randint(2, ()).item()) % 7, index % 7


def session(world, folder, strategy, stop=None, **settings):
    """Resume, train until step `stop` and save. The main process returns the weights."""
    paceline.seed(world, 99 if folder.exists() else 7)
    model = nn.Sequential(Tied(), nn.Dropout(0.3))
    model = model if "precision" in settings else model.double()
    loader = DataLoader(Noisy(), 2, shuffle=True)
    steps = paceline.Steps(world, loader, batches_per_step=3, epochs=3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
    engine = paceline.Engine(
        world, model, optimizer, scheduler, strategy=getattr(paceline, strategy)(), **settings
    )
    checkpoints = paceline.Checkpoints(world, folder, {"engine": engine, "steps": steps})
    checkpoints.load()
    assert model[0].head.weight is model[0].embed.weight
    for step in steps:
        engine.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), step)
        engine.step()
        if step.index == stop:
            checkpoints.save(step.index)
            checkpoints.wait()
            break
    return engine.weights()


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("DDP", {}), ("FSDP", {}), ("DDP", {"precision": "fp16"})],
    ids=["DDP", "FSDP", "fp16"],
)
@distributed(2, 3)
def test_restarted_twice_in_a_shuffled_second_epoch(world, tmp_path, strategy, settings):
    unbroken = session(world, tmp_path / "unbroken", strategy, **settings)
    for stop in (6, 8, None):
        resumed = session(world, tmp_path / "broken", strategy, stop, **settings)
    assert_same(resumed, unbroken)


def test_processes_and_strategy_change_at_each_restart(tmp_path):
    [unbroken] = run(1, session, tmp_path / "unbroken", "DDP")
    for processes, strategy, stop in [
        (2, "FSDP", 2),
        (3, "DDP", 5),
        (1, "FSDP", 9),
        (3, "FSDP", None),
    ]:
        resumed = run(processes, session, tmp_path / "broken", strategy, stop)[0]
    torch.testing.assert_close(resumed, unbroken, atol=1e-10, rtol=0)


@distributed(2)
def test_weights_alone_and_their_export(world, tmp_path):
    trained = session(world, tmp_path / "run", "FSDP", 2)
    engine = paceline.Engine(world, nn.Sequential(Tied(), nn.Dropout()).double())
    assert load(world, tmp_path / "run", engine=engine) == (2, [])
    assert_same(engine.weights(), trained)
    if world.is_main:
        assert main([str(tmp_path / "run"), str(tmp_path)]) == 0
        exported = load_file(tmp_path / "model.safetensors")
        torch.testing.assert_close(exported, trained, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("length", "per_step", "width", "words"),
    [
        (30, 2, 5, "saved 36, now 30"),
        (36, 4, 5, "saved 2, now 4"),
        (36, 2, 6, r"\(7, 5\).*\(7, 6\)"),
    ],
)
def test_other_data_or_another_model_is_refused(alone, tmp_path, length, per_step, width, words):
    def build(length, per_step, width):
        steps = paceline.Steps(alone, DataLoader(Noisy(length), 2), batches_per_step=per_step)
        return {"engine": paceline.Engine(alone, Tied(width)), "steps": steps}

    next(iter((old := build(36, 2, 5))["steps"]))
    save(alone, tmp_path, **old)
    new = build(length, per_step, width)
    before = new["engine"].weights(), new["steps"].state_dict()
    with pytest.raises(ValueError, match=f"(?s)does not fit this run.*{words}"):
        load(alone, tmp_path, **new)
    assert_same((new["engine"].weights(), new["steps"].state_dict()), before)


@distributed(2)
def test_a_stream_with_a_shuffle_buffer_gives_the_same_remaining_rows(world, tmp_path):
    class Buffered(IterableDataset):
        def __iter__(self):
            buffer = []
            for row in range(40):
                buffer.append(row)
                if len(buffer) == 8:
                    yield buffer.pop(random.randrange(8))
            yield from buffer

    def build(seed):
        return paceline.Steps(world, DataLoader(Buffered(), 2), batches_per_step=2, seed=seed)

    rows = []
    for step in (steps := build(1)):
        rows.append([batch.tolist() for batch in step.batches])
        if step.index == 2:
            save(world, tmp_path, steps=steps)
    load(world, tmp_path, steps=(steps := build(2)))
    assert [[batch.tolist() for batch in step.batches] for step in steps] == rows[3:]


def test_resuming_at_batch_a_million_loads_no_earlier_one(alone, tmp_path):
    def build(data):
        return paceline.Steps(alone, DataLoader(data, 1), batches_per_step=1)

    # Stepping there would take a minute, so the position is set in the state.
    state = (far := build(Noisy(1_000_002))).state_dict()
    place = state["place"] | {"taken": 1_000_000}
    far.load_state_dict(state | {"index": 1_000_000, "inside_epoch": True, "place": place})
    save(alone, tmp_path, steps=far)
    load(alone, tmp_path, steps=(steps := build(data := Noisy(1_000_002))))
    assert [step.index for step in steps] == [1_000_000, 1_000_001]
    assert data.loaded == [1_000_000, 1_000_001]
