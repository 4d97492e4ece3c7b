"""Tokens go to their experts' ranks and back, with nothing dropped or padded."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import in_backward
from paceline._torch.compile import eager
from paceline._torch.modules import Wrapped, around_call
from paceline.group.differentiable import all_to_all
from paceline.group.late_checks import user_level
from paceline.parallel.axes import Axes
from paceline.parallel.block_calls import Call
from paceline.parallel.expert.plan import CONTRACT
from paceline.parallel.expert.weights import own_experts
from paceline.parallel.registry import Attempt, queue_of, registry_of
from paceline.parallel.trials import differs, trying_out
from paceline.tensors.device import to_device
from paceline.tensors.rng import torch_draws

# They travel by number, for a rank that only serves the others. 0 is for none.
_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Mixtures:
    """A model's split experts. To a `ForwardContext` they are a sharded model.

    Attributes:
        is_masked: whether this rank's batch must add nothing to the experts' gradients. Other
            ranks' tokens still do, in the same backward pass.
    """

    def __init__(self, axes: Axes, modules: dict[nn.Module, str]) -> None:
        self.comm = axes.gradient
        self.is_masked: Tensor | None = None
        self.registry = registry_of(self.comm)
        self.registry.add_sharded(self.comm)
        self._queue = queue_of(self.comm)
        self._number = self._queue.add(self)
        self._layers = [_Layer(self, axes, *pair) for pair in modules.items()]

    def join(self) -> bool:
        """Before the first collective. Gives whether each rank may run the model as it likes."""
        if (context := self.registry.current) is None:
            return False
        is_queued = context.queue is self._queue
        context.join(self, on_all=context.is_within(self.comm) and not is_queued)
        return is_queued

    def wait_for(self, layer: "_Layer") -> None:
        if not in_backward() and self.join():
            self._queue.wait_for(self._number, self._layers.index(layer))

    def serve(self, event: int) -> None:
        self._layers[event].serve()

    @contextlib.contextmanager
    def masking(self, is_masked: Tensor) -> Iterator[None]:
        self.is_masked = is_masked
        try:
            yield
        finally:
            self.is_masked = None

    def mask(self, gradient: Tensor) -> Tensor | None:
        return None if self.is_masked is None else torch.where(self.is_masked, 0, gradient)

    def store_writes(self, attempt: Attempt) -> bool:
        return False

    def unshared(self, value: Any) -> Any:
        return value

    def release(self) -> None:
        pass


class _Layer:
    """The module itself is called with the tokens that arrive, each with one expert of weight 1."""

    def __init__(self, mixtures: Mixtures, axes: Axes, module: nn.Module, name: str) -> None:
        self._mixtures, self._comm, self._module, self._name = mixtures, axes.expert, module, name
        self._count = len(next(module.parameters()))
        self._signature = inspect.signature(module.forward)
        self._swapped = False  # Whether it takes the weights before the chosen experts.
        self._each = 0  # How many experts a token has.
        self._is_checked = self._has_run = False
        module.forward = Wrapped(module.forward, self._on_own_experts)
        self._call = around_call(module, self._dispatch)

    def serve(self) -> None:
        nothing = torch.empty(0, dtype=torch.long, device=self._comm.device)
        self._exchange(None, nothing)

    @eager
    def _dispatch(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tokens, chosen, weights = self._arguments(args, kwargs)
        self._mixtures.wait_for(self)
        rows, each = tokens.reshape(-1, tokens.shape[-1]), chosen.shape[-1]
        self._each = each
        context, flat = self._mixtures.registry.current, chosen.reshape(-1)
        if context is not None and context.is_idle:  # A dummy batch's would only cost time.
            flat = flat[:0]
        order = flat.argsort(stable=True)
        back = self._exchange(rows[order // each], flat)
        if back.requires_grad:
            back.register_hook(self._mixtures.mask)
        outputs = back.new_zeros(chosen.numel(), back.shape[1]).index_copy(0, order, back)
        weighted = outputs.view(len(rows), each, back.shape[1]) * weights.reshape(-1, each, 1)
        total = weighted.sum(1).to(tokens.dtype).view(tokens.shape)
        if context is not None:
            context.note_output(total)
        return total

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        given = list(self._signature.bind(*args, **kwargs).arguments.values())
        if len(given) == 3 and all(isinstance(one, Tensor) for one in given):
            self._swapped = given[1].is_floating_point()
            tokens, chosen, weights = (given[0], given[2], given[1]) if self._swapped else given
            fits = chosen.shape == weights.shape and not chosen.is_floating_point()
            if fits and chosen.shape[:-1].numel() == tokens.shape[:-1].numel():
                return [tokens, chosen, weights]
        found = [tuple(one.shape) if isinstance(one, Tensor) else one for one in given]
        raise ValueError(f"{self._name} is called with {found}, so it cannot be split. {CONTRACT}")

    def _exchange(self, rows: Tensor | None, chosen: Tensor) -> Tensor:
        """`rows` are sorted by expert. The host must know their numbers, so it waits for those."""
        comm, device, what = self._comm, self._comm.device, f"the tokens for {self._name}"
        counts = torch.bincount(chosen.cpu(), minlength=self._count)
        if len(counts) > self._count:
            raise ValueError(
                f"{self._name} has {self._count} experts, but a token chose number "
                f"{len(counts) - 1}. Give a token that is to be dropped the weight 0."
            )
        casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        kind = [0] * 4
        if rows is not None:
            kind = [rows.shape[1], _DTYPES.index(rows.dtype), _DTYPES.index(casts or None)]
            kind.append(self._swapped)
        with comm.agreed(what):
            table = comm.host.all_gather(torch.cat([counts, torch.tensor(kind, device="cpu")]))
        width, dtype, autocast, swapped = table[:, self._count :].amax(0).tolist()
        if rows is None:
            rows = torch.empty(0, width, dtype=_DTYPES[dtype], device=device)
        asked = table[:, : self._count].reshape(comm.size, comm.size, -1)[:, comm.rank]
        sent, coming = counts.view(comm.size, -1).sum(1).tolist(), asked.sum(1).tolist()
        arrived = all_to_all(comm, what, rows, sent, coming) if width else rows
        numbers = torch.arange(asked.shape[1], device="cpu").repeat(comm.size)
        mine = to_device(numbers.repeat_interleave(asked.flatten())[:, None], device)
        routing = [mine, torch.ones_like(mine, dtype=arrived.dtype)][:: -1 if swapped else 1]
        with torch.autocast(device.type, _DTYPES[autocast], enabled=bool(autocast)):
            outputs = self._call(arrived, *routing).to(arrived.dtype)
        if outputs.shape != arrived.shape:
            raise ValueError(f"{self._name} changes its tokens' width. {CONTRACT}")
        return (
            all_to_all(comm, f"the outputs of {self._name}", outputs, coming, sent)
            if width
            else rows
        )

    def _on_own_experts(self, forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with own_experts(self._module) as weights:
            if self._each and not self._is_checked and not in_backward():
                self._check(forward, args[0], len(weights[0]))
            if not len(args[0]):  # The backward pass must still come here, and reach them.
                return sum((one[:0].sum() for one in weights), args[0])
            if self._has_run or not self._module.training:
                return forward(*args, **kwargs)
            return self._watching_draws(functools.partial(forward, *args, **kwargs))

    def _check(self, forward: Call, like: Tensor, experts: int) -> None:
        """A few tokens, each by itself as the model would send it, and then as they arrive here."""

        def run(tokens: Tensor, *routing: Tensor) -> Tensor:
            output: Tensor = forward(tokens, *routing[:: -1 if self._swapped else 1])
            return output

        count, each = 3, min(self._each, experts)
        with trying_out(self._module):
            tokens = torch.randn(count, like.shape[1], dtype=like.dtype, device=like.device)
            chosen = torch.arange(count * each, device=like.device).view(count, each) % experts
            weights = tokens.new_empty(count, each).uniform_(0.1, 0.4)
            before = torch_draws(like.device)
            want = torch.cat(list(map(run, tokens.split(1), chosen.split(1), weights.split(1))))
            rows, flat = tokens.repeat_interleave(each, 0), chosen.view(-1, 1)
            each_output = run(rows, flat, torch.ones_like(flat, dtype=like.dtype))
            got = (each_output.view(count, each, -1) * weights[..., None]).sum(1)
            if torch_draws(like.device) == before and differs(got, want):
                raise ValueError(
                    f"{self._name} gives another result when each of its rows has one expert of "
                    f"weight 1, so it cannot be split. {CONTRACT} It must take the number of "
                    "experts for a token from its arguments."
                )
        self._is_checked = True

    def _watching_draws(self, run: Call) -> Any:
        self._has_run, before = True, torch_draws(self._comm.device)
        output = run()
        if torch_draws(self._comm.device) != before:
            warnings.warn(
                f"{self._name} draws random numbers, as dropout does. It runs on several "
                "processes' tokens at once, so the masks are not those of one process. For the "
                "same result, apply dropout to its output instead.",
                RuntimeWarning,
                stacklevel=user_level(),
            )
        return output
