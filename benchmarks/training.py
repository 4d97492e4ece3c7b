"""Milliseconds for an optimizer step, beside hand-written PyTorch, Accelerate and Fabric.

    paceline launch -n 2 benchmarks/training.py WORKLOAD [CONTENDER ...]

All get the same model, a shuffling DataLoader, AdamW and clipping, on the CPU with one thread a
process. `tuned` is torch's DDP with fused AdamW and gradients as bucket views; `floor` is `tuned`
without any communication. The last line is JSON: each contender's time in each round.
"""

import argparse
import functools
from contextlib import nullcontext

import torch
from timing import report, take_turns
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from workloads import WORKLOADS, loss

import paceline


def by_hand(world, work, model, data, *, tuned, communicates=True):
    optimizer = torch.optim.AdamW(model.parameters(), **({"fused": True} if tuned else {}))
    quiet = nullcontext
    if communicates and world.size > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
        quiet = model.no_sync
    loader = DataLoader(data, work.batch_size, sampler=DistributedSampler(data))

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return accumulating(work, loader, model, quiet, torch.Tensor.backward, update)


def fabric(world, work, model, data):
    from lightning.fabric import Fabric

    theirs = Fabric(
        accelerator="cpu", strategy="ddp" if world.size > 1 else "auto", devices=world.size
    )
    theirs.launch()
    model, optimizer = theirs.setup(model, torch.optim.AdamW(model.parameters()))
    loader = theirs.setup_dataloaders(DataLoader(data, work.batch_size, shuffle=True))

    def update():
        theirs.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    quiet = functools.partial(theirs.no_backward_sync, model)
    return accumulating(work, loader, model, quiet, theirs.backward, update)


def accumulating(work, loader, model, quiet, backward, update):
    def run():
        for number, batch in enumerate(loader):
            if (number + 1) % work.batches_each:
                with quiet():
                    backward(loss(model, batch) / work.batches_each)
            else:
                backward(loss(model, batch) / work.batches_each)
                update()

    return run


def accelerate(world, work, model, data):
    from accelerate import Accelerator

    theirs = Accelerator(cpu=True, gradient_accumulation_steps=work.batches_each)
    loader = theirs.prepare(DataLoader(data, work.batch_size, shuffle=True))
    model, optimizer = theirs.prepare(model, torch.optim.AdamW(model.parameters()))

    def run():
        for batch in loader:
            with theirs.accumulate(model):
                theirs.backward(loss(model, batch))
                if theirs.sync_gradients:
                    theirs.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return run


def ours(world, work, model, data):
    engine = paceline.Engine(world, model, torch.optim.AdamW(model.parameters()), clip_norm=1.0)
    loader = DataLoader(data, work.batch_size, shuffle=True)

    def run():
        for step in paceline.Steps(world, loader, batches_per_step=work.batches_each * world.size):
            engine.backward(functools.partial(loss, model), step)
            engine.step()

    return run


CONTENDERS = {
    "paceline": ours,
    "floor": functools.partial(by_hand, tuned=True, communicates=False),
    "tuned": functools.partial(by_hand, tuned=True),
    "plain": functools.partial(by_hand, tuned=False),
    "accelerate": accelerate,
    "fabric": fabric,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    world, work = paceline.init(device="cpu"), WORKLOADS[arguments.workload]
    count = work.batch_size * work.batches_each * work.steps * world.size
    ready = {}
    for name in arguments.contenders:
        paceline.seed(world, 0)
        ready[name] = CONTENDERS[name](
            world, work, work.model(), TensorDataset(*work.samples(count))
        )
    report(take_turns(ready, arguments.rounds, per=work.steps))


if __name__ == "__main__":
    main()
