"""ZeRO-1: each process keeps the optimizer's state for a share of every parameter, and updates it.

The optimizer stays the user's own, with the model's parameters in its groups. Hooks put the shares
in their place during a step, and show its state to checkpoints as parts of whole tensors.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.optim import prepend_step_post_hook
from paceline.group import Communicator
from paceline.group.transport import Transport
from paceline.optim import optimizers, step
from paceline.optim.optimizers import works_by_element
from paceline.optim.state import laid_out_alike
from paceline.parallel.backend import Setup
from paceline.parallel.ddp.backend import DDPBackend
from paceline.parallel.ddp.reducer import fill_buckets
from paceline.tensors.absent import is_absent
from paceline.tensors.determinism import VECTOR_WIDTH
from paceline.tensors.device import Number
from paceline.tensors.memory import is_dense
from paceline.tensors.sharded import ShardedValue

if TYPE_CHECKING:
    from paceline.parallel.ddp import DDP
    from paceline.parallel.dtensor.optimizer_state import StateSharding

_ALIGNMENT = 16  # Elements. Fused optimizers are slower on a tensor that is not aligned.


def check_shardable(setup: Setup) -> None:
    if not setup.optimizers:
        raise ValueError("shard_optimizer=True, but there is no optimizer. Leave it out.")


class ShardedOptimizerBackend(DDPBackend):
    def __init__(self, setup: Setup, strategy: "DDP") -> None:
        super().__init__(setup, strategy)
        self._shardings = list(map(self._sharding, self.optimizers))
        self.state.targets = {one.optimizer: one.target for one in self._shardings}

    def update(self, clip_factor: Number | None, skip: Tensor | None = None) -> None:
        if clip_factor is not None:
            self.scale_gradients(clip_factor)
        for sharding in self._shardings:
            with sharding.stepping():
                step.step(sharding.optimizer, skip)

    def _sharding(self, optimizer: Optimizer) -> "OptimizerSharding | StateSharding":
        if works_by_element(optimizer, vendors=False):
            alignment = VECTOR_WIDTH if self.bitwise else _ALIGNMENT
            return OptimizerSharding(
                self.comm, optimizer, self._sparse, self._bucket_bytes, alignment
            )
        # DTensor takes most of a second to import.
        from paceline.parallel.dtensor.optimizer_state import StateSharding

        return StateSharding(self.comm, optimizer)


@dataclass(frozen=True, slots=True)
class Share:
    """One process's range of a tensor's elements, in the order in which they lie in memory.

    Attributes:
        order: the tensor's axes, outermost in memory first.
        width: of every process's range. The last one's also takes what is left over.
    """

    shape: torch.Size
    order: tuple[int, ...]
    width: int
    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor, rank: int, size: int, alignment: int) -> "Share | None":
        """None where the tensor is too small to divide, or has gaps."""
        width = tensor.numel() // (size * alignment) * alignment
        if not width or not is_dense(tensor):
            return None
        order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        stop = tensor.numel() if rank == size - 1 else (rank + 1) * width
        return cls(tensor.shape, order, width, rank * width, stop)

    def flatten(self, whole: Tensor) -> Tensor:
        """A view of the tensor that was divided."""
        return whole.detach().permute(self.order).view(-1)

    def view(self, whole: Tensor) -> Tensor:
        return self.flatten(whole)[self.start : self.stop]

    def take(self, like: Tensor) -> Tensor:
        """The same elements of a tensor of this shape, with any strides. It may be a copy."""
        if like.is_sparse:  # SparseAdam updates just the elements that are stored, zeros included.
            stored = like.coalesce().clone()
            stored.values().fill_(1)
            mask = self.take(stored.to_dense()).to_sparse()
            return self.take(like.to_dense()).sparse_mask(mask)
        return like.detach().permute(self.order).reshape(-1)[self.start : self.stop]


class SavedShare(ShardedValue):
    """A share's values, as a checkpoint sees them: parts of a tensor of the whole shape."""

    def __init__(self, share: Share, values: Tensor) -> None:
        stored = ShardedValue.flat([share.shape[axis] for axis in share.order], share.start, values)
        back = [share.order.index(axis) for axis in range(len(share.order))]
        shards = [([at[axis] for axis in back], part.permute(back)) for at, part in stored.shards]
        super().__init__(share.shape, values.dtype, shards)
        self.share = share
        self.values = values

    def __setstate__(self, state: dict[str, Any]) -> None:
        SavedShare.__init__(self, state["share"], state["values"])  # The rest are views of these.


def exchange(transport: Transport, tensors: Sequence[Tensor], shares: Sequence[Share]) -> None:
    """Give every process every other's share of `tensors`, which have one dtype, in one message."""
    size = transport.size
    flats = [share.flatten(tensor) for tensor, share in zip(tensors, shares, strict=True)]
    # All send as much as the last process has, so that one copy puts a tensor's shares in place.
    sent = [
        flat[share.start : share.start + len(flat) - (size - 1) * share.width]
        for flat, share in zip(flats, shares, strict=True)
    ]
    message = torch.cat(sent) if len(sent) > 1 else sent[0]
    rows = transport.all_gather(message.view(torch.uint8)).view(message.dtype)
    columns = rows.split([len(part) for part in sent], dim=1)
    for flat, share, received in zip(flats, shares, columns, strict=True):
        even = size * share.width
        flat[:even].view(size, -1).copy_(received[:, : share.width])
        if even < len(flat):
            flat[even:].copy_(received[-1, share.width :])


class OptimizerSharding:
    """`optimizer.state[parameter]` holds flat shares. `whole` are ids of those not to divide."""

    def __init__(
        self,
        comm: Communicator,
        optimizer: Optimizer,
        whole: set[int],
        message_bytes: float,
        alignment: int,
    ) -> None:
        self._alignment = alignment
        self._comm = comm
        self.optimizer = optimizer
        self._whole = whole
        self._message_bytes = message_bytes
        self._shares: dict[Tensor, Share | None] = {}
        self._set_aside: tuple[list[list[Tensor]], Any] | None = None
        self._proxies: dict[Tensor, Tensor] = {}
        for parameter, state in optimizer.state.items():
            state.update(self._taken(parameter, state))
        optimizer.register_step_pre_hook(self._before_step)
        # The user's own hooks, such as a moving average's, must find the weights whole.
        prepend_step_post_hook(optimizer, self._after_step)
        optimizer.register_state_dict_post_hook(self._after_state_dict, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        vars(optimizer)[optimizers.SHARDED_MARK] = True

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """The step may fail between the hooks."""
        try:
            yield
        finally:
            self.put_back()

    def target(self, parameter: Tensor, key: str, value: Any) -> Any:
        """For a checkpoint to fill: room for this rank's share alone."""
        share = self._share(parameter)
        if share is None or not _is_like(value, parameter):
            return laid_out_alike(self.optimizer, parameter, key, value)
        live = self.optimizer.state.get(parameter, {}).get(key)
        if live is None or live.dtype != value.dtype:
            live = parameter.new_empty(share.stop - share.start, dtype=value.dtype)
        return SavedShare(share, live)

    def put_back(self) -> None:
        """Give the optimizer the model's parameters again, with any state that the step made."""
        if self._set_aside is None:
            return
        optimizer, (members, state) = self.optimizer, self._set_aside
        for group, parameters in zip(optimizer.param_groups, members, strict=True):
            group["params"] = parameters
        for parameter, proxy in self._proxies.items():
            if values := optimizer.state.get(proxy):
                state[parameter] = values
        optimizer.state, self._set_aside, self._proxies = state, None, {}

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if any(closure is not None for closure in (*args[1:], *kwargs.values())):
            raise TypeError("A sharded optimizer takes no closure. Run backward, and then step.")
        self.put_back()
        members, state = [group["params"] for group in optimizer.param_groups], optimizer.state
        proxies = {p: self._proxy(p) for group in members for p in group if p.grad is not None}
        self._set_aside, self._proxies = (members, state), proxies
        for group in optimizer.param_groups:
            group["params"] = [proxies[p] for p in group["params"] if p in proxies]
        optimizer.state = defaultdict(
            dict, {proxy: state[p] for p, proxy in proxies.items() if p in state}
        )

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.put_back()
        # Not only those with a gradient here: the user may have cleared one on some processes.
        changed: list[Any] = [
            parameter
            for parameter in optimizers.parameters_of(optimizer)
            if (parameter.requires_grad or parameter.grad is not None) and self._share(parameter)
        ]
        with self._comm.tracked("the exchange of updated weights"):
            for bundle in fill_buckets(changed, self._message_bytes):
                shares: list[Any] = [self._shares[parameter] for parameter in bundle]
                exchange(self._comm.tensors, bundle, shares)

    def _after_state_dict(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        saved["state"] = states = dict(saved["state"])
        for number, parameter in self._numbered(saved):
            if share := self._share(parameter):
                states[number] = {
                    key: SavedShare(share, value) if _is_per_element(value) else value
                    for key, value in states[number].items()
                }

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        taken = {n: self._taken(p, saved["state"][n]) for n, p in self._numbered(saved)}
        return saved | {"state": saved["state"] | taken}

    def _numbered(self, saved: dict[str, Any]) -> Iterator[tuple[int, Tensor]]:
        """The parameters that have state. torch itself refuses groups that do not fit."""
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        pairs = zip(numbers, optimizers.parameters_of(self.optimizer), strict=False)
        return ((number, parameter) for number, parameter in pairs if number in saved["state"])

    def _taken(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        share = self._share(parameter)

        def take(value: Any) -> Any:
            if isinstance(value, SavedShare) and value.share == share:
                return value.values
            if isinstance(value, ShardedValue) or (
                _is_per_element(value) and not _is_like(value, parameter)
            ):
                raise ValueError(
                    f"Optimizer state of shape {tuple(value.shape)} is neither whole nor this "
                    f"process's share, for a parameter of shape {tuple(parameter.shape)}. "
                    "Save and load it through Checkpoints."
                )
            # A copy, so that the whole can be freed.
            return share.take(value).clone() if share and _is_per_element(value) else value

        return {key: take(value) for key, value in state.items()}

    def _proxy(self, parameter: Tensor) -> Tensor:
        share = self._share(parameter)
        if share is None or parameter.grad is None:
            return parameter
        proxy = share.view(parameter)
        if parameter.grad.is_sparse:  # torch's sparse `add_` counts a view's offset twice.
            start = proxy.storage_offset() * proxy.itemsize
            proxy = proxy.new_empty(0).set_(proxy.untyped_storage()[start : start + proxy.nbytes])
        proxy.grad = share.take(parameter.grad)
        return proxy

    def _share(self, parameter: Tensor) -> Share | None:
        """Found on first use, since the user may add a group later."""
        if parameter not in self._shares:
            share = Share.of(parameter, self._comm.rank, self._comm.size, self._alignment)
            is_divided = not (id(parameter) in self._whole or is_absent(parameter))
            self._shares[parameter] = share if is_divided else None
        return self._shares[parameter]


def _is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _is_like(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape
