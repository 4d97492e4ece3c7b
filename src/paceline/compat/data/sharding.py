"""Accelerate's rules for sharding samples over ranks, and for padding the last global batch."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, Sampler

from paceline.compat.data.loops import BatchLayout


@dataclass(frozen=True, kw_only=True)
class Rule:
    processes: int
    size: int | None  # Of one process's batch, where the loader states one.
    even: bool = True
    drop_last: bool = False

    def assign(self, batches: Iterable[list[Any]]) -> Iterator[tuple[list[list[Any]], BatchLayout]]:
        """Each global batch, by rank. Padding repeats the first."""
        stream = iter(batches)
        opening: list[list[Any]] = []
        uniform = self.size is not None
        ahead: list[list[Any]] = []
        while shares := [*ahead, *itertools.islice(stream, self.processes - len(ahead))]:
            opening, ahead = opening or shares, []
            is_full = len(shares) == self.processes
            if not is_full and self.drop_last:
                return
            if uniform and (not is_full or any(len(share) != self.size for share in shares)):
                ahead = list(itertools.islice(stream, 1))
                uniform = not ahead and self._is_tail(shares)
                if uniform and self.even and self.processes > 1:
                    yield self._fill_samples(shares, opening)
                    return
            yield self._fill_batches(shares, opening)

    def count(self, batches: int) -> int:
        return batches // self.processes if self.drop_last else -(-batches // self.processes)

    def _is_tail(self, shares: list[list[Any]]) -> bool:
        *others, last = map(len, shares)
        return all(size == self.size for size in others) and last <= (self.size or 0)

    def _fill_samples(
        self, shares: list[list[Any]], opening: list[list[Any]]
    ) -> tuple[list[list[Any]], BatchLayout]:
        assert self.size is not None
        real = [sample for share in shares for sample in share]
        supply = itertools.chain(real, itertools.cycle(itertools.chain(*opening)))
        filled = [list(itertools.islice(supply, self.size)) for _ in range(self.processes)]
        return filled, BatchLayout((self.size,) * self.processes, keep=len(real))

    def _fill_batches(
        self, shares: list[list[Any]], opening: list[list[Any]]
    ) -> tuple[list[list[Any]], BatchLayout]:
        repeats = tuple(range(len(shares), self.processes))
        filled = [*shares, *itertools.islice(itertools.cycle(opening), len(repeats))]
        dummies = bool(repeats) and not self.even
        return filled, BatchLayout(tuple(map(len, filled)), repeats=repeats, dummies=dummies)


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    stream = iter(items)
    while chunk := list(itertools.islice(stream, size)):
        yield chunk


def split_size(batch_size: int | None, processes: int) -> int:
    """One process's part of a batch, under `split_batches`."""
    if batch_size is None or batch_size % processes:
        raise ValueError(
            f"split_batches=True needs a batch size that {processes} processes can share equally, "
            f"but it is {batch_size}. Change the batch size, or leave split_batches out."
        )
    return batch_size // processes


class BatchSamplerShard(Sampler[list[int]]):
    """One process's batches of a batch sampler. Trainer knows this shape and edits the fields."""

    def __init__(
        self,
        batch_sampler: Any,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        self.batch_sampler = batch_sampler
        self.num_processes = num_processes
        self.process_index = process_index
        self.split_batches = split_batches and num_processes > 1
        self.even_batches = even_batches
        self.batch_size = getattr(batch_sampler, "batch_size", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        # For the prepared loader:
        self.skip = 0
        self.with_dummies = False
        self.last_layout = BatchLayout()
        self.rule()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release pickled one attribute under another name."""
        vars(self).update({"with_dummies": state.pop("with_stand_ins", False)} | state)

    def rule(self) -> Rule:
        size, processes = self.batch_size, self.num_processes
        size = split_size(size, processes) if self.split_batches else size
        return Rule(
            processes=processes, size=size, even=self.even_batches, drop_last=self.drop_last
        )

    @property
    def sampler(self) -> Any:
        return self.batch_sampler.sampler

    @property
    def total_length(self) -> int:
        return len(self.batch_sampler)

    def __len__(self) -> int:
        count, rank, total = self.num_processes, self.process_index, self.total_length
        if self.even_batches or self.with_dummies or self.drop_last:
            return total if self.split_batches else self.rule().count(total)
        if not self.split_batches:
            return len(range(rank, total, count))
        parts = -(-len(self.batch_sampler.sampler) // split_size(self.batch_size, count))
        return len(range(rank, parts, count))

    def __iter__(self) -> Iterator[list[int]]:
        if self.num_processes == 1:
            for batch in itertools.islice(self.batch_sampler, self.skip, None):
                self.last_layout = BatchLayout((len(batch),) if isinstance(batch, Sized) else None)
                yield batch
            return
        batches = self._parts() if self.split_batches else map(list, self.batch_sampler)
        for shares, found in itertools.islice(self.rule().assign(batches), self.skip, None):
            self.last_layout = found
            if self.with_dummies or not (found.dummies and self.process_index in found.repeats):
                yield shares[self.process_index]

    def _parts(self) -> Iterator[list[int]]:
        previous: Any = self.batch_size
        for batch in self.batch_sampler:
            if previous != self.batch_size or len(batch) > previous:
                raise ValueError(
                    f"split_batches=True needs batches of {self.batch_size} samples, but this "
                    f"sampler gave {previous} and then {len(batch)}. Leave split_batches out."
                )
            previous = len(batch)
            yield from chunks(batch, split_size(self.batch_size, self.num_processes))


class SkipBatchSampler(BatchSampler):
    """A batch sampler without its first batches."""

    def __init__(self, batch_sampler: Any, skip_batches: int = 0) -> None:
        self.batch_sampler = batch_sampler
        self.skip_batches = skip_batches

    @property
    def total_length(self) -> int:
        return len(self.batch_sampler)

    def __len__(self) -> int:
        return max(0, self.total_length - self.skip_batches)

    def __iter__(self) -> Iterator[list[int]]:
        return itertools.islice(self.batch_sampler, self.skip_batches, None)


class IterableDatasetShard(IterableDataset[Any]):
    """One process's samples of a stream, for a script that builds its loader itself."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.num_processes = num_processes
        self.process_index = process_index
        self.split_batches = split_batches
        self.epoch = 0
        self._size = split_size(batch_size, num_processes) if split_batches else batch_size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self._size * self.num_processes)
        return (whole + bool(rest and not self.drop_last)) * self._size

    def __iter__(self) -> Iterator[Any]:
        generator = getattr(self.dataset, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(self.dataset, "set_epoch"):
            generator.manual_seed(self.epoch)  # Or each process might shuffle in its own way.
        rule = Rule(processes=self.num_processes, size=self._size, drop_last=self.drop_last)
        for share, _ in StreamShard(self.dataset, rule, self.process_index):
            yield from share


class StreamShard(IterableDataset[tuple[Any, BatchLayout]]):
    """One process's samples of a stream that all read. Each carries its layout with it."""

    def __init__(self, dataset: Any, rule: Rule, rank: int) -> None:
        self.dataset = dataset
        self.rule = rule
        self.rank = rank
        if hasattr(dataset, "state_dict"):
            self.state_dict, self.load_state_dict = dataset.state_dict, dataset.load_state_dict

    def __iter__(self) -> Iterator[tuple[Any, BatchLayout]]:
        size = self.rule.size or 1
        batches = chunks(self.dataset, size)
        if self.rule.drop_last:
            batches = (batch for batch in batches if len(batch) == size)
        for shares, found in self.rule.assign(batches):
            share = shares[self.rank]
            yield (share, found) if self.rule.size else (share[0], _unsized(found))


def _unsized(found: BatchLayout) -> BatchLayout:
    return BatchLayout(repeats=found.repeats, dummies=found.dummies)


class SeedableRandomSampler(RandomSampler):
    """Its order depends on the seed and the epoch alone."""

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.generator is None:
            self.generator = torch.Generator()
        self.generator.manual_seed((self.initial_seed + self.epoch) % 2**64)
        yield from super().__iter__()
        self.epoch += 1
