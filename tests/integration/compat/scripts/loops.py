"""Hand-written Accelerate loops. Each process records what it saw in OUT/<rank>.pt.

Usage: loops.py OUT [a folder with states to load]
"""

import itertools
import sys
from pathlib import Path

import accelerate
import datasets
import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.local_sgd import LocalSGD
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    GradientAccumulationPlugin,
    broadcast,
    broadcast_object_list,
    gather_object,
    set_seed,
)
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

OUT = Path(sys.argv[1])


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


class Total:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def fresh(**options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    set_seed(3)
    return Accelerator(cpu=True, **options)


def configured(**options):
    return fresh(dataloader_config=DataLoaderConfiguration(**options))


def epochs(accelerator, loader, gathers=True):
    loader, seen = accelerator.prepare(loader), []
    for _ in range(2):
        for batch in loader:
            seen.append(batch)
            if gathers:
                seen.append(accelerator.gather_for_metrics(batch))
        seen.append(torch.rand(()))  # The loader must use up the same random numbers.
    return seen


def loaders():
    for count, drop, split in itertools.product((1, 7, 8, 13), (False, True), (False, True)):
        if drop and count < 4:
            continue
        name = f"{count} samples, drop_last={drop}, split={split}"
        indexed = DataLoader(range(count), 4 if split else 2, drop_last=drop)
        stream = DataLoader(Stream(count), 4 if split else 2, drop_last=drop)
        yield f"indexed, {name}", epochs(configured(split_batches=split), indexed)
        yield f"length, {name}", len(configured(split_batches=split).prepare(indexed))
        uneven = configured(split_batches=split, even_batches=False)
        yield f"uneven, {name}", epochs(uneven, indexed, gathers=False)
        shared = configured(split_batches=split, dispatch_batches=False)
        yield f"shared stream, {name}", epochs(shared, stream, gathers=False)
        if count > 1:
            yield f"dispatched, {name}", epochs(configured(split_batches=split), stream)
    for name, options in {
        "shuffled": {},
        "seedable": {"use_seedable_sampler": True},
        "data seed": {"use_seedable_sampler": True, "data_seed": 9},
        "dispatched shuffle": {"dispatch_batches": True},
    }.items():
        yield name, epochs(configured(**options), DataLoader(range(11), 2, shuffle=True))
    own = torch.Generator().manual_seed(4)
    yield "own generator", epochs(fresh(), DataLoader(range(11), 2, shuffle=True, generator=own))
    weighted = WeightedRandomSampler(range(1, 12), 11)
    yield "weighted", epochs(fresh(), DataLoader(range(11), 2, sampler=weighted))
    for seedable, generator in itertools.product((False, True), (None, 5)):
        accelerator = configured(use_seedable_sampler=seedable)
        own = generator and torch.Generator().manual_seed(generator)
        for kind, first in (
            (WeightedRandomSampler, [range(1, 12), 11]),
            (RandomSampler, [range(11)]),
        ):
            loader = DataLoader(range(11), 2, sampler=kind(*first, generator=own))
            yield f"{kind.__name__}, {seedable=}, {generator=}", epochs(accelerator, loader)
    accelerator = fresh(gradient_accumulation_steps=3)
    long, short = accelerator.prepare(DataLoader(range(28), 2), DataLoader(range(8), 2))
    side, updates = itertools.chain.from_iterable(itertools.repeat(short)), []
    for _ in itertools.chain(zip(long, side, strict=False), zip(long, side, strict=False)):
        with accelerator.accumulate():
            updates.append(accelerator.sync_gradients)
    del side
    yield "beside an endless loader", updates
    for files in (1, 2, 4):
        rows = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(files)
        accelerator = configured(dispatch_batches=False)
        yield f"stream of {files} files", epochs(accelerator, DataLoader(rows, 2), gathers=False)
    accelerator = fresh()
    loader = accelerator.prepare(DataLoader(range(11), 2))
    yield "skipped", [*accelerator.skip_first_batches(loader, 2), loader.total_batch_size]


def collectives():
    accelerator = fresh()
    rank, count = accelerator.process_index, accelerator.num_processes
    mine = torch.arange(4.0).view(2, 2) + rank
    yield "identity", [accelerator.distributed_type.value, accelerator.device.type, rank, count]
    yield "gather", accelerator.gather({"a": mine, "b": (mine.sum(), [mine[0]])})
    for how in ("sum", "mean", "none"):
        yield f"reduce {how}", accelerator.reduce({"a": mine}, how, scale=3.0)
    yield "reduce a flag", accelerator.reduce(torch.tensor(rank == 0))
    for batch in accelerator.prepare(DataLoader(range(5), 4)):
        found = accelerator.gather_for_metrics({"pair": (torch.ones(4), batch)})
    yield "a loss repeated for a whole batch", found
    yield "is_initialized", accelerate.state.is_initialized()
    for first in (False, True):
        ragged = torch.ones(2, 1 + rank)
        yield f"pad {first}", accelerator.pad_across_processes(ragged, 1, -1, first)
    yield "objects", gather_object([f"from {rank}"] * (rank + 1))
    yield "broadcast", [broadcast(mine.clone(), count - 1), broadcast_object_list([rank, "x"])]
    for size, pad in itertools.product((2, 5), (False, True)):
        items = list(range(size))
        for kind, inputs in {"list": items, "dict": {"a": list(items)}}.items():
            with PartialState().split_between_processes(inputs, apply_padding=pad) as share:
                yield f"split {kind} {size} {pad}", share
    with accelerator.split_between_processes(torch.arange(5)) as share:
        yield "split tensor", share
    if accelerator.is_last_process:
        accelerator.set_trigger()
    yield "trigger", [accelerator.check_trigger(), accelerator.check_trigger()]
    yield (
        "decorators",
        [
            accelerator.on_main_process(lambda: "main")(),
            accelerator.on_last_process(lambda: "last")(),
        ],
    )
    names = accelerator.prepare(DataLoader(list("abcde"), 2))
    yield "strings", [accelerator.gather_for_metrics(batch) for batch in names]


def prepared(accelerator, optimizer_kind=torch.optim.AdamW):
    dtype = torch.float32 if accelerator.mixed_precision == "bf16" else torch.float64
    inputs = torch.randn(22, 4, dtype=dtype)
    data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 2, shuffle=True)
    model = nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1)
    ).to(dtype)
    optimizer = optimizer_kind(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    return accelerator.prepare(model, optimizer, scheduler, data)


def train(accelerator, model, optimizer, scheduler, data, after_step=lambda: None):
    seen = []
    for inputs, targets in itertools.chain(data, data):
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            after_step()
        seen += [loss.detach(), scheduler.get_last_lr(), accelerator.sync_gradients]
    return [seen, [parameter.detach() for parameter in model.parameters()]]


def trainings():
    plugin = GradientAccumulationPlugin
    for name, options in {
        "plain": {},
        "accumulating": {"gradient_accumulation_steps": 4},
        "each batch": {"gradient_accumulation_plugin": plugin(4, sync_each_batch=True)},
        "across epochs": {"gradient_accumulation_plugin": plugin(4, sync_with_dataloader=False)},
        "own schedule": {"step_scheduler_with_optimizer": False},
    }.items():
        accelerator = fresh(**options)
        yield name, train(accelerator, *prepared(accelerator))
    accelerator = fresh(mixed_precision="bf16")
    yield "bf16", train(accelerator, *prepared(accelerator, torch.optim.SGD))
    accelerator = fresh()
    parts = prepared(accelerator)
    with LocalSGD(accelerator, parts[0], local_sgd_steps=3) as local:
        yield "local SGD", train(accelerator, *parts, local.step)[0]


def states():
    for safe in (True, False):
        accelerator = fresh()
        parts = prepared(accelerator)
        accelerator.register_for_checkpointing(total := Total())
        total.value = float(train(accelerator, *parts)[0][0])
        folder = OUT / f"state-{safe}"
        accelerator.save_state(folder, safe_serialization=safe)
        accelerator.wait_for_everyone()
        yield f"files {safe}", sorted(path.name for path in folder.iterdir())

        accelerator = fresh()
        parts = prepared(accelerator)
        accelerator.register_for_checkpointing(total := Total())
        accelerator.load_state(Path(sys.argv[-1], folder.name))
        model = accelerator.unwrap_model(parts[0])
        loaded = [total.value, torch.rand(()), model[1].running_mean.clone()]
        yield f"resumed {safe}", [loaded, train(accelerator, *parts)]


records = {"served by Paceline": "paceline" in accelerate.__file__}
for scenario in (loaders, collectives, trainings, states):
    records[scenario.__name__] = dict(scenario())
torch.save(records, OUT / f"{PartialState().process_index}.pt")
