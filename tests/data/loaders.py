"""Datasets and loaders of the kinds that users write."""

import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import paceline


class Counted(Dataset):
    def __init__(self, length):
        self.length = length
        self.loaded = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Noisy(Dataset):
    epoch = -1

    def __len__(self):
        return 10

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        return torch.tensor([index, self.epoch, *draws], dtype=torch.float64)


class NoisyStream(IterableDataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        noisy, worker = Noisy(), get_worker_info()
        noisy.set_epoch(self.epoch)
        return (
            noisy[i] for i in range(10) if worker is None or i % worker.num_workers == worker.id
        )


class WhoLoaded(Dataset):
    mark = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.getpid(), self.mark


def mark_dataset(worker):
    get_worker_info().dataset.mark = worker


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        rows = iter(range(30))
        buffer = list(itertools.islice(rows, 8))
        for row in rows:
            place = random.randrange(8)
            yield buffer[place]
            buffer[place] = row
        yield from buffer


class Resumable:
    """A loader that saves its own position, and counts what it reads."""

    def __init__(self, batches):
        self.batches, self.next, self.reads = batches, 0, 0

    def __iter__(self):
        while self.next < len(self.batches):
            self.next, self.reads = self.next + 1, self.reads + 1
            yield self.batches[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def plain(batch):
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def whole_steps(group, steps):
    """Each step's batches over all processes, as lists."""
    return [[plain(batch) for batch in group.gather(step.batches)] for step in steps]


def global_batches(group, loader, per_step, **options):
    return whole_steps(group, paceline.Steps(group, loader, batches_per_step=per_step, **options))
