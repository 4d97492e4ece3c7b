"""FSDP's root, which is gathered while the user's function runs, and the dtype of each gather."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import in_backward, is_view
from paceline._torch.compile import eager
from paceline._torch.fsdp import FSDPInternals, Record
from paceline._torch.tensors import has_storage, local, storage_id
from paceline.group import Communicator
from paceline.model.blocks import transformers_models
from paceline.model.parameters import holders
from paceline.model.replicas import WriteMerger
from paceline.parallel.fsdp.writes import GatheredWrites
from paceline.parallel.registry import Attempt, ModelRegistry, queue_of
from paceline.parallel.root import Holder, ShardedRoot
from paceline.tensors.memory import may_overlap
from paceline.tensors.nested import map_tensors

# Smaller layers save little, and are the gates and heads that models run with autocast off.
_LARGE = 1 << 16
_ROUNDING = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
# A `GatherQueue`'s first events open the root under each autocast. The rest gather a unit each.
_OPENINGS = (None, torch.bfloat16, torch.float16)


class FSDPRoot(ShardedRoot):
    _stays_open = True

    def __init__(
        self,
        comm: Communicator,
        holder: Holder,
        units: list[nn.Module],
        *,
        gather_float32: bool,
        bitwise: bool,
    ) -> None:
        super().__init__(comm, holder)
        self.internals = FSDPInternals(holder, units, self)
        merger = WriteMerger(comm, holder.model, bitwise=bitwise)
        self._writes = GatheredWrites(comm, merger, self.internals.records, self._join)
        self._queue = queue_of(comm)
        self._number = self._queue.add(self) if comm.size > 1 else 0
        self.awaits_backward = False
        # A model may use a weight in ways that autocast does not round.
        self._rounded = set() if gather_float32 or bitwise else _rounded_by_autocast(holder.model)
        self._dtype: torch.dtype | None = None  # That in which those are gathered.
        chosen = set(units)
        inside = {part for unit in units for part in unit.modules()} - chosen
        for name, module in holder.model.named_modules():
            if module not in inside and next(module.parameters(), None) is not None:
                self._watch(module, f"the sharded unit {name}" if module in chosen else None)
        for _, inner in transformers_models(holder.model):
            if hasattr(inner, "generate"):
                inner.generate = functools.wraps(inner.generate)(self._unsynced(inner.generate))

    def store_writes(self, attempt: Attempt) -> bool:
        return self._writes.store(attempt)

    def keep_gathered(self, wanted: bool) -> None:
        """For the next microbatch. A weight that was written to has other values in its shards."""
        self.internals.keeps_unsharded = wanted and not self._writes.stored

    def unshared(self, value: Any) -> Any:
        freed = {storage_id(local(whole)) for whole, _ in self.internals.gathered()}
        return _with_copies(
            value, lambda part: has_storage(part) and storage_id(local(part)) in freed
        )

    def serve(self, event: int) -> None:
        if event >= len(_OPENINGS):
            self.internals.serve(event - len(_OPENINGS))
        else:
            self._join()
            super()._open(_OPENINGS[event])

    def before_gathering(self, number: int) -> None:
        if self._is_open and self._is_queued():
            self._queue.wait_for(self._number, len(_OPENINGS) + number)

    def after_gathering(self, records: list[Record]) -> None:
        self._writes.after_gathering(records)

    def before_freeing(self, records: list[Record]) -> None:
        self._writes.before_freeing(records)

    def is_in_function(self) -> bool:
        context = self._registry.current
        return self._is_open and (context is None or context.is_running)

    def keeps_graph(self) -> bool:
        return self._registry.has_bitwise

    def explain(self, error: RuntimeError) -> None:
        """Add the fix to what torch says where a model does not suit these settings."""
        if self._dtype is not None and re.search(
            "dtype|scalar type|should be the same", str(error)
        ):
            error.add_note(
                f"Large layers are gathered in {self._dtype}, as autocast rounds them. If one runs "
                "with autocast off, pass FSDP(gather_float32=True)."
            )

    def _join(self) -> None:
        if (context := self._registry.current) is not None:
            context.join(self, on_all=False)

    def _is_queued(self) -> bool:
        context = self._registry.current
        return context is not None and context.queue is self._queue and self._number > 0

    def _unsynced(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """transformers would count tokens across the ranks, which then must generate as often."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return generate(*args, **kwargs | ({"synced_gpus": False} if self._is_queued() else {}))

        return call

    def _open(self, dtype: torch.dtype | None) -> None:
        if self._is_queued():
            self._queue.wait_for(self._number, _OPENINGS.index(dtype))
        if not self._is_open:  # Unless another rank has asked for that first.
            super()._open(dtype)

    def _enter(self, dtype: torch.dtype | None) -> None:
        exact = self._rounded & self._writes.stored  # A write must not be rounded.
        if exact and self._gather_as(None, exact):
            self._rounded -= exact
        wanted = dtype if self._rounded else None
        if wanted != self._dtype and self._gather_as(wanted, self._rounded):
            self._dtype = wanted
        self.internals.enter()
        self.awaits_backward |= torch.is_grad_enabled()

    def _gather_as(self, dtype: torch.dtype | None, chosen: set[Tensor]) -> bool:
        is_in_use = self.awaits_backward or self.internals.keeps_unsharded
        if is_free := not (is_in_use or self.internals.holds_gradients()):
            self.internals.gather_as(dtype, chosen)
        return is_free

    def _leave(self, output: Any) -> Any:
        return self.internals.leave(own_outputs(self._registry, output))

    def _free(self) -> None:
        self.internals.reshard()
        self._writes.forget()
        self.awaits_backward = False

    @eager
    def _before_unit(self, label: str, unit: nn.Module, args: Any) -> None:
        super()._before_unit(label, unit, args)
        if not in_backward():
            self.internals.note_start(unit)

    @eager
    def _close_after(self, output: Any) -> Any:
        if output is not None:  # Or the call has raised, perhaps on this rank alone.
            self.store_writes("usual")
        output = self.close(output)
        if not self.awaits_backward:
            self._free()
        return output


def own_outputs(registry: ModelRegistry, output: Any) -> Any:
    """FSDP hooks its backward pass on a unit's outputs. Changing a view in place drops the hook."""
    if not torch.is_grad_enabled():
        return output
    copy = _copy_with_gaps if registry.has_bitwise else Tensor.clone
    return _with_copies(output, lambda part: part.requires_grad and is_view(part), copy)


def _copy_with_gaps(view: Tensor) -> Tensor:
    """Strides decide which kernel runs next, and `clone` keeps them only where there is no gap."""
    if type(view) is not Tensor or view.layout is not torch.strided or may_overlap(view):
        return view.clone()
    return view.new_empty_strided(view.shape, view.stride()).copy_(view)


def _with_copies(
    output: Any, wanted: Callable[[Tensor], bool], copy: Callable[[Tensor], Tensor] = Tensor.clone
) -> Any:
    copies: dict[int, Tensor] = {}

    def own(part: Any) -> Any:
        if not (isinstance(part, Tensor) and wanted(part)):
            return part
        if id(part) not in copies:
            copies[id(part)] = copy(part)
        return copies[id(part)]

    owned = map_tensors(own, output)
    return owned if copies else output


def _rounded_by_autocast(model: nn.Module) -> set[Tensor]:
    """The weights that can be gathered in autocast's dtype without changing the result.

    Autocast rounds them anyway, and keeps each rounded copy for the backward pass. Gathered in
    float32, the whole model would so pile up on every rank. Norms and embeddings stay in float32.
    """
    return {
        parameter
        for parameter, places in holders(model).items()
        if isinstance(parameter, nn.Parameter) and parameter.dtype == torch.float32
        if parameter.numel() >= _LARGE and all(_rounds(*place) for place in places)
    }


def _rounds(module: nn.Module, name: str) -> bool:
    forward = type(module).forward
    if forward is nn.MultiheadAttention.forward:
        return name.endswith("proj_weight")
    gpt2_linear = getattr(forward, "__qualname__", "") == "Conv1D.forward"
    return name == "weight" and (gpt2_linear or forward in _ROUNDING)
