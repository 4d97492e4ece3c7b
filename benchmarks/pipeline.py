"""A step on two stages, beside the same step on one process.

    python benchmarks/pipeline.py [--batches 8] [--rounds 7]

The tiny Llama of examples/large_model.py trains in float32 on 256 tokens a batch, with one thread a
process. In each round both stages make a step, and then the first process makes it alone while the
other sleeps. The last line is JSON, with the ratio's median and range.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

import paceline


def measure(batches, rounds):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from large_model import Settings, train

    world = paceline.init(device="cpu", backend="gloo")
    common = {"model": "tiny", "length": 256, "precision": None, "strategy": paceline.DDP()}
    common |= {"batches_per_step": batches, "steps": rounds + 2}
    staged = train(world, Settings(**common, pipeline=2))
    alone, ratios = train(world.alone, Settings(**common)), []
    for _ in range(rounds + 2):
        world.barrier()
        start = time.perf_counter()
        next(staged)
        world.barrier()
        middle = time.perf_counter()
        if world.is_main:
            next(alone)
            ratios.append((middle - start) / (time.perf_counter() - middle))
    return ratios[2:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    ratios, _ = paceline.launch(measure, options.batches, options.rounds, processes=2)
    found = {"ratio": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
    print(json.dumps({name: round(value, 2) for name, value in found.items()}))


if __name__ == "__main__":
    main()
