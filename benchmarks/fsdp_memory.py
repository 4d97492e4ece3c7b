"""How much memory each FSDP process holds, against its share of the training state.

    python benchmarks/fsdp_memory.py [--processes 2 4] [--width 512] [--blocks 32]

A float32 stack of like blocks is built on the meta device, loaded from safetensors, and trained
with AdamW for three steps of two batches a process, with `sync_each_batch=True`. Memory is how far
a process's resident size rose above where it stood before the model was built (Linux only).
`ratio` is the largest peak, less one unit's weights and the activations, over the share of weights,
gradients and optimizer state. The last line is JSON.
"""

import argparse
import ctypes
import json
import os
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import paceline

ROWS = 16
_MMAP_THRESHOLD = -3  # glibc's M_MMAP_THRESHOLD.


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, hidden):
        return hidden + 0.1 * self.down(self.up(hidden).relu())


def stack(width, blocks):
    return nn.Sequential(*(Block(width) for _ in range(blocks)))


def megabytes(tensors):
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors) / 1e6


def return_freed_memory():
    """Call before making large tensors, or once freed they stay with the allocator and count."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)
    ctypes.CDLL(None).malloc_trim(0)


class Rise:
    """Of this process's peak resident size, over the size that it had when this was made."""

    def __init__(self):
        return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._start = self._read("VmRSS")

    def peak(self):
        return self._read("VmHWM") - self._start

    def _read(self, field):
        return (
            int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.6
        )


def stepper(world, model, width, *, sync_each_batch, batches):
    """An engine for the model, and a function that takes one step."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    strategy = paceline.FSDP(sync_each_batch=sync_each_batch)
    engine = paceline.Engine(world, model, optimizer, strategy=strategy)
    step = list(torch.randn(batches, ROWS, width))

    def take_step():
        engine.backward(lambda batch: model(batch).square().mean(), step)
        engine.step()

    return engine, take_step


def warmed_up():
    """The world, with all the code imported that a step needs."""
    world = paceline.init(device="cpu")
    stepper(world, stack(64, 2), 64, sync_each_batch=True, batches=1)[1]()
    return world


def measure(width, blocks, path):
    world = warmed_up()
    rise = Rise()
    with torch.device("meta"):
        model = stack(width, blocks)
    engine, take_step = stepper(world, model, width, sync_each_batch=True, batches=2)
    engine.load_weights(path)
    loaded = rise.peak()
    for _ in range(3):
        take_step()
    return loaded, rise.peak()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--blocks", type=int, default=32)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    width, blocks, runs = options.width, options.blocks, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        weights = stack(width, blocks).state_dict()
        size = megabytes(weights.values())
        save_file(weights, path)
        del weights
        activations = blocks * ROWS * 5 * width * 4 / 1e6  # Each block keeps two layers' inputs.
        for processes in options.processes:
            found = paceline.launch(measure, width, blocks, path, processes=processes)
            loaded, peak = map(max, zip(*found, strict=True))
            share = 4 * size / processes
            runs.append(
                {
                    "processes": processes,
                    "loading_peak_mb": round(loaded),
                    "share_mb": round(share),
                    "training_peak_mb": round(peak),
                    "ratio": round((peak - size / blocks - activations) / share, 2),
                }
            )
            print(runs[-1])
    print(json.dumps({"model_mb": round(size), "unit_mb": round(size / blocks, 1), "runs": runs}))


if __name__ == "__main__":
    main()
