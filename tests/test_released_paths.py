"""What the first release pickled, or saved by a class's name, opens wherever that class now is.

The files in tests/released were written by `python -m tests.test_released_paths` on commit
8f939b7, apart from names.txt, which lists where its public names were defined. Never write them
again.
"""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import paceline
from paceline import compat, metrics
from tests.harness import distributed, run
from tests.reference import Tagger, assert_same, seeded

FOLDER = Path(__file__).with_name("released")
STRATEGIES = [
    paceline.DDP(bucket_mb=1),
    paceline.FSDP(units="Block"),
    paceline.DeepSpeed({"zero_optimization": {"stage": 2}}),
    paceline.Megatron(),
]
SUBPACKAGES = {
    "checkpoint": "Checkpoints",
    "data": "Step Steps shard",
    "data.one_pass": "shard",
    "engine": "Engine Loss Result Update count_samples",
    "engine.strategies": "DDP FSDP DeepSpeed Megatron Strategy",
    "engine.strategies.ddp": "DDP",
    "engine.strategies.deepspeed": "DeepSpeed",
    "engine.strategies.fsdp": "FSDP",
    "engine.strategies.megatron": "Megatron",
    "group": "Group OutOfStepError PerProcess init seed",
    "group.grid": "Grid",
    "launching": "Stop launch",
    "runner": "Runner",
}


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(8))


class Kept:
    def __init__(self, values=None):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("module", SUBPACKAGES)
def test_public_names_import_from_their_subpackages(module):
    for name in SUBPACKAGES[module].split():
        found = getattr(importlib.import_module(f"paceline.{module}"), name)
        assert found is getattr(paceline, name)


def test_every_released_function_and_class_is_found_by_its_pickled_name():
    for line in (FOLDER / "names.txt").read_text().splitlines():
        module, name = line.split()
        assert getattr(importlib.import_module(module), name).__name__ == name


def test_a_pickle_opens_before_paceline_is_imported():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['strategies'][0].bucket_mb)"
    data = (FOLDER / "native.pickle").read_bytes()
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, timeout=60)
    assert done.stdout.strip() == b"1", done.stderr


def test_pickled_values():
    found = stored("native")
    assert found["strategies"] == STRATEGIES
    assert found["loss"] == paceline.Loss(torch.ones(()), 2)
    assert found["own"] == paceline.PerProcess(3)
    assert (found["step"].index, len(found["step"].batches)) == (0, 1)
    assert (found["result"].weight, found["update"].skipped) == (4, False)
    assert isinstance(found["error"], paceline.OutOfStepError)
    assert isinstance(found["mean"], metrics.Mean)
    tokens = torch.arange(6).view(2, 3)
    assert_same(found["recomputed"](tokens), seeded(Tagger)(tokens), 0)


@distributed(2)
def test_a_pickled_share_of_an_optimizer_loads(world):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    paceline.Engine(world, model, optimizer, strategy=paceline.DDP(shard_optimizer=True))
    if world.is_main:
        optimizer.load_state_dict(saved := stored("native")["optimizer"])
        share = saved["state"][0]["exp_avg"]
        assert_same(optimizer.state[model.weight]["exp_avg"], share.values, 0)
        assert share.values.any()


@distributed(2, fresh=True)
def test_pickled_prepared_objects(world):
    found = stored("compat")
    assert found["kind"] is compat.DistributedType.MULTI_CPU
    assert found["fsdp"].fsdp_version == 2
    assert found["deepspeed"].get_value("zero_optimization.stage") == 3
    assert isinstance(found["dummy"], compat.DummyOptim)
    assert found["model"](torch.ones(2)).shape == (2,)
    assert isinstance(found["scheduler"].optimizers[0], compat.AcceleratedOptimizer)
    for loader in found["loaders"]:
        assert sorted(torch.cat(list(loader)).tolist()) == [0, 1, 4, 5]


@distributed(1)
def test_a_checkpoint_that_names_our_classes(world):
    kind, kept = compat.DistributedType.FSDP, Kept()
    unmatched = stored("native")["unmatched"]
    assert paceline.Checkpoints(world, FOLDER / "checkpoints", {"kept": kept}).load() == 0
    assert kept.values == {"kind": kind, "unmatched": unmatched}
    assert type(kept.values["unmatched"]) is type(unmatched)


def write(world, scratch):

    model, recomputed = nn.Linear(8, 8), seeded(Tagger)
    optimizer = torch.optim.Adam(model.parameters())
    engine = paceline.Engine(world, model, optimizer, strategy=paceline.DDP(shard_optimizer=True))
    paceline.Engine(world.alone, recomputed, strategy=paceline.FSDP(activation_checkpointing=True))
    (step,) = paceline.Steps(world, [torch.ones(2, 8)] * 2, batches_per_step=2)
    native = {
        "strategies": STRATEGIES,
        "loss": paceline.Loss(torch.ones(()), 2),
        "own": paceline.PerProcess(3),
        "step": step,
        "result": engine.backward(lambda batch: model(batch).mean(), step),
        "update": engine.step(),
        "error": paceline.OutOfStepError("late"),
        "mean": metrics.Mean(),
        "recomputed": recomputed,
        "optimizer": optimizer.state_dict(),
        "unmatched": engine.load_weights(scratch, strict=False),
    }
    accelerator, model = compat.Accelerator(cpu=True), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    model, _, scheduler = accelerator.prepare(model, optimizer, scheduler)
    prepared = {
        "kind": accelerator.distributed_type,
        "fsdp": compat.FullyShardedDataParallelPlugin(fsdp_version=2),
        "deepspeed": compat.DeepSpeedPlugin(zero_stage=3),
        "dummy": compat.DummyOptim([]),
        "model": model,
        "scheduler": scheduler,
        "loaders": [
            compat.prepare_data_loader(DataLoader(data, 2), dispatch_batches=False)
            for data in (range(8), Numbers())
        ],
    }
    if world.is_main:
        for name, values in {"native": native, "compat": prepared}.items():
            with open(FOLDER / f"{name}.pickle", "xb") as file:
                pickle.dump(values, file)
        kept = Kept({"kind": compat.DistributedType.FSDP, "unmatched": native["unmatched"]})
        saving = paceline.Checkpoints(world.alone, FOLDER / "checkpoints", {"kept": kept})
        saving.save(0)
        saving.wait()


if __name__ == "__main__":
    FOLDER.mkdir()
    save_file({"bias": torch.ones(8)}, weights := FOLDER / "model.safetensors")
    run(2, write, weights)
    weights.unlink()
