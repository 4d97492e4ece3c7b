"""The root of a model with sharded weights, under FSDP or ZeRO-3.

Both libraries begin their work when the root's `forward` is called. Here the root is a private
holder of the model, opened and closed by hand, so that any method of the model may be used.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import hooks_of, in_backward
from paceline._torch.compile import eager
from paceline.group import Communicator
from paceline.parallel.registry import Attempt, extend_trace, registry_of
from paceline.tensors.sharded import call_on_whole, is_expert

NO_SPARSE = "Sparse gradients cannot be sharded. Attempt sparse=False, or use DDP."


class Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> None:
        """FSDP wants one. The model is called directly."""


class ShardedRoot(ABC):
    """Opened by its own engine, or else by the first call of one of the model's modules.

    Attributes:
        reached: the ids of the watched parameters that got a real gradient.
    """

    # Whether, in another engine's function, it stays open after the module that opened it returns.
    _stays_open: bool

    def __init__(self, comm: Communicator, holder: Holder) -> None:
        self.is_muted = False
        self.reached: set[int] = set()
        self.comm = comm
        self._holder: Any = holder
        self._registry = registry_of(comm)
        self._registry.add_sharded(comm)
        self._is_open = False
        self._opened_by: nn.Module | None = None  # Whose return closes it.

    @abstractmethod
    def _enter(self, dtype: torch.dtype | None) -> None:
        """What calling the holder would do before its `forward`."""

    @abstractmethod
    def _leave(self, output: Any) -> Any: ...

    @abstractmethod
    def _free(self) -> None:
        """Drop whatever is still gathered."""

    def open(self, dtype: torch.dtype | None = None) -> None:
        """For a call under an autocast to `dtype`, or under none."""
        if not self._is_open:
            if (context := self._registry.current) is not None:
                context.join(self, on_all=self._is_traced())
            self._open(dtype)

    def _open(self, dtype: torch.dtype | None) -> None:
        with self.comm.tracked("a sharded model's forward pass"):
            self._enter(dtype)
        self._is_open = True

    def store_writes(self, attempt: Attempt) -> bool:
        return False

    def unshared(self, value: Any) -> Any:
        return value

    def close(self, output: Any = None) -> Any:
        """A backward pass through what it returns begins and ends the library's own."""
        if not self._is_open:
            return output
        self._is_open, self._opened_by = False, None
        return self._leave(output)

    def release(self) -> None:
        self.close()
        self._free()

    def note(self, event: object) -> None:
        """Add to the order of events that the ranks compare at the end of the call."""
        if (context := self._registry.current) is not None and self._is_traced():
            context.trace = extend_trace(context.trace, event)

    def _is_queued(self) -> bool:
        """Whether each rank may run the model as often as it likes."""
        return False

    def _is_traced(self) -> bool:
        """Whether all ranks that call the current function must run this model alike."""
        context = self._registry.current
        return context is not None and context.is_within(self.comm) and not self._is_queued()

    def watch_gradient(self, leaf: Tensor, stored: Tensor) -> None:
        """`stored` is the parameter that the script sees, and may have put hooks on."""
        placements = getattr(leaf, "placements", None)
        hook = functools.partial(self.on_gradient, stored, leaf is not stored, placements)
        leaf.register_hook(hook)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Watched gradients become zeros, as for a dummy batch."""
        self.is_muted = True
        try:
            yield
        finally:
            self.is_muted = False

    def on_gradient(
        self, stored: Tensor, is_copy: bool, placements: Any, gradient: Tensor | None
    ) -> Tensor | None:
        """A tensor hook, which runs the script's own. None leaves the gradient as it is."""
        if gradient is None:
            return None
        if gradient.is_sparse:
            raise ValueError(NO_SPARSE)
        changed = gradient
        # For a dummy batch too, since a hook may compute with sharded tensors.
        for hook in list((hooks_of(stored).on_gradient or {}).values()) if is_copy else ():
            returned = call_on_whole(hook, placements, changed.to(stored.dtype))
            changed = changed if returned is None else returned
        if not self.is_muted:
            self.reached.add(id(stored))
        elif not is_expert(stored):  # Theirs come from other ranks' tokens.
            return torch.zeros_like(gradient)
        return None if changed is gradient else changed.to(gradient.dtype)

    def _watch(self, module: nn.Module, label: str | None) -> None:
        """A `label` names a module that gathers weights, and so must run on every rank."""
        before: Any = self._before if label is None else functools.partial(self._before_unit, label)
        module.register_forward_pre_hook(before, prepend=True)
        module.register_forward_hook(self._after, always_call=True)

    # In an open root these two do nothing, which compiled code sees without leaving its graph.
    def _before(self, module: nn.Module, args: Any) -> None:
        if not self._is_open:
            self._open_for(module)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._close_after(output) if module is self._opened_by else None

    @eager
    def _before_unit(self, label: str, unit: nn.Module, args: Any) -> None:
        if not in_backward():  # There, activations are being recomputed.
            self._before(unit, args)
            if not self._is_queued():
                self.comm.advance(label)
                self.note(label)

    @eager
    def _open_for(self, module: nn.Module) -> None:
        if not in_backward():
            device = self.comm.device.type
            casts = torch.is_autocast_enabled(device)
            self.open(torch.get_autocast_dtype(device) if casts else None)
            if not self._stays_open or self._registry.current is None:
                self._opened_by = module

    @eager
    def _close_after(self, output: Any) -> Any:
        return self.close(output)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise TypeError(
            "A sharded model cannot be copied. Copy it before you build its Engine, and give the "
            "copy an Engine of its own."
        )
