"""Trying a block on a few tokens, to see that only attention takes one token to another.

With a stand-in for attention, it runs on some tokens alone, and then on the same ones between NaNs.
A convolution, a recurrence, or a position counted inside the block makes the two runs differ.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import version
from paceline.optim.gradients import HALF
from paceline.parallel.block_calls import Call, Recording, hidden_state
from paceline.parallel.context.arguments import Arguments, TokenArguments
from paceline.parallel.context.attention import Interception, Kernel
from paceline.tensors.rng import Generators

_BEFORE, _TOKENS, _AFTER = 3, 7, 1
_ROUNDING, _NARROW_ROUNDING = 1e-3, 5e-2
_CURE = (
    "It must take a (batch, tokens, width) tensor first, get its positions as arguments, and "
    "attend by F.scaled_dot_product_attention or transformers' attention interface."
)


class Unsplittable(ValueError):
    def __init__(self, size: int, name: str, fault: str) -> None:
        super().__init__(f"context={size} cannot split this model: {name} {fault}. {_CURE}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class Probe:
    def __init__(
        self, block: nn.Module, arguments: TokenArguments, interception: Interception, ranks: int
    ) -> None:
        self._block, self._arguments = block, arguments
        self._interception, self._ranks = interception, ranks

    def fault(self, call: Call, given: Arguments) -> str | None:
        """Every rank of a sharded block calls it. It leaves no trace."""
        hidden, recording = self._arguments.hidden(*given), Recording()
        total = _BEFORE + _TOKENS + _AFTER
        with Generators() as generators, torch.no_grad(), _evaluating(self._block):
            generators.seed(0)
            shape = len(hidden), total, hidden.shape[2]
            noise = torch.randn(shape, dtype=hidden.dtype, device=hidden.device)
            inner = slice(_BEFORE, _BEFORE + _TOKENS)
            among = torch.full_like(noise, math.nan)
            among[:, inner] = noise[:, inner]
            places = torch.arange(total, device=hidden.device) % hidden.shape[1]
            try:
                alone = self._run(call, given, noise[:, inner].clone(), places[inner])
                wider = self._run(call, given, among, places)
            except _Found as found:
                return str(found)
            finally:
                recording.put({})
        if [masks for _, masks in alone] != [masks for _, masks in wider]:
            return "makes its mask or its bias from the number of tokens that it is given"
        is_narrow = hidden.dtype in HALF or torch.is_autocast_enabled(hidden.device.type)
        for (ours, _), (theirs, _) in zip(alone, wider, strict=True):
            error = (ours.float() - theirs[..., inner, :].float()).norm()
            if error.isnan():
                return "mixes tokens outside attention, as a convolution or a recurrence does"
            if error > ours.float().norm() * (_NARROW_ROUNDING if is_narrow else _ROUNDING):
                return "counts its tokens' positions by itself"
        return None

    def _run(
        self, call: Call, given: Arguments, hidden: Tensor, places: Tensor
    ) -> list[tuple[Tensor, list[torch.Size]]]:
        """What attention gets and what the block returns, each with the shapes of any masks."""
        seen: list[tuple[Tensor, list[torch.Size]]] = []

        def attend(
            kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
        ) -> Tensor:
            if any(one.dim() != 4 or one.shape[2] != len(places) for one in (query, key)):
                raise _Found("attends to other tokens than its own, or without a head dimension")
            if (heads := query.shape[1]) < self._ranks:
                raise _Found(f"has fewer attention heads, {heads}, than there are processes")
            tensors = (one for one in options.values() if isinstance(one, Tensor))
            masks = [one.shape for one in tensors if one.is_floating_point() or one.dim() > 2]
            masks += [one.shape for one in [options.get("attn_mask")] if one is not None]
            seen.extend((one, masks) for one in (query, key, value))
            return value.repeat_interleave(heads // value.shape[1], 1)

        args, kwargs = self._arguments.changed(
            given, hidden, lambda tensor, dim: tensor.index_select(dim, places.to(tensor.device))
        )
        buffers = list(map(version, self._block.buffers()))
        with self._interception.using(attend):
            try:
                output = hidden_state(call(*args, **kwargs))
            except (RuntimeError, IndexError, AssertionError) as error:
                if type(error) not in (RuntimeError, IndexError, AssertionError):
                    raise
                raise _Found(f"fails on a part of the sequence ({error})") from error
        if not isinstance(output, Tensor) or output.shape[:-1] != hidden.shape[:-1]:
            raise _Found("does not return a vector for each token")
        if buffers != list(map(version, self._block.buffers())):
            raise _Found("changes its buffers by the tokens that it is given")
        return [*seen, (output, [])]


class _Found(Exception):
    pass


@contextlib.contextmanager
def _evaluating(block: nn.Module) -> Iterator[None]:
    """Without dropout. The flag alone, since some modules do work when their mode changes."""
    training = [module for module in block.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
