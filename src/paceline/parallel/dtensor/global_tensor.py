"""A sharded tensor that a script can treat as the whole one, as it does on one process.

torch's DTensor refuses plain operands, reads a norm from one shard, draws the same numbers for
every shard, and loses a write to a row. Here an operator that works element by element runs on the
shards, a sum or a norm adds up the shards' own, and any other runs on gathered tensors.
"""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.experimental import implicit_replication

from paceline._torch.dtensor import (
    allow_as_data,
    allow_foreach,
    dispatch_to_subclass,
    is_traced,
    reshape_like_local,
    rewrap,
    set_local,
    share_memory,
    signature,
    wrap,
)
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.model.parameters import Successor
from paceline.parallel.dtensor.operands import (
    for_each_tensor,
    is_alike,
    is_replicated,
    is_sharded,
    is_tensor_list,
    shard_of,
    spans_batches,
    tensors_in,
)
from paceline.parallel.dtensor.padding import Padding
from paceline.parallel.registry import registry_of
from paceline.tensors.sharded import fill, is_expert

aten = torch.ops.aten

_WHAT = "an operation on a sharded weight or gradient, which needs every process"
_WRITE_IN_FUNCTION = (
    "The function given to backward or predict writes to a sharded tensor. Each process changes "
    "only its own shard, by its own batches, so the result depends on the number of processes. "
    "Make the change outside the function."
)
_EXPERTS_IN_FUNCTION = (
    "The function given to backward or predict uses split experts' weights outside their module. "
    "Do that outside the function, and for a penalty, use the optimizer's weight_decay."
)
_LINKS = ("_origin", "_owner")
_ALIASES = {"detach", "alias"}
_TRANSPOSES = {"t", "transpose", "permute"}
# They work element by element, though torch does not tag them so.
_BY_ELEMENT = {"copy_", "fill_", "zero_", "_to_copy", "clone", "masked_fill_", "_pin_memory"}
_BY_ELEMENT |= {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
_OVER_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_LIST_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}
_BLANKS = {f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")}


class Owner(Protocol):
    """Of an FSDP weight. In the user's function, each rank writes to a whole copy of its own."""

    def holds(self, tensor: Tensor) -> bool: ...
    def read(self) -> Tensor | None: ...
    def write(self, values: Tensor) -> None: ...


@dataclass
class _Origin:
    """No shard can serve a view, so it is one of a gathered copy, which is kept up to date."""

    sharded: DTensor
    copy: Tensor
    writes: int  # As counted when the copy was made.


class GlobalTensor(Successor, DTensor):
    """Use the subclass that `global_class` gives. Results that all ranks hold are replicated.

    Attributes:
        comm: all the ranks that hold a part.
        writes: how often any sharded tensor of this class was written to.
    """

    __slots__ = ()
    comm: ClassVar[Communicator]
    writes: ClassVar[int] = 0
    _origin: _Origin | None = None
    _owner: Owner | None = None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _Operation(global_class(cls.comm), op, list(args), kwargs or {}).run()

    @classmethod
    def __tensor_unflatten__(cls, *args: Any) -> Any:
        tensor = DTensor.__tensor_unflatten__(*args)
        tensor.__class__ = cls
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__dict__":  # `model.to` swaps in a new tensor's, without the script's own.
            vars(self).update(value)
        else:
            super().__setattr__(name, value)

    @property
    def data(self) -> Tensor:
        return self.detach() if self._origin else Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        """In new memory, since the script may hold the old `data` to put it back later."""
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"A sharded {self.dtype} tensor of shape {tuple(self.shape)} cannot take "
                f"{values.dtype} data of shape {tuple(values.shape)}. Convert or resize the model "
                "before you build its Engine."
            )
        with torch.no_grad():
            if registry_of(self.comm).current is not None:
                values = values.clone()  # It may be this tensor's own old `data`.
            set_local(self, local(self).clone())
            self.copy_(values)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().numpy(force=force)
        array.flags.writeable = is_replicated(self) and self._origin is None  # Or it is a copy.
        return array

    def to_local(self, **options: Any) -> Tensor:
        if is_replicated(self) and not isinstance(self, nn.Parameter):
            warnings.warn(
                "This result of sharded weights or gradients is whole on every process, so "
                "to_local() gives all of it. Do not sum it over the processes.",
                stacklevel=2,
            )
        return super().to_local(**options)

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.dim() else format(self.item(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = made = self.detach().clone().requires_grad_(self.requires_grad)
            own = {name: value for name, value in vars(self).items() if name not in _LINKS}
            vars(made).update(copy.deepcopy(own, memo))
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _bare(self).requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def plain(self) -> Any:
        """All of its values. Every rank calls it, unless it is replicated."""
        return _Operation(global_class(self.comm), aten.alias.default, [], {}).whole(self)


allow_as_data(GlobalTensor)
dispatch_to_subclass(GlobalTensor)


@contextlib.contextmanager
def as_class(tensors: list[Any], kind: type[DTensor]) -> Iterator[None]:
    before = list(map(type, tensors))
    for tensor in tensors:
        tensor.__class__ = kind
    try:
        yield
    finally:
        for tensor, earlier in zip(tensors, before, strict=True):
            tensor.__class__ = earlier


@functools.cache
def global_class(comm: Communicator) -> type[GlobalTensor]:
    kind = type("GlobalTensor", (GlobalTensor,), {"__slots__": (), "comm": comm})
    allow_foreach(kind)
    return kind


class _Misfit(Exception):
    """The operands are not sharded alike."""


class _Operation:
    def __init__(
        self, kind: type[GlobalTensor], op: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self._kind, self._op, self._args, self._kwargs = kind, op, args, kwargs
        self._name, places, self._is_view = signature(op)
        self._targets = [args[at] if at < len(args) else kwargs.get(key) for at, key in places]
        self._written = list(tensors_in(self._targets))
        # In a loss function each rank computes with its own batch, so results are its own.
        registry = registry_of(kind.comm)
        self._context = registry.current
        self._bitwise = registry.has_bitwise
        self._wholes: dict[int, Tensor] = {}
        self._has_met = False

    def run(self) -> Any:
        name, first = self._name, self._args[0]
        if name in _ALIASES and isinstance(first, GlobalTensor):
            return self._alias(first)
        if name in _BLANKS:
            return self._result(self._op(local(first), *self._args[1:], **self._kwargs))
        if torch.Tag.inplace_view in self._op.tags:
            return self._reshaped_in_place(first)
        if self._is_torchs():
            with implicit_replication():
                return self._finish(self._call(_bare), for_each_tensor(self._adopted))
        if self._is_view:
            return self._view(first)
        if self._context is not None and any(map(self._owner_of, self._operands())):
            return self._on_wholes()
        if self._context is None or self._written:
            for route in (self._by_element, self._summed):
                try:
                    return route()
                except _Misfit:
                    continue
        return self._on_wholes()

    def whole(self, tensor: Any) -> Any:
        """A plain tensor with all of the values, gathered once for this operation."""
        if not isinstance(tensor, DTensor):
            return tensor
        origin = getattr(tensor, "_origin", None)
        if origin and (origin.writes != self._kind.writes or self._owner_of(origin.sharded)):
            origin.copy.data.copy_(self.whole(origin.sharded))
            origin.writes = self._kind.writes
        if is_replicated(tensor):
            return local(tensor)
        if id(tensor) not in self._wholes:
            gathered = self._gathered(tensor)  # Other ranks may lack a copy of their own.
            own = owner.read() if (owner := self._owner_of(tensor)) else None
            self._wholes[id(tensor)] = gathered if own is None else gathered.copy_(own)
        return self._wholes[id(tensor)]

    def _owner_of(self, tensor: Any) -> Owner | None:
        owner = None if self._context is None else getattr(tensor, "_owner", None)
        return owner if owner is not None and owner.holds(tensor) else None

    def _gathered(self, tensor: DTensor) -> Tensor:
        comm, shard = self._kind.comm, local(tensor)
        if self._context is not None and is_expert(tensor):
            raise RuntimeError(_EXPERTS_IN_FUNCTION)
        if not self._has_met:
            if self._context is not None and spans_batches(tensor):
                self._context.settle_idle_ranks("on some")
                self._context.reads_shards = True
            comm.barrier(_WHAT)  # A mismatch in the collective itself would abort the process.
            self._has_met = True
        sent = shard.detach().to(comm.gather_device).contiguous()
        with comm.tracked(_WHAT), torch.no_grad():
            parts = wrap(DTensor, sent, tensor.device_mesh, tensor.placements, tensor.shape)
            return parts.full_tensor().to(shard.device).contiguous()

    def _is_torchs(self) -> bool:
        """DTensor's own rules serve a split layer's activations, and code that is made for it."""
        if self._name in _TRANSPOSES:
            if self._bitwise and self._context is None:  # Gathering would lose the strides.
                return False
            return is_sharded(self._args[0]) and not self._owner_of(self._args[0])
        if self._name.startswith("_amp_") or self._name == "is_pinned":
            return True
        spread = [one for one in self._operands() if isinstance(one, DTensor)]
        is_bare = any(type(one) is DTensor for one in spread)
        return is_traced(spread[0]) or (is_bare and not self._written)

    def _operands(self) -> Iterator[Any]:
        return tensors_in([*self._args, *self._kwargs.values()])

    def _alias(self, source: GlobalTensor) -> Any:
        values = local(source).detach()
        alias: Any = rewrap(self._kind, values, source)
        if is_replicated(source):
            share_memory(alias, values)
        vars(alias).update({name: value for name in _LINKS if (value := getattr(source, name))})
        return alias

    def _reshaped_in_place(self, tensor: Any) -> Any:
        if not isinstance(tensor, GlobalTensor) or is_sharded(tensor):
            raise RuntimeError(
                f"{self._name} would reshape a sharded tensor in place. "
                f"Use {self._name.rstrip('_')} and keep its result."
            )
        self._call(self.whole)
        reshape_like_local(tensor)
        return tensor

    def _view(self, source: Any) -> Any:
        whole, origin = self.whole(source), source._origin
        if is_sharded(source):
            origin = _Origin(self._alias(source), whole, self._kind.writes)
        views = self._op(whole, *self._args[1:], **self._kwargs)
        return for_each_tensor(functools.partial(self._replicated, origin=origin))(views)

    def _by_element(self) -> Any:
        name, tags = self._name, self._op.tags
        over_lists = name.startswith(_OVER_LISTS) and name not in _LIST_REDUCTIONS
        known = over_lists or name in _BY_ELEMENT or torch.Tag.pointwise in tags
        if not known or torch.Tag.nondeterministic_seeded in tags:
            raise _Misfit
        values = [*self._args, *self._kwargs.values()]
        rows = zip(*filter(is_tensor_list, values), strict=True) if over_lists else [values]
        leads = [next(filter(is_sharded, row), None) for row in rows]
        if not any(lead is not None for lead in leads):
            raise _Misfit
        written = set(map(id, self._written))

        def share(value: Any, lead: DTensor | None) -> Any:
            if not isinstance(value, Tensor) or (lead is not None and is_alike(value, lead)):
                return local(value)
            if is_sharded(value) or getattr(value, "_origin", None):
                raise _Misfit
            if lead is None or not value.dim():
                return local(value)
            if self._bitwise and not (value.shape == lead.shape and value.is_contiguous()):
                raise _Misfit  # The kernel would go through the whole in another order.
            if (
                id(value) in written
                or torch.broadcast_shapes(value.shape, lead.shape) != lead.shape
            ):
                raise _Misfit
            return shard_of(local(value).expand(lead.shape), lead)

        def shares(value: Any) -> Any:
            if over_lists and is_tensor_list(value):
                return list(map(share, value, leads))
            return share(value, None if over_lists else leads[0])

        def spread(result: Any, lead: DTensor | None) -> Any:
            return self._result(result) if lead is None else rewrap(self._kind, result, lead)

        kwargs = {key: shares(value) for key, value in self._kwargs.items()}
        if self._bitwise and name not in _BY_ELEMENT:
            results = Padding(leads, self._written).call(
                self._op, [*map(shares, self._args)], kwargs
            )
        else:
            results = self._op(*map(shares, self._args), **kwargs)
        if over_lists:
            return self._finish(results, lambda found: list(map(spread, found, leads)))
        return self._finish(results, for_each_tensor(lambda found: spread(found, leads[0])))

    def _summed(self) -> Any:
        """Whole tensors' sums and norms, in one message for each layout."""
        is_norm = self._op in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar)
        is_sum = is_norm or self._op is aten.sum.default
        if self._bitwise or not is_sum or any(self._kwargs.values()):
            raise _Misfit
        tensors, rest = list(tensors_in(self._args[:1])), self._args[1:]
        power = (rest[0] if rest else 2) if is_norm else 1
        # In 16 bits, the rounding of each part would show.
        exact = all(is_sharded(t) and t.dtype in (torch.float32, torch.float64) for t in tensors)
        if not (exact and 0 < power < math.inf) or any(one is not None for one in rest[1:]):
            raise _Misfit
        layouts: dict[Any, list[DTensor]] = {}
        for tensor in tensors:
            layout = tensor.device_mesh, tensor.placements, tensor.dtype, tensor.device
            layouts.setdefault(layout, []).append(tensor)
        found: dict[int, Tensor] = {}
        for (mesh, placements, _, _), alike in layouts.items():
            shards = list(map(local, alike))
            parts = torch.stack(
                torch._foreach_norm(shards, power) if is_norm else [shards[0].sum()]
            )
            pending = tuple(one if one.is_replicate() else Partial() for one in placements)
            totals = self._gathered(wrap(DTensor, parts**power, mesh, pending)) ** (1 / power)
            found.update(zip(map(id, alike), totals.unbind(), strict=True))
        return for_each_tensor(lambda tensor: self._result(found[id(tensor)].clone()))(
            self._args[0]
        )

    def _on_wholes(self) -> Any:
        results = self._call(self.whole)
        for target in self._written:
            if origin := getattr(target, "_origin", None):
                self._store(origin.sharded, origin.copy)
            elif is_sharded(target):
                self._store(target, self.whole(target))
        return self._finish(results, for_each_tensor(self._result))

    def _store(self, target: DTensor, whole: Tensor) -> None:
        if owner := self._owner_of(target):
            owner.write(whole)
        else:
            fill(target, whole)

    def _call(self, change: Callable[[Any], Any]) -> Any:
        each = for_each_tensor(change)
        return self._op(*each(self._args), **{k: each(v) for k, v in self._kwargs.items()})

    def _finish(self, results: Any, wrapped: Callable[[Any], Any]) -> Any:
        """An operator that writes returns what it wrote to."""
        if any(is_sharded(one) or getattr(one, "_origin", None) for one in self._written):
            self._kind.writes += 1
            if self._context is not None and not all(map(self._is_own_to_write, self._written)):
                warnings.warn(_WRITE_IN_FUNCTION, RuntimeWarning, stacklevel=1)
        if results is None or not self._written:
            return results if results is None else wrapped(results)
        return tuple(self._targets) if isinstance(results, tuple) else self._targets[0]

    def _is_own_to_write(self, target: Any) -> bool:
        target = target._origin.sharded if getattr(target, "_origin", None) else target
        return not (is_sharded(target) and spans_batches(target)) or bool(self._owner_of(target))

    def _result(self, result: Tensor) -> Tensor:
        return self._replicated(result) if self._context is None else result

    def _replicated(self, result: Tensor, origin: _Origin | None = None) -> Tensor:
        mesh = next(one.device_mesh for one in self._operands() if isinstance(one, DTensor))
        tensor = wrap(self._kind, result, mesh, (Replicate(),) * mesh.ndim)
        if result.layout is torch.strided:
            share_memory(tensor, result)
        if origin is not None:
            tensor._origin = origin  # type: ignore[attr-defined]
        return tensor

    def _adopted(self, result: Any) -> Any:
        if type(result) is DTensor and self._name in _TRANSPOSES:
            result.__class__ = self._kind
        return result


def _bare(tensor: Any) -> Any:
    return rewrap(DTensor, local(tensor), tensor) if isinstance(tensor, GlobalTensor) else tensor
