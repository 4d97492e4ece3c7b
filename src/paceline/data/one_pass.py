"""`shard`: one pass over a loader, in which processes may get different numbers of batches."""

from collections.abc import Generator, Iterable
from typing import TypeVar

from paceline.data.sharder import BatchSharder, GlobalBatch
from paceline.data.source import Epoch, Reading
from paceline.data.steps import checked_count
from paceline.group import Group
from paceline.group.group import comm_of
from paceline.tensors.device import to_device

T = TypeVar("T")


def shard(
    world: Group, loader: Iterable[T], *, reading: Reading = "all", epoch: int | None = None
) -> Generator[T, None, None]:
    """This process's batches, on its device: `Group.split` for loaders. Every process calls it.

    Args:
        reading: who reads a stream: "all", "main", or each process its "own".
        epoch: goes to `set_epoch`, and picks the shuffle and the augmentation. Passes with the
            same seed and epoch are the same.
    """
    number = None if epoch is None else checked_count("epoch", epoch, least=0)
    sharder = BatchSharder("shard", world, loader, reading)
    comm = comm_of(world)
    loop = comm.begin_loop()

    def batches() -> Generator[T, None, None]:
        for global_batch in one_batch_per_rank(
            sharder, world.size, Epoch(sharder.seed, number), in_step=False
        ):
            for batch in global_batch.batches:
                with comm.inside_loop(loop):
                    yield to_device(batch, world.device)

    return batches()


def one_batch_per_rank(
    sharder: BatchSharder, ranks: int, epoch: Epoch, *, in_step: bool
) -> Generator[GlobalBatch, None, None]:
    """Global batches of one batch a rank. Their `counts` can be trusted only `in_step`."""
    if sharder.reading == "own" and not in_step:
        for batch in sharder.own_batches(epoch):
            yield GlobalBatch([batch], [1] * ranks)
    else:
        yield from sharder.global_batches(epoch, ranks)
