"""Context parallelism: the processes of `grid.context` each run the blocks on a part of a sequence.

Everything outside the blocks, the loss included, runs whole on each of them.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from paceline._torch.modules import NormWithStatistics, around_call
from paceline.group import Communicator, Grid, comm_of
from paceline.group.differentiable import all_gather
from paceline.group.late_checks import user_level
from paceline.parallel.block_calls import blocks_to_split
from paceline.parallel.context.blocks import SplitBlock
from paceline.parallel.context.span import even_sizes
from paceline.parallel.trials import differs, trying_out
from paceline.tensors.rng import torch_draws

_TRIED_TOKENS = 8


def planned_blocks(model: nn.Module, comm: Communicator) -> dict[str, nn.Module]:
    if comm.size == 1:
        return {}
    blocks = blocks_to_split(model, f"context={comm.size}")
    for name, block in blocks.items():
        for path, module in block.named_modules(prefix=name):
            if isinstance(module, NormWithStatistics):
                raise ValueError(
                    f"context={comm.size} cannot split this model: {path}, a "
                    f"{type(module).__name__}, takes statistics over all of a sequence. Use "
                    "another axis."
                )
    return blocks


def split_sequences(blocks: dict[str, nn.Module], comm: Communicator) -> None:
    for number, (name, block) in enumerate(blocks.items(), 1):
        around_call(block, SplitBlock(comm, name, block, is_last=number == len(blocks)))


def sum_over_tokens(grid: Grid, fn: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`fn(*tensors)`, for a function that sums over the second dimension, as a token loss does.

    Each process of `grid.context` calls it in the loss function, and computes only its own part
    of that dimension. So logits that `fn` computes take a share of their memory.
    """
    if not isinstance(grid, Grid):
        raise TypeError(
            f"sum_over_tokens takes a Grid, not a {type(grid).__name__}. Pass what world.grid() "
            "returned."
        )
    shapes = [
        tuple(one.shape) if isinstance(one, Tensor) else type(one).__name__ for one in tensors
    ]
    if len({shape[1:2] for shape in shapes}) != 1 or not all(
        isinstance(shape, tuple) and len(shape) > 1 for shape in shapes
    ):
        raise ValueError(
            f"sum_over_tokens got {shapes}. Pass tensors of shape (batch, tokens, ...), with "
            "equally many tokens."
        )
    comm, length = comm_of(grid.context), tensors[0].shape[1]
    checked = comm.context.attachment(set[tuple[object, bool]])
    key = getattr(fn, "__code__", type(fn)), torch.is_grad_enabled()
    if length and key not in checked:
        _check_sum(fn, tensors, comm.size)
        checked.add(key)
    if comm.size == 1 or length < comm.size:
        return fn(*tensors)
    part = fn(*(one.split(even_sizes(length, comm.size), 1)[comm.rank] for one in tensors))
    wide = part.to(torch.promote_types(part.dtype, torch.float32))
    parts = all_gather(comm, "sum_over_tokens", wide[None], 0, [1] * comm.size)
    return parts.sum(0).to(part.dtype)


def _check_sum(fn: Callable[..., Tensor], tensors: Sequence[Tensor], ranks: int) -> None:
    length, device = tensors[0].shape[1], tensors[0].device
    places = [number * length // _TRIED_TOKENS for number in range(_TRIED_TOKENS)]
    with trying_out():
        before = torch_draws(device)
        halves = places[: _TRIED_TOKENS // 2], places[_TRIED_TOKENS // 2 :]
        whole, first, second = (fn(*(one[:, at] for one in tensors)) for at in (places, *halves))
        has_drawn = torch_draws(device) != before
    if has_drawn and ranks > 1:
        warnings.warn(
            "The function given to sum_over_tokens draws random numbers, so they are not those of "
            "one process. Apply dropout before the call.",
            RuntimeWarning,
            stacklevel=user_level(),
        )
    if not has_drawn and differs(whole, first + second):
        raise ValueError(
            "The function given to sum_over_tokens is not the sum of its results for two halves of "
            "the tokens. Use reduction='sum', and shift the labels before the call."
        )
