"""Milliseconds for a bf16 step of GPT-2 on GPUs, beside hand-written PyTorch and Accelerate.

    paceline launch -n GPUS benchmarks/gpu.py

All train the 124 M model from random weights, on 8 sequences of 1,024 tokens for each process and
step, with AdamW and clipping. `tuned` has fused AdamW and a pinned loader. The last line is JSON:
each contender's time in each round, and how often the host waited for the GPU in a round.
"""

import functools
import warnings

import torch
from timing import report, take_turns
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel
from workloads import loss

import paceline

BATCH_SIZE, LENGTH, STEPS, ROUNDS = 8, 1024, 10, 7


def ours(world, model, data, strategy):
    optimizer = torch.optim.AdamW(model.parameters())
    engine = paceline.Engine(
        world, model, optimizer, strategy=strategy, precision="bf16", clip_norm=1.0
    )
    loader = DataLoader(data, BATCH_SIZE, shuffle=True)

    def run():
        for step in paceline.Steps(world, loader, batches_per_step=world.size):
            engine.backward(functools.partial(loss, model), step)
            engine.step()

    return run


def tuned(world, model, data):
    optimizer = torch.optim.AdamW(model.to(world.device).parameters(), fused=True)
    if world.size > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    loader = DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data), pin_memory=True)

    def run():
        for batch in loader:
            with torch.autocast(world.device.type, torch.bfloat16):
                value = loss(model, [part.to(world.device, non_blocking=True) for part in batch])
            value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return run


def accelerate(world, model, data):
    from accelerate import Accelerator

    theirs = Accelerator(mixed_precision="bf16")
    model, optimizer, loader = theirs.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(data, BATCH_SIZE, shuffle=True)
    )

    def run():
        for batch in loader:
            theirs.backward(loss(model, batch))
            theirs.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return run


CONTENDERS = {
    "paceline": functools.partial(ours, strategy=paceline.DDP()),
    "paceline fsdp": functools.partial(ours, strategy=paceline.FSDP()),
    "tuned": tuned,
    "accelerate": accelerate,
}


def to_the_end(run):
    run()
    torch.cuda.synchronize()


def host_waits(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        run()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def main():
    world, config = paceline.init(device="cuda"), GPT2Config(use_cache=False)
    count = BATCH_SIZE * STEPS * world.size
    runs = {}
    for name, contender in CONTENDERS.items():
        paceline.seed(world, 0)
        data = TensorDataset(*torch.randint(config.vocab_size, (2, count, LENGTH)))
        runs[name] = contender(world, GPT2LMHeadModel(config), data)
    timed = {name: functools.partial(to_the_end, run) for name, run in runs.items()}
    times = take_turns(timed, ROUNDS, per=STEPS)
    waits = {name: host_waits(run) for name, run in runs.items()}
    report({"gpu": torch.cuda.get_device_name(), "milliseconds": times, "host_waits": waits})


if __name__ == "__main__":
    main()
