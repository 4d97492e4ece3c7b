"""Milliseconds for an optimizer step, beside hand-written PyTorch, Accelerate and Fabric.

    paceline launch -n 2 benchmarks/training.py WORKLOAD [CONTENDER ...] [--transport gloo]

All get the same model, a shuffling DataLoader, AdamW and clipping, on the CPU with one thread a
process. `tuned` is torch's DDP with fused AdamW and gradients as bucket views; `floor` is `tuned`
without any communication, and `fully_shard` is torch's FSDP with fused AdamW. With `--transport
memory`, Paceline sums in shared memory. The last line is JSON: each contender's time in each round.
"""

import argparse
import functools
from contextlib import contextmanager, nullcontext

import torch
from timing import report, take_turns
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from workloads import WORKLOADS, loss

import paceline
from paceline.model.blocks import repeated_blocks


def by_hand(world, work, model, data, *, tuned, communicates=True):
    optimizer = torch.optim.AdamW(model.parameters(), **({"fused": True} if tuned else {}))
    quiet = nullcontext
    if communicates and world.size > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
        quiet = model.no_sync
    loader = DataLoader(data, work.batch_size, sampler=DistributedSampler(data))
    update = functools.partial(clip_and_step, model, optimizer)
    return accumulating(work, loader, model, quiet, torch.Tensor.backward, update)


def sharded_by_hand(world, work, model, data):
    from torch.distributed.fsdp import fully_shard

    for module in *repeated_blocks(model), model:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(data, work.batch_size, sampler=DistributedSampler(data))

    @contextmanager
    def quiet():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    update = functools.partial(clip_and_step, model, optimizer)
    return accumulating(work, loader, model, quiet, torch.Tensor.backward, update)


def clip_and_step(model, optimizer):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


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


def ours(world, work, model, data, kind=paceline.DDP):
    optimizer = torch.optim.AdamW(model.parameters())
    engine = paceline.Engine(world, model, optimizer, strategy=kind(), clip_norm=1.0)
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
SHARDED = {
    "paceline-fsdp": functools.partial(ours, kind=paceline.FSDP),
    "fully_shard": sharded_by_hand,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--transport", choices=["gloo", "memory"], default="gloo")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    world = paceline.init(device="cpu", backend="gloo" if arguments.transport == "gloo" else None)
    work = WORKLOADS[arguments.workload]
    count = work.batch_size * work.batches_each * work.steps * world.size
    ready = {}
    for name in arguments.contenders:
        paceline.seed(world, 0)
        ready[name] = (CONTENDERS | SHARDED)[name](
            world, work, work.model(), TensorDataset(*work.samples(count))
        )
    report(take_turns(ready, arguments.rounds, per=work.steps))


if __name__ == "__main__":
    main()
