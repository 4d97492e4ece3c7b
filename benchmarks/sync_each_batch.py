"""What FSDP's `sync_each_batch` saves in memory and costs in time.

    python benchmarks/sync_each_batch.py [--widths 256 512] [--blocks 16] [--processes 2]

A step is four batches a process. Memory is how far the largest process's resident size rose during
a step above where it stood between steps (Linux only): the gradients, and what is in flight. Time
is the median of three steps, in other processes, since measuring memory slows the allocator.
The last line is JSON.
"""

import argparse
import json
import os
import statistics
import time

from fsdp_memory import Rise, megabytes, return_freed_memory, stack, stepper, warmed_up

import paceline


def both_ways(world, width, blocks):
    """A function that takes a step, for each. Adam's state is made already."""
    steps = {
        name: stepper(world, stack(width, blocks), width, sync_each_batch=each, batches=4)[1]
        for name, each in (("off", False), ("on", True))
    }
    for take_step in steps.values():
        take_step()
    return steps


def step_times(width, blocks):
    steps = both_ways(warmed_up(), width, blocks)
    times = {name: [] for name in steps}
    for _ in range(3):  # In turn, so that a busy spell slows both.
        for name, take_step in steps.items():
            start = time.perf_counter()
            take_step()
            times[name].append(time.perf_counter() - start)
    return {name: round(1000 * statistics.median(seconds)) for name, seconds in times.items()}


def step_peaks(width, blocks):
    world, peaks = warmed_up(), {}
    return_freed_memory()
    for name, take_step in both_ways(world, width, blocks).items():
        rise = Rise()
        take_step()
        peaks[name] = round(world.reduce(rise.peak(), "max"))
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--blocks", type=int, default=16)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sizes = []
    for width in options.widths:
        size = {"model_mb": round(options.blocks * megabytes(stack(width, 1).parameters()))}
        for name, measure in (("step_ms", step_times), ("step_peak_mb", step_peaks)):
            found = paceline.launch(measure, width, options.blocks, processes=options.processes)
            size[name] = found[0]
        sizes.append(size)
        print(sizes[-1])
    print(json.dumps({"processes": options.processes, "sizes": sizes}))


if __name__ == "__main__":
    main()
