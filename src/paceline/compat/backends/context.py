"""Prepared models on the context axis, whose ranks must call them with the same inputs."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from paceline._torch.autograd import in_backward
from paceline._torch.compile import eager
from paceline._torch.modules import around_call
from paceline.data.checks import fingerprint_batch
from paceline.group import Communicator
from paceline.model.blocks import main_blocks
from paceline.parallel.block_calls import Call, hidden_state
from paceline.parallel.context.span import SplitSequence

_ranks: WeakKeyDictionary[nn.Module, int] = (
    WeakKeyDictionary()
)  # Of each split model's first block.


def split_over(model: nn.Module) -> int:
    """Over how many ranks an earlier `prepare` has split its sequences."""
    return max(_ranks.get(module, 1) for module in model.modules())


def watch_inputs(model: nn.Module, comm: Communicator) -> None:
    """Call once the back end has split the blocks."""
    if comm.size > 1:
        first, check = next(iter(main_blocks(model).values())), _InputCheck(comm)
        around_call(model, check.around_model)
        around_call(first, check.around_first_block)
        _ranks[first] = comm.size


class _InputCheck:
    """Otherwise attention would mix the ranks' sequences, and nothing would fail.

    It compares only where a call is split, since one that runs whole needs no other rank.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._inputs: Any = None
        self._trained = 0

    def around_model(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._inputs = args, kwargs
        try:
            return call(*args, **kwargs)
        finally:
            self._inputs = None

    @eager
    def around_first_block(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = call(*args, **kwargs)
        if isinstance(hidden_state(output), SplitSequence) and not in_backward():
            self._trained += torch.is_grad_enabled()
            # Reading values waits for a GPU, so in training only calls 1, 2, 4, 8 do.
            if not torch.is_grad_enabled() or self._trained.bit_count() == 1:
                self._compare()
        return output

    def _compare(self) -> None:
        found = self._comm.all_gather("a split model's inputs", fingerprint_batch(self._inputs))
        if len(set(found)) > 1:
            raise ValueError(
                f"Processes {self._comm.ranks} split each sequence between them, by cp_size or "
                "sp_size, but called the model with different inputs. Give them the same whole "
                "batch: prepare the loader, and call set_seed after building the Accelerator."
            )
