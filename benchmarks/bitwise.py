"""What `bitwise=True` costs over gloo, in time and in memory, beside the default.

    python benchmarks/bitwise.py [--processes 2] [--rounds 15]

Both train the transformer of `workloads.py`, with one microbatch for each process and with four.
They take turns in one job. Memory is how far the largest process's resident size rose during an
engine's first steps, in a job of its own (Linux only). The last line is JSON.
"""

import argparse
import functools
import itertools
import json
import os

import torch
from fsdp_memory import Rise, megabytes, return_freed_memory
from timing import take_turns
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS, loss

import paceline

CASES = list(itertools.product(("DDP", "FSDP"), ("transformer", "accumulated")))


def trainer(world, strategy, workload, bitwise):
    """A function that takes one round's steps."""
    work = WORKLOADS[workload]
    paceline.seed(world, 0)
    model, per_step = work.model(), work.batches_each * world.size
    data = TensorDataset(*work.samples(work.batch_size * per_step * work.steps))
    engine = paceline.Engine(
        world,
        model,
        torch.optim.AdamW(model.parameters()),
        strategy=getattr(paceline, strategy)(),
        clip_norm=1.0,
        bitwise=bitwise,
    )

    def run():
        # A bitwise engine sets these for its whole process, and so for the other contender.
        torch.use_deterministic_algorithms(bitwise)
        engine._backend.registry.has_bitwise = bitwise
        loader = DataLoader(data, work.batch_size, shuffle=True)
        for step in paceline.Steps(world, loader, batches_per_step=per_step):
            engine.backward(functools.partial(loss, model), step)
            engine.step()

    return run


def times(strategy, workload, rounds):
    world = paceline.init(device="cpu", backend="gloo")
    both = {str(flag): trainer(world, strategy, workload, flag) for flag in (False, True)}
    return take_turns(both, rounds, per=WORKLOADS[workload].steps)


def peak(strategy, workload, bitwise):
    world = paceline.init(device="cpu", backend="gloo")
    return_freed_memory()
    trainer(world, strategy, "tiny", bitwise)()  # So that all the code is imported.
    run = trainer(world, strategy, workload, bitwise)
    rise = Rise()
    run()
    return world.reduce(rise.peak(), "max")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    launch = functools.partial(paceline.launch, processes=options.processes)
    gradient, cases = megabytes(WORKLOADS["transformer"].model().parameters()), []
    for strategy, workload in CASES:
        found = launch(times, strategy, workload, options.rounds)[0]
        default, bitwise = (launch(peak, strategy, workload, flag)[0] for flag in (False, True))
        cases.append(
            {
                "strategy": strategy,
                "workload": workload,
                "default_ms": found["False"],
                "bitwise_ms": found["True"],
                "more_gradients": (bitwise - default) / gradient,
            }
        )
    print(json.dumps(cases))


if __name__ == "__main__":
    main()
