"""A block's call on this rank's part of the sequence."""

import dataclasses
import functools
import warnings
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from paceline._torch.autograd import after_backward, in_backward
from paceline._torch.compile import eager
from paceline._torch.tensors import map_operands
from paceline.group import Communicator
from paceline.group.late_checks import user_level
from paceline.parallel.block_calls import (
    Call,
    LeakCheck,
    Recording,
    cache_in,
    hidden_state,
    with_hidden_state,
)
from paceline.parallel.context.arguments import Arguments, TokenArguments
from paceline.parallel.context.attention import Attend, Interception, attend_split
from paceline.parallel.context.probe import Probe, Unsplittable
from paceline.parallel.context.span import Span, SplitSequence, even_sizes
from paceline.tensors.rng import Generators, derive_seed, torch_draws

_LEAST_TOKENS = 2  # Of a rank. Models take a single one for a step of generation.


class SplitBlock:
    """Goes around a block's call. A call that is not split runs whole on every rank."""

    def __init__(self, comm: Communicator, name: str, block: nn.Module, *, is_last: bool) -> None:
        self._comm, self._name, self._block, self._is_last = comm, name, block, is_last
        self._interception = comm.context.attachment(Interception)
        self._arguments = TokenArguments(block)
        self._probe = Probe(block, self._arguments, self._interception, comm.size)
        self._probed: set[bool] = set()  # With gradients, and without.
        unseen = "sees only this process's tokens"
        self._leaks = LeakCheck(name, block, f"context={comm.size}", unseen)
        self._unfilled: WeakSet[Any] = WeakSet()  # The caches that this block has passed over.
        self._has_warned = False

    @eager
    def __call__(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, cache = self._arguments.hidden(args, kwargs), cache_in(args, kwargs)
        if not isinstance(hidden, Tensor) or hidden.dim() != 3:
            found = tuple(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
            raise Unsplittable(self._comm.size, self._name, f"is given {found} first")
        if cache is not None and cache in self._unfilled and not in_backward():
            raise ValueError(
                f"Under context={self._comm.size}, a call with gradients does not fill its "
                "key-value cache, so no later call can use it. Fill it under torch.no_grad()."
            )
        if not self._may_split(cache):
            return self._whole(call, args, kwargs)
        given = _without(cache, args, kwargs)
        if torch.is_grad_enabled() not in self._probed:
            if fault := self._probe.fault(call, given):
                raise Unsplittable(self._comm.size, self._name, fault)
            self._probed.add(torch.is_grad_enabled())
        if cache is not None:
            self._unfilled.add(cache)
        if hidden.shape[1] < _LEAST_TOKENS * self._comm.size:
            return self._whole(call, *given)
        return self._split(call, given, hidden)

    def _may_split(self, cache: Any) -> bool:
        """Generation needs all tokens in its cache, and only transformers' can be recognised."""
        if in_backward() and True not in self._probed:  # A reentrant checkpoint's second run.
            warnings.warn(
                "Blocks under a reentrant checkpoint run whole on every process of the context "
                "axis, which then saves nothing. Pass use_reentrant=False.",
                RuntimeWarning,
                stacklevel=user_level(),
            )
            return False
        if torch.is_grad_enabled():
            return cache is None or not cache.get_seq_length()
        return cache is None and type(self._block).__module__.startswith("transformers.")

    def _whole(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = call(*args, **kwargs)
        self._in_backward_use(None, hidden_state(output))
        return output

    def _split(self, call: Call, given: Arguments, hidden: Tensor) -> Any:
        comm = self._comm
        if isinstance(hidden, SplitSequence) and hidden.is_untouched:
            span, part = hidden.span, hidden.part
        else:  # NCCL does not notice messages of different sizes.
            comm.barrier(f"the splitting of a sequence of shape {tuple(hidden.shape)}")
            span = Span(comm, even_sizes(hidden.shape[1], comm.size))
            part = span.cut(hidden, 1)
            self._in_backward_use(None, part)
        args, kwargs = self._arguments.changed(given, part, span.cut)
        wholes = {name: one for name, one in given[1].items() if kwargs[name] is not one}
        attend = functools.partial(attend_split, dataclasses.replace(span, wholes=wholes))
        if "attentions" in (recording := Recording()):
            raise ValueError(
                f"Under context={comm.size}, no process has all heads' attention maps. Leave "
                "output_attentions out, or use another axis."
            )
        with self._interception.using(attend):
            output = self._with_own_draws(call, args, kwargs)
        result = hidden_state(output)
        self._in_backward_use(attend, result)
        # A custom kernel after the last block could not read a tensor that has no memory.
        whole = span.gather(result) if self._is_last else SplitSequence.of(result, span)

        def gathered(tensor: Tensor) -> Tensor:
            if tensor is part or tensor is result:
                return hidden if tensor is part else whole
            if tensor.shape[:2] == part.shape[:2]:
                return span.gather(tensor)
            if tensor.dim() == 2 and len(tensor) == len(part) * span.own:  # As router logits are.
                return span.gather(tensor.unflatten(0, part.shape[:2])).flatten(0, 1)
            fault = f"also gives a tensor of shape {tuple(tensor.shape)}, which is not by token"
            raise Unsplittable(comm.size, self._name, fault)

        recording.put(map_operands(Tensor, gathered, recording.new()))
        return with_hidden_state(output, whole, functools.partial(map_operands, Tensor, gathered))

    def _with_own_draws(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The ranks' masks must differ, and their generators must stay alike outside the blocks."""
        comm = self._comm
        with Generators() as generators:
            generators.seed(derive_seed(torch_draws(comm.device), comm.rank))
            before = torch_draws(comm.device)
            output = self._leaks.run(call, args, kwargs)
            has_drawn = torch_draws(comm.device) != before
        if has_drawn:
            torch.rand((), device="cpu")  # So that the next call gets another seed.
        if has_drawn and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The blocks draw random numbers, as dropout does. Under context={comm.size} each "
                "process draws its own, so the masks are not those of one process. For the same "
                "result, turn dropout off in the blocks.",
                RuntimeWarning,
                stacklevel=user_level(),
            )
        return output

    def _in_backward_use(self, attend: Attend | None, tensor: Any) -> None:
        """From that tensor's gradient on, checkpointed activations are computed again with it."""

        def hook(_: Tensor) -> None:
            self._interception.set(attend)
            after_backward(functools.partial(self._interception.set, None))

        if isinstance(tensor, Tensor) and tensor.requires_grad:
            tensor.register_hook(hook)


def _without(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return (
        tuple(None if one is cache else one for one in args),
        {name: None if one is cache else one for name, one in kwargs.items()},
    )
