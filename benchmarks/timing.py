"""Timing contenders side by side, on all processes of a job."""

import json
import statistics
import time

import torch.distributed as dist


def take_turns(contenders, rounds, per=1, afterwards=lambda: None):
    """Each contender's milliseconds for each round, divided by `per`. A first round warms up."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            dist.barrier()
            began = time.perf_counter()
            work()
            times[name].append((time.perf_counter() - began) * 1000 / per)
            afterwards()
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, times)
    # A round lasts as long as its slowest process.
    return {
        name: [max(round_) for round_ in zip(*(one[name][1:] for one in everyones), strict=True)]
        for name in times
    }


def medians(times):
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def report(figures):
    if dist.get_rank() == 0:
        print(json.dumps(figures))
