"""Trying a block on a few tokens, to see that only attention takes one token to another.

With a stand-in for attention, it runs on some tokens alone, and then on the same ones between NaNs.
A convolution, a recurrence, or a position counted inside the block makes the two runs differ.
"""

import contextlib
import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline._torch.autograd import version
from paceline.group.late_checks import user_level
from paceline.parallel.block_calls import Call, Recording, hidden_state
from paceline.parallel.context.arguments import Arguments, TokenArguments
from paceline.parallel.context.attention import Interception, Kernel
from paceline.parallel.trials import differs, trying_out

_BEFORE, _TOKENS, _AFTER = 3, 7, 1
_CURE = (
    "It must take a (batch, tokens, width) tensor first, get its positions as arguments, and "
    "attend by transformers' attention interface or by F.scaled_dot_product_attention, called "
    "under that name. nn.MultiheadAttention can be split only without masks."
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
        """Every rank of a sharded block calls it."""
        hidden, recording = self._arguments.hidden(*given), Recording()
        total = _BEFORE + _TOKENS + _AFTER
        first, second = (_Counting(len(hidden), length) for length in (_TOKENS, total))
        with trying_out(self._block), _uncompiled():
            shape = len(hidden), total, hidden.shape[2]
            noise = torch.randn(shape, dtype=hidden.dtype, device=hidden.device)
            inner = slice(_BEFORE, _BEFORE + _TOKENS)
            among = torch.full_like(noise, math.nan)
            among[:, inner] = noise[:, inner]
            places = torch.arange(total, device=hidden.device) % hidden.shape[1]
            try:
                alone = self._run(call, given, noise[:, inner].clone(), places[inner], first)
                wider = self._run(call, given, among, places, second)
            except _Found as found:
                return str(found)
            finally:
                recording.put({})
        if [masks for _, masks in alone] != [masks for _, masks in wider]:
            return "makes its mask or its bias from the number of tokens that it is given"
        for (ours, _), (theirs, _) in zip(alone, wider, strict=True):
            if theirs[..., inner, :].isnan().any():
                return "mixes tokens outside attention, as a convolution or a recurrence does"
            if differs(ours, theirs[..., inner, :]):
                return "counts its tokens' positions by itself"
        if suspects := sorted(first.found & second.found):
            warnings.warn(
                f"The blocks use {' and '.join(suspects)} over their tokens. Under "
                f"context={self._ranks} that covers only one process's, so if it gives positions "
                "or a capacity, the result is not that of one process. Pass positions in as an "
                "argument, or use another axis.",
                RuntimeWarning,
                stacklevel=user_level(),
            )
        return None

    def _run(
        self, call: Call, given: Arguments, hidden: Tensor, places: Tensor, watch: "_Counting"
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
        with self._interception.using(attend), watch:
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


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    has_compiler = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if has_compiler else contextlib.nullcontext()


class _Found(Exception):
    pass


class _Counting(TorchFunctionMode):
    """Notes what numbers or accumulates the tokens, which may show only at another length."""

    def __init__(self, batch: int, length: int) -> None:
        super().__init__()
        self.found: set[str] = set()
        self._batch, self._length = batch, length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name == "arange" and len(result) == self._length:
            self.found.add("arange")
        elif name == "cumsum":
            size = result.shape[args[1] if args[1:] else kwargs["dim"]]
            self.found.update(
                ["cumsum"] if size in (self._length, self._batch * self._length) else []
            )
        elif name == "__getitem__" and isinstance(args[0], nn.Parameter):
            self.found.update(["a slice of a weight"] if self._length in result.shape else [])
        return result
