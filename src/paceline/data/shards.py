"""`Shards`: a loader made of several streams, which the ranks can read apart."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from paceline.data.source import checked_count, is_loader, set_epoch

T = TypeVar("T")


class Shards(Generic[T]):
    """A loader that takes one batch from each of `count` streams in turn, until all have ended.

    In `Steps`, `shard` and `predict`, a process opens only its own shards, and the sequence is the
    same on any number of processes.

    Args:
        open_shard: gives the stream with that index, an iterable of batches. It is called again in
            each epoch, and must not depend on the process that calls it.
    """

    def __init__(self, open_shard: Callable[[int], Iterable[T]], count: int) -> None:
        if not callable(open_shard):
            raise TypeError(
                f"open_shard is a {type(open_shard).__name__}. Pass a function that takes a "
                "shard's index and returns its batches, as in Shards(lambda i: loaders[i], count)."
            )
        self._open_shard = open_shard
        self._count = checked_count("count", count)
        self._epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """For a loop of your own: it goes to each shard that is opened from now on."""
        self._epoch = checked_count("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[T]:
        streams = deque(self._batches(index) for index in range(self._count))
        while streams:
            for batch in (stream := streams.popleft()):
                streams.append(stream)
                yield batch
                break

    def __repr__(self) -> str:
        return f"Shards(count={self._count})"

    def _batches(self, index: int) -> Iterator[T]:
        yield from self._open(index)

    def _open(self, index: int) -> Iterable[T]:
        loader = self._open_shard(index)
        if not is_loader(loader):
            raise TypeError(
                f"open_shard({index}) returned a {type(loader).__name__}. Return a DataLoader, a "
                "list, or any other iterable that gives batches in a fixed order."
            )
        set_epoch(loader, self._epoch)
        return loader
