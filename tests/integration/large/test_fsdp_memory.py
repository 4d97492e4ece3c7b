"""No process holds the whole of a model that is loaded sharded."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.fsdp_memory import Rise, megabytes, stack, stepper
from paceline import Checkpoints
from tests.harness import run

WIDTH, BLOCKS = 512, 18


def load_sharded(world, folder):
    def on_meta(width, blocks):
        with torch.device("meta"):
            model = stack(width, blocks)
        return model, stepper(world, model, width, sync_each_batch=True, batches=1)[0]

    on_meta(8, 2)  # For its imports.
    rise = Rise()
    model, engine = on_meta(WIDTH, BLOCKS)
    engine.load_weights(folder)
    peaks = [rise.peak()]
    saving = Checkpoints(world, folder / "run", {"engine": engine})
    saving.save(0)
    saving.wait()
    rise = Rise()
    model, engine = on_meta(WIDTH, BLOCKS)
    Checkpoints(world, folder / "run", {"engine": engine}).load()
    peaks.append(rise.peak())
    return peaks, sum(float(p.detach().to_local().double().sum()) for p in model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_process_peaks_near_its_shard_plus_one_tensor(tmp_path):
    weights = stack(WIDTH, BLOCKS).state_dict()
    size, largest = megabytes(weights.values()), megabytes([weights["0.up.weight"]])
    assert size > 150
    save_file(weights, tmp_path / "model.safetensors")
    found = run(3, load_sharded, tmp_path, fresh=True, init={"device": "cpu"})
    for peaks, _ in found:
        assert all(0.9 * size / 3 < peak < 1.15 * (size / 3 + largest) for peak in peaks), peaks
    total = sum(float(tensor.double().sum()) for tensor in weights.values())
    assert sum(part for _, part in found) == pytest.approx(total, abs=1e-6)
