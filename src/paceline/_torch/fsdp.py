"""Everything that reaches into torch's FSDP beyond its public methods, for torch 2.11 and later.

A `group` is its record of one unit, and a `record` that of one parameter. A record has the shard,
and from its first gathering on a whole parameter, which is the one that autograd sees.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


class FSDPInternals:
    """A `fully_shard` model's insides, patched so that all ranks reduce alike, in one order.

    `note` is told each unit's number as its backward pass ends, since parallel branches can still
    end out of order.
    """

    def __init__(self, root: Any, units: list[Any], note: Callable[[int], None]) -> None:
        self._root = root
        self._modules = [root, *units]
        self._note = note
        self._state = root._get_fsdp_state()
        self._states = [module._get_fsdp_state() for module in self._modules]
        self._begun: dict[nn.Module, None] = {}  # The units, in the order that they last began.
        self._groups = [group for state in self._states for group in _groups_of(state)]
        self._records = [record for group in self._groups for record in group.fsdp_params]
        self._torch_sends_unused = hasattr(root, "set_reduce_scatter_unused_params")
        self._is_reducing = False
        for state in self._states:
            end = state._root_post_backward_final_callback
            state._root_post_backward_final_callback = functools.partial(self._end_backward, end)
        for number, group in enumerate(self._groups):
            group.post_backward = functools.partial(self._end_unit, number, group.post_backward)

    def enter(self) -> None:
        """What calling the root would do before its `forward`."""
        # On a GPU, torch 2.11 fails on a root that is given no argument.
        self._state._pre_forward(self._root, (None,), {})

    def leave(self, output: Any) -> Any:
        return self._state._post_forward(self._root, (), output)

    def note_start(self, unit: nn.Module) -> None:
        self._begun.pop(unit, None)
        self._begun[unit] = None

    def gathered(self) -> Iterator[tuple[nn.Parameter, nn.Parameter]]:
        """Each parameter that has been gathered before: whole, and sharded."""
        for record in self._records:
            if (whole := _whole(record)) is not None:
                yield whole, record.sharded_param

    def holds_gradients(self) -> bool:
        held = any(record.unsharded_accumulated_grad is not None for record in self._records)
        return held or any(whole.grad is not None for whole, _ in self.gathered())

    def gather_as(self, dtype: torch.dtype | None, chosen: set[nn.Parameter]) -> None:
        """Gather the `chosen` shards in `dtype` from now on. No gradient may be held."""
        self.reshard()
        self._state._lazy_init()  # It sets every record's dtype, once.
        for record in (record for record in self._records if record.sharded_param in chosen):
            record.param_dtype = dtype
            record.all_gather_outputs = []
            vars(record).pop("_unsharded_param", None)

    def set_reducing(self, wanted: bool) -> None:
        """Whether backward passes reduce-scatter, with zeros for the unused parameters."""
        self._is_reducing = wanted
        for module in self._modules:
            module.set_requires_gradient_sync(wanted, recurse=False)
            if self._torch_sends_unused:
                module.set_reduce_scatter_unused_params(wanted, recurse=False)

    def reshard(self) -> None:
        for module in self._modules:
            module.reshard()
        # FSDP empties these after a backward pass only; a long prediction would pile them up.
        getattr(self._state._comm_ctx, "post_forward_order", []).clear()
        for group in self._groups:
            group._post_forward_indices.clear()

    def reset(self) -> None:
        """After an error, wherever in a pass it came."""
        if self._state._is_root is None:  # It has never run.
            return
        if hasattr(self._root, "reset_iter_state"):
            self._root.reset_iter_state()
        else:
            self._reset_by_hand()
        for record in self._records:
            record.unsharded_accumulated_grad = None
        for whole, _ in self.gathered():
            whole.grad = None

    def _end_unit(self, number: int, post_backward: Callable[..., None], *unused: Any) -> None:
        if self._is_reducing:
            self._note(number)
        for record in self._groups[number].fsdp_params:
            if (whole := _whole(record)) is None or record.unsharded_accumulated_grad is not None:
                continue
            # Sums are not rounded, as the weight may have been. torch's own zeros would be.
            dtype = record.sharded_param.dtype
            is_rounded = whole.dtype != dtype
            lacks_zeros = self._is_reducing and (is_rounded or not self._torch_sends_unused)
            if whole.grad is not None and is_rounded:
                record.unsharded_accumulated_grad, whole.grad = whole.grad.to(dtype), None
            elif whole.grad is None and lacks_zeros and whole.requires_grad:
                record.unsharded_accumulated_grad = torch.zeros_like(whole, dtype=dtype)
        post_backward(*unused)

    def _end_backward(self, end: Callable[[], None]) -> None:
        """A unit whose input needs no gradient waits until now, and that may differ by batch."""
        for unit in reversed(self._begun):
            for group in _groups_of(unit._get_fsdp_state()):  # type: ignore[operator]
                if group._training_state == TrainingState.PRE_BACKWARD:
                    group.post_backward()
        end()

    def _reset_by_hand(self) -> None:
        """For the versions of torch that have no method for it."""
        for state in self._states:
            state._training_state = TrainingState.IDLE
        for group in self._groups:
            group._training_state = TrainingState.IDLE
            group.finalize_backward()  # It waits for whatever is under way.
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        self.reshard()


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _whole(record: Any) -> Any:
    return getattr(record, "_unsharded_param", None)
