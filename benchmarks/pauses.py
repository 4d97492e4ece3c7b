"""Milliseconds for which evaluating and saving hold training up, beside Accelerate.

    paceline launch -n 2 benchmarks/pauses.py

Evaluating runs a small MLP on 500 batches of 16 and collects every output on every process. Saving
is of 403 MB of weights and AdamW state, and is timed until `save` returns. The last line is JSON.
"""

import itertools
import tempfile

import torch
from accelerate import Accelerator
from timing import report, take_turns
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import labelled

import paceline


def evaluating(world, accelerator):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    loader = DataLoader(TensorDataset(*labelled(64)(500 * 16)), 16)
    engine, prepared = paceline.Engine(world, model), accelerator.prepare(loader)

    def score(batch):
        return model(batch[0]), batch[1]

    @torch.no_grad()
    def theirs():
        return [accelerator.gather_for_metrics(score(batch)) for batch in prepared]

    def ours():
        return world.gather(engine.predict(score, loader))

    return take_turns({"paceline": ours, "accelerate": theirs}, rounds=9)


def large_state():
    model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(8)])
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2048)).mean().backward()
    optimizer.step()
    model.zero_grad()
    return model, optimizer


def saving(world, accelerator, folder):
    accelerator.prepare(*large_state())
    state = {"engine": paceline.Engine(world, *large_state())}
    checkpoints = paceline.Checkpoints(world, f"{folder}/paceline", state, keep=1)
    numbers = itertools.count()
    contenders = {
        "paceline": lambda: checkpoints.save(next(numbers)),
        "accelerate": lambda: accelerator.save_state(f"{folder}/accelerate"),
    }
    return take_turns(contenders, rounds=7, afterwards=checkpoints.wait)


def main():
    torch.set_num_threads(1)
    world, accelerator = paceline.init(device="cpu", backend="gloo"), Accelerator(cpu=True)
    with tempfile.TemporaryDirectory() as folder:
        evaluated = evaluating(world, accelerator)
        report(
            {"evaluating": evaluated, "saving": saving(world, accelerator, world.broadcast(folder))}
        )


if __name__ == "__main__":
    main()
