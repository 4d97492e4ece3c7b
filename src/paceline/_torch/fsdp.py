"""Everything that reaches into torch's FSDP beyond its public methods, for torch 2.11 and later.

A `group` is its record of one unit, and a `record` that of one parameter. A record has the shard,
and from its first gathering on a whole parameter, which is the one that autograd sees.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import unsafe_setattr_param
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from paceline._torch.autograd import after_backward, in_backward, prepend_hook


class Record:
    """One parameter. Its flat memory has each rank's shard in turn, all padded to one length."""

    def __init__(self, record: Any, group: Any) -> None:
        self._record = record
        self._group = group

    @property
    def sharded(self) -> nn.Parameter:
        return self._record.sharded_param  # type: ignore[no-any-return]

    @property
    def whole(self) -> Any:
        return _whole(self._record)

    @property
    def buffer(self) -> Tensor:
        """The flat memory of `whole`, outside autograd."""
        return self._record.all_gather_outputs[0].data  # type: ignore[no-any-return]

    @property
    def count(self) -> int:
        """Of the elements of `whole` that this rank holds."""
        return int(self._record._orig_size.numel())

    @property
    def width(self) -> int:
        """Of each rank's padded shard."""
        return int(self._record.padded_sharded_param_size.numel())

    def take_gradient(self) -> Tensor | None:
        """That of `whole`, where torch has been told not to reduce it."""
        if (whole := self.whole) is None or (gradient := whole.grad) is None:
            return None
        whole.grad = None
        return gradient._local_tensor if isinstance(gradient, DTensor) else gradient

    def is_plain(self) -> bool:
        """A quantized weight is gathered as its library decides."""
        return type(self._record._sharded_param_data) is Tensor

    def is_split(self) -> bool:
        """Whether `whole` is itself a part of a split layer's weight."""
        return bool(self._record.is_dtensor)

    def unflattened(self, flat: Tensor) -> Tensor:
        return flat[: self.sharded.numel()].view(self.sharded.shape).to(self.sharded.dtype)

    def flattened(self, values: Tensor) -> Tensor:
        record, ranks = self._record, self._group._all_gather_process_group
        length = len(record._sharded_param_data) * ranks.size()
        flat = values.new_zeros(length, dtype=record.param_dtype, device=record.device)
        flat[: values.numel()] = values.flatten()
        return flat

    def reattach(self) -> None:
        """After `whole.data = ...`: those values, in the memory that the next gather fills."""
        whole, buffer = self.whole, self.buffer
        if isinstance(whole, DTensor) or whole.data_ptr() == buffer.data_ptr():
            return
        shape = self._record._orig_size
        if (whole.shape, whole.dtype) != (shape, buffer.dtype):
            raise ValueError(
                f"{self._record._param_fqn.removeprefix('model.')} is sharded, so it cannot take "
                f"{whole.dtype} data of shape {tuple(whole.shape)}. Keep its dtype and shape."
            )
        whole.data = buffer[: shape.numel()].view(shape).copy_(whole.detach())

    def gather(self) -> Tensor:
        """What `buffer` holds after a gather, in new memory."""
        record, ranks = self._record, self._group._all_gather_process_group
        shard = record._sharded_param_data.to(record.device, record.param_dtype)
        rows: Tensor = shard.new_empty(ranks.size(), len(shard))
        dist.all_gather(list(rows), shard, ranks)
        return rows.view(-1)

    def store(self, flat: Tensor, where: Tensor) -> None:
        self._record.reset_sharded_param()  # The function may have assigned to `data`.
        shard, ranks = self._record._sharded_param_data, self._group._all_gather_process_group
        mine = slice(ranks.rank() * len(shard), (ranks.rank() + 1) * len(shard))
        shard.copy_(torch.where(where[mine].to(shard.device), flat[mine].to(shard), shard))


class Listener(Protocol):
    """Groups are numbered from the root's, if it has one."""

    def note(self, event: int) -> None:
        """A group's backward pass ends. Parallel branches can end in another order on each rank."""

    def before_gathering(self, number: int) -> None: ...
    def after_gathering(self, records: list[Record]) -> None: ...
    def before_freeing(self, records: list[Record]) -> None: ...
    def is_in_function(self) -> bool:
        """Whether a backward pass is `autograd.grad` inside the user's function."""

    def keeps_graph(self) -> bool:
        """Whether autograd's graph must be that of the plain model."""


class FSDPInternals:
    """A `fully_shard` model's insides, patched so that all ranks reduce alike, in one order.

    Attributes:
        keeps_unsharded: whether the groups that stay gathered from a forward pass to its backward
            pass stay so beyond it too.
    """

    keeps_unsharded = False

    def __init__(self, root: Any, units: list[Any], listener: Listener) -> None:
        self._root = root
        self._modules = [root, *units]
        self._listener = listener
        self._state = root._get_fsdp_state()
        self._states = [module._get_fsdp_state() for module in self._modules]
        self._begun: dict[nn.Module, None] = {}  # The units, in the order that they last began.
        self._groups = [group for state in self._states for group in _groups_of(state)]
        self._records = [record for group in self._groups for record in group.fsdp_params]
        self._torch_sends_unused = hasattr(root, "set_reduce_scatter_unused_params")
        self._is_reducing = False
        # A backward pass that builds a graph reads weights where FSDP has no hook to gather them.
        self._keeps_gathered = False
        self._trainable: dict[Any, bool] = {}  # As both copies of each parameter last were.
        self._root_groups = _groups_of(self._state)
        self.units = [[Record(r, group) for r in group.fsdp_params] for group in self._groups]
        self.records = [record for records in self.units for record in records]
        self._runs: dict[Any, int] = {}  # Of each group since `reshard`, in the order of the first.
        self._on_end: Callable[[int], None] | None = None
        for record in self._records:
            record.reset_sharded_param()
            record._setattr_on_modules = functools.partial(_put_in_place, record)
            record.reset_sharded_param = functools.partial(_follow_module, record)
        self._shards = [record.sharded_param._local_tensor for record in self._records]
        for state in self._states:
            end = state._root_post_backward_final_callback
            state._root_post_backward_final_callback = functools.partial(self._end_backward, end)
        for number, group in enumerate(self._groups):
            group.unshard = functools.partial(self._gather, number, group.unshard)
            group.wait_for_unshard = functools.partial(self._wait, number, group.wait_for_unshard)
            group._to_sharded = functools.partial(self._free, number, group._to_sharded)
            group.pre_backward = functools.partial(self._begin_unit, group.pre_backward)
            group.post_backward = functools.partial(self._end_unit, number, group.post_backward)
            group._register_post_backward_hook = functools.partial(self._watch_inputs, group)

    def enter(self) -> None:
        """What calling the root would do before its `forward`."""
        for number, record in enumerate(self._records):
            if record.sharded_param._local_tensor is not self._shards[number]:  # `data = ...`
                record.reset_sharded_param()
                self._shards[number] = record.sharded_param._local_tensor
        # On a GPU, torch 2.11 fails on a root that is given no argument.
        self._state._pre_forward(self._root, (None,), {})

    def leave(self, output: Any) -> Any:
        return self._state._post_forward(self._root, (), output)

    def note_start(self, unit: nn.Module) -> None:
        self._begun.pop(unit, None)
        self._begun[unit] = None
        for group in _groups_of(unit._get_fsdp_state()):  # type: ignore[operator]
            self._runs[group] = self._runs.get(group, 0) + 1

    def ran_once(self) -> list[int]:
        numbers = {group: number for number, group in enumerate(self._groups)}
        return [numbers[group] for group, runs in self._runs.items() if runs == 1]

    @contextlib.contextmanager
    def telling_ends(self, on_end: Callable[[int], None]) -> Iterator[None]:
        """`on_end` gets the number of each group whose backward pass ends, maybe more than once."""
        self._on_end = on_end
        try:
            yield
        finally:
            self._on_end = None

    def gathered(self) -> Iterator[tuple[nn.Parameter, nn.Parameter]]:
        """Each parameter that has been gathered before: whole, and sharded."""
        for record in self._records:
            if (whole := _whole(record)) is not None:
                yield whole, record.sharded_param

    def holds_gradients(self) -> bool:
        return bool(self.held_gradients())

    def held_gradients(self) -> list[Tensor]:
        held = [record.unsharded_accumulated_grad for record in self._records]
        held += [whole.grad for whole, _ in self.gathered()]
        return [gradient for gradient in held if gradient is not None]

    def serve(self, number: int) -> None:
        """Join a group's all-gather for another rank's sake."""
        group = self._groups[number]
        group.wait_for_unshard()  # It may have been prefetched.
        stays = group.is_unsharded or not group._reshard_after_forward
        with group.use_training_state(TrainingState.IDLE):
            self._free(number, type(group)._to_sharded.__get__(group), at_once=True)
            type(group).unshard(group)
            group.wait_for_unshard()
            if not stays:
                group.reshard()

    def gather_as(self, dtype: torch.dtype | None, chosen: Collection[Tensor]) -> None:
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
        for group in self._groups:
            self._agree_on_freezing(group)
        for module in self._modules:
            module.set_requires_gradient_sync(wanted, recurse=False)
            if self._torch_sends_unused:
                module.set_reduce_scatter_unused_params(wanted, recurse=False)

    def reshard(self) -> None:
        self._keeps_gathered = False
        self._runs.clear()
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
        self._keeps_gathered = False
        if hasattr(self._root, "reset_iter_state"):
            self._root.reset_iter_state()
        else:
            self._reset_by_hand()
        for record in self._records:
            record.unsharded_accumulated_grad = None
        for whole, _ in self.gathered():
            whole.grad = None

    def _gather(self, number: int, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        group = self._groups[number]
        if not group.is_unsharded and group._all_gather_result is None:
            self._listener.before_gathering(number)
        unshard(*args, **kwargs)

    def _wait(self, number: int, wait: Callable[[], None]) -> None:
        group = self._groups[number]
        is_under_way = group._all_gather_result is not None
        wait()
        if is_under_way:
            # A reentrant checkpoint runs it again. torch would never reduce what that adds.
            if group._training_state == TrainingState.POST_BACKWARD:
                group._training_state = TrainingState.PRE_BACKWARD
            for record in group.fsdp_params:  # With the script's attributes.
                record._unsharded_param.__dict__ = record.sharded_param.__dict__
                self._trainable[record] = record.sharded_param.requires_grad
            self._listener.after_gathering(self.units[number])

    def _free(self, number: int, free: Callable[[], None], at_once: bool = False) -> None:
        group = self._groups[number]
        # The root is gathered once, for the whole function.
        inner = in_backward() and group in self._root_groups and self._listener.is_in_function()
        stays = self.keeps_unsharded and not group._reshard_after_forward
        if group.is_unsharded and (at_once or not (self._keeps_gathered or inner or stays)):
            self._listener.before_freeing(self.units[number])
            self._agree_on_freezing(group)
            free()

    def _agree_on_freezing(self, group: Any) -> None:
        """The function may set `requires_grad` of either copy, as peft's `disable_adapter` does."""
        for record in group.fsdp_params:
            if (whole := _whole(record)) is not None:
                shard, was = record.sharded_param, self._trainable[record]
                if was != whole.requires_grad or was != shard.requires_grad:
                    whole.requires_grad = shard.requires_grad = self._trainable[record] = not was

    def _begin_unit(self, pre_backward: Callable[..., None], *args: Any) -> None:
        self._keeps_gathered |= torch.is_grad_enabled()
        pre_backward(*args)

    def _end_unit(self, number: int, post_backward: Callable[..., None], *unused: Any) -> None:
        if self._keeps_gathered:  # More of its gradient may come, until the pass ends.
            return
        if self._is_reducing:
            self._listener.note(number)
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
        if self._on_end is not None:
            self._on_end(number)

    def _watch_inputs(self, group: Any, args: Any, kwargs: Any) -> Any:
        """torch learns of a unit's end from a node that it puts between the unit and its inputs.

        That node adds the unit's gradients of an input apart from the input's others, which rounds
        otherwise. A hook on the newest input serves too, since autograd runs newer nodes first.
        """
        if not self._listener.keeps_graph():
            return type(group)._register_post_backward_hook(group, args, kwargs)
        leaves = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else []
        inputs = [one for one in leaves if isinstance(one, Tensor) and one.requires_grad]
        if computed := {one.grad_fn._sequence_nr(): one for one in inputs if one.grad_fn}:
            # First, since the input may be this very unit's output, whose hook gathers it again.
            prepend_hook(computed[max(computed)], lambda _: group.post_backward())
        elif inputs and in_backward():  # A reentrant checkpoint, which runs a pass of its own.

            def end_with_pass(_: Tensor) -> None:
                handle.remove()
                after_backward(group.post_backward)

            handle = inputs[0].register_hook(end_with_pass)
        return args, kwargs

    def _end_backward(self, end: Callable[[], None]) -> None:
        """A unit whose input needs no gradient waits until now, and that may differ by batch."""
        is_inner = self._listener.is_in_function()
        self._keeps_gathered &= is_inner or torch.is_grad_enabled()
        for unit in reversed(self._begun):
            for group in _groups_of(unit._get_fsdp_state()):  # type: ignore[operator]
                if group._training_state == TrainingState.PRE_BACKWARD:
                    group.post_backward()
        end()
        if is_inner:
            self.enter()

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


def _put_in_place(record: Any, parameter: nn.Parameter) -> None:
    """But not over another tensor, such as pruning or `functional_call` has put there."""
    info = record._module_info
    modules, names = (
        [info.module, *info.shared_modules],
        [info.param_name, *info.shared_param_names],
    )
    for module, name in zip(modules, names, strict=True):
        held = module._parameters.get(name)
        if held is not None and (held is record.sharded_param or held is _whole(record)):
            unsafe_setattr_param(module, name, parameter)


def _follow_module(record: Any) -> None:
    info = record._module_info
    if isinstance(info.module._parameters.get(info.param_name), DTensor):
        type(record).reset_sharded_param(record)


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _whole(record: Any) -> Any:
    return getattr(record, "_unsharded_param", None)
