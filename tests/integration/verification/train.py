"""A right script, in which each word on the command line puts a fault or a feature."""

import functools
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline import DDP, FSDP, tracking

has = sys.argv[1:].__contains__
world = paceline.init()
if not has("unseeded"):
    paceline.seed(world, None if has("drawn seed") else 0)
layout = world.grid(tensor=2) if has("grid") else world
data = getattr(layout, "data", world)


class Samples(Dataset):
    def __init__(self):
        self.rows = torch.randn(66, 8, generator=torch.Generator().manual_seed(1))
        self.rng = np.random.default_rng(0) if has("own generator") else np.random

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.rng.normal(0, 0.1)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 8))


model = nn.Sequential(Block(), Block(), nn.BatchNorm1d(8), nn.Linear(8, 1))
if has("padded"):
    model.spare = nn.Parameter(torch.zeros(world.size))
model.register_buffer("seen", torch.zeros(8))
if has("early sum"):  # Threads cut it into other parts.
    model[3].bias.data += torch.randn(1 << 22).sum() / 2048
strategies = {
    "fsdp": FSDP,
    "grid": functools.partial(FSDP, tensor_plan={"0.0": "colwise", "0.3": "rowwise"}),
    "compressed": functools.partial(DDP, compression="bf16"),
    "deepspeed": functools.partial(paceline.DeepSpeed, {"zero_optimization": {"stage": 3}}),
}
strategy = next((build for name, build in strategies.items() if has(name)), DDP)()
rate = np.float64(0.01 * world.size) if has("scaled rate") else 0.01
optimizer = torch.optim.AdamW(model.parameters(), rate)
engine = paceline.Engine(layout, model, optimizer, strategy=strategy, bitwise=has("bitwise"))
loader = DataLoader(Samples(), 4, shuffle=True)
batches = list(Samples().rows.split(4))[:16]
if has("sliced loader"):
    loader = batches[world.rank :: world.size]
steps = paceline.Steps(data, loader, batches_per_step=4, epochs=2)
checkpoints = paceline.Checkpoints(world, "run/saved", {"engine": engine, "steps": steps}, keep=1)
checkpoints.load()
state, noises, calls = {"mean": 0.0}, [], itertools.count(1)
if has("counting hook"):
    model[3].weight.register_hook(lambda gradient: gradient * next(calls))


def loss(batch):
    scores = model(batch + noises.pop(0) if noises else batch)
    if has("state"):
        state["mean"] = 0.9 * state["mean"] + 0.1 * scores.mean().item()
    if has("buffer"):
        model.seen.lerp_(batch.mean(0), 0.1)
    if has("collective"):
        dist.all_reduce(total := scores.detach().square().sum())
        scores = scores / total.sqrt()
    if has("seeding"):
        torch.manual_seed(world.rank)
        scores = scores + torch.randn(())
    return F.mse_loss(scores - state["mean"], batch.sum(1, keepdim=True))


try:
    with tracking.Tracker(world, tracking.JSONL("run/log.jsonl")) as tracker:
        for step in steps:
            given = step
            if has("noisy batches"):
                step.batches[:] = [batch + torch.randn_like(batch) for batch in step.batches]
            if has("noise beside"):
                noises += [torch.randn_like(batch) for batch in step.batches]
            if has("sliced list"):
                share = 4 // world.size
                given = batches[step.index % 4 * 4 :][world.rank * share :][:share]
            if has("one each"):
                given = [batches[world.rank :: world.size][step.index]]
            result = engine.backward(loss, given)
            if has("edited gradient"):
                model[3].bias.grad *= len(step.batches)
            if has("own update"):
                optimizer.step()
                optimizer.zero_grad()
            elif not has("scaled accumulation") or step.index % world.size == world.size - 1:
                engine.step()
            tracker.log({"loss": result.loss}, step.index)
            checkpoints.save(step.index)
            if step.index == 1 and (has("fails") or (has("fails on 1") and world.rank == 1)):
                raise KeyError("the script's own")
            if step.index == world.size and has("ends early"):
                break
finally:
    if has("last words"):
        Path("last words").touch()
