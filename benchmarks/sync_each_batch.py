"""What FSDP's `sync_each_batch` saves in memory and costs in time.

    python benchmarks/sync_each_batch.py [--widths 256 512] [--blocks 16] [--processes 2]

A step is four batches a process. Memory is how far the largest process's resident size rose during
a step above where it stood between steps (Linux only): the gradients, and what is in flight. Time is
the median of three steps, taken before memory is measured. The last line is JSON.
"""

import argparse
import json
import os
import statistics
import time

from fsdp_memory import Rise, megabytes, stack, stepper, warmed_up

import paceline


def measure(width, blocks):
    world = warmed_up()
    models = {"off": stack(width, blocks), "on": stack(width, blocks)}
    steps = {
        name: stepper(world, model, width, sync_each_batch=name == "on", batches=4)[1]
        for name, model in models.items()
    }
    found = {"model_mb": round(megabytes(models["on"].parameters()))}
    times = {name: [] for name in steps}
    for _ in range(4):  # In turn, so that a busy spell slows both. The first makes Adam's state.
        for name, take_step in steps.items():
            start = time.perf_counter()
            take_step()
            times[name].append(time.perf_counter() - start)
    for name, take_step in steps.items():
        rise = Rise()
        take_step()
        found[name] = {
            "step_ms": round(1000 * statistics.median(times[name][1:])),
            "step_peak_mb": round(world.reduce(rise.peak(), "max")),
        }
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--blocks", type=int, default=16)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sizes = []
    for width in options.widths:
        sizes.append(
            paceline.launch(measure, width, options.blocks, processes=options.processes)[0]
        )
        print(sizes[-1])
    print(json.dumps({"processes": options.processes, "sizes": sizes}))


if __name__ == "__main__":
    main()
