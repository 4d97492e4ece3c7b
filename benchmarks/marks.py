"""What `save_on_failure=True` costs in a step in which nothing fails.

    python benchmarks/marks.py [--processes 2] [--rounds 15]

Two loops train each model of `workloads.py`, one with it and one without. They take turns in one
job. The last line is JSON.
"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile

import torch
from timing import medians, take_turns
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS, loss

import paceline


def trainer(world, work, folder, save_on_failure):
    """A function that takes one round's steps."""
    paceline.seed(world, 0)
    model, per_step = work.model(), work.batches_each * world.size
    data = TensorDataset(*work.samples(work.batch_size * per_step * work.steps))
    engine = paceline.Engine(world, model, torch.optim.AdamW(model.parameters()), clip_norm=1.0)
    loader, seed = DataLoader(data, work.batch_size, shuffle=True), int(save_on_failure)
    steps = paceline.Steps(world, loader, batches_per_step=per_step, max_steps=10**6, seed=seed)
    state = {"engine": engine, "steps": steps}
    paceline.Checkpoints(world, folder, state, save_on_failure=save_on_failure)
    remaining = iter(steps)

    def run():
        for step in itertools.islice(remaining, work.steps):
            engine.backward(functools.partial(loss, model), step)
            engine.step()

    return run


def times(workload, folder, rounds):
    world, work = paceline.init(device="cpu"), WORKLOADS[workload]
    both = {"without": trainer(world, work, folder, False)}
    both["with"] = trainer(world, work, folder, True)
    return take_turns(both, rounds, per=work.steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options, figures = parser.parse_args(), {}
    for workload in ("tiny", "convnet", "transformer"):
        with tempfile.TemporaryDirectory() as folder:
            arguments = workload, folder, options.rounds
            found = paceline.launch(times, *arguments, processes=options.processes)[0]
        ratios = [one / other for one, other in zip(found["with"], found["without"], strict=True)]
        figures[workload] = medians(found) | {"ratio": statistics.quantiles(ratios)}
        print(workload, figures[workload], flush=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
