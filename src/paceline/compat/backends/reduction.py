"""Averaging a prepared model's gradients, by driving one of the engine's back ends.

Accelerate's scripts run the backward pass themselves, so the back end is entered around
`accelerator.backward`. A bare `loss.backward()` is noticed by hooks on the model's outputs.
"""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline._torch import autograd
from paceline._torch.compile import eager
from paceline.compat.data import loops
from paceline.compat.settings import DistributedDataParallelKwargs
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils.structures import leaves
from paceline.model.placement import broadcast_from_main, persistent_buffers
from paceline.model.precision import autocast
from paceline.optim import gradients
from paceline.parallel.backend import Backend
from paceline.tensors.nested import named_fields
from paceline.tensors.sharded import is_dtensor

ATTRIBUTE = "_paceline_reduction"


class Reduction(ABC):
    def __init__(self, backend: Backend, on_forward: Callable[["Reduction"], None]) -> None:
        self.backend = backend
        self.syncs = True
        self._on_forward = on_forward
        self._is_driven = False
        self._leaf_hooks: list[RemovableHandle] = []
        self._bare_pass: contextlib.ExitStack | None = None

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.backend.parameters)

    @contextlib.contextmanager
    def syncing(self, wanted: bool) -> Iterator[None]:
        earlier, self.syncs = self.syncs, wanted
        try:
            yield
        finally:
            self.syncs = earlier

    @contextlib.contextmanager
    def around_backward(self, loss: Tensor, is_only_model: bool) -> Iterator[None]:
        self._is_driven = True
        try:
            with self._reducing(loss, is_only_model):
                yield
        finally:
            self._is_driven = False

    @eager
    def watch(self, output: Any) -> None:
        """Called with what the model returns."""
        if torch.is_grad_enabled() and not autograd.in_backward():
            self._on_forward(self)
            self._bare_pass = None  # One that raised was never closed.
            while self._leaf_hooks:
                self._leaf_hooks.pop().remove()
            computed = _computed_tensors(output)
            for tensor in computed:
                tensor.register_hook(self._on_gradient)
            if not computed:  # They may be inside an object, such as a distribution.
                weights = self.backend.trainable()
                self._leaf_hooks = [one.register_hook(self._on_gradient) for one in weights]

    def _on_gradient(self, gradient: Tensor | None) -> Tensor | None:
        if self._is_driven:
            return None
        if self._bare_pass is None:
            if not self._takes_part():
                return None
            loops.together()
            self._bare_pass = contextlib.ExitStack()
            self._bare_pass.enter_context(self._reducing(None, True))
            autograd.after_backward(self._end_bare_pass)
        return torch.zeros_like(gradient) if _is_idle() and gradient is not None else None

    def _takes_part(self) -> bool:
        """In the pass that autograd is running through the model."""
        return True

    def _end_bare_pass(self) -> None:
        stack, self._bare_pass = self._bare_pass, None
        if stack is not None:
            stack.close()

    def _finish(self, factor: float, used: list[bool]) -> None:
        """A parameter that no process has used is left without a gradient."""
        backend, comm = self.backend, self.backend.comm
        pairs = zip(used, backend.parameters, strict=True)
        with comm.agreed(
            "backward", any(p.requires_grad and not mine for mine, p in pairs)
        ) as gaps:
            backend.wait()
        used = used + backend.flags()
        if gaps:
            used = list(map(any, zip(*comm.all_gather("backward", used), strict=True)))
        backend.finish(factor, lambda: used)

    @abstractmethod
    def _reducing(
        self, loss: Tensor | None, is_only_model: bool
    ) -> contextlib.AbstractContextManager[None]: ...


def _is_idle() -> bool:
    return loops.world().rank in loops.idle_in_any()


class Replicas(Reduction):
    """Without a sync, gradients just add up in `.grad`. A sync averages whatever is there."""

    broadcasts_buffers = True
    is_exact = False  # Whether `accelerator.backward` goes on to combine the buffers instead.
    lends_buckets = False  # Whether `.grad` may stay in a bucket, which the next pass writes over.
    _has_unsynced = False
    _owed: frozenset[Tensor] = frozenset()  # Those that have trained since the last sync.

    def _takes_part(self) -> bool:
        """Not while it is frozen, nor in `autograd.grad`, which one process may call alone."""
        if autograd.in_full_backward():
            return self.trains
        return any(map(autograd.will_get_gradient, self.backend.trainable()))

    @contextlib.contextmanager
    def _reducing(self, loss: Tensor | None, is_only_model: bool) -> Iterator[None]:
        if self.syncs and is_only_model and not (self._is_driven and loops.idle_in_any()):
            with self._averaging(loss):
                yield
            return
        # Which of several models the pass reaches is known only afterwards.
        before = None if is_only_model else self._marks()
        self._owed |= frozenset(self.backend.trainable())
        is_dummy = self._is_driven and _is_idle()
        with _discarding(self.backend.parameters) if is_dummy else contextlib.nullcontext():
            yield
        self._has_unsynced |= before is None or before != self._marks()
        if self.syncs:
            with self.backend.comm.agreed("backward", self._has_unsynced) as anywhere:
                pass
            if anywhere:
                with self._averaging(None):
                    pass
            self._owed = frozenset()

    def _marks(self) -> list[tuple[int, int] | None]:
        found = (parameter.grad for parameter in self.backend.parameters)
        return [None if one is None else (id(one), autograd.version(one)) for one in found]

    @contextlib.contextmanager
    def _averaging(self, loss: Tensor | None) -> Iterator[None]:
        backend = self.backend
        # `begin` would set these aside as summed already, and they may be this process's own.
        held: dict[Tensor, Tensor] = {p: p.grad for p in backend.parameters if p.grad is not None}
        for parameter in held:
            parameter.grad = None
        frozen_since = [p for p in self._owed if not p.requires_grad]
        with gradients.requiring_grad(frozen_since, True):
            backend.begin()
            summed = backend.trainable()
        for parameter in summed:
            parameter.grad = held.get(parameter)
        try:
            tracked = backend.comm.tracked("the gradient reduction in backward")
            with tracked, backend.reducing_pass(loss, True):
                yield
            pairs = zip(backend.used(), backend.parameters, strict=True)
            used = [reached or parameter in held for reached, parameter in pairs]
            with gradients.requiring_grad(frozen_since, True):
                self._finish(1 / backend.comm.size if self.lends_buckets else 1, used)
            if not self.lends_buckets:
                _copy_out(summed, 1 / backend.comm.size, held)
        finally:
            for parameter in held.keys() - summed:  # Frozen, with an average from before.
                parameter.grad = held[parameter]
        self._has_unsynced, self._owed = False, frozenset()
        broadcasts = self.broadcasts_buffers and not (self.is_exact and self._is_driven)
        if broadcasts and (buffers := [one for _, one in persistent_buffers(backend.model)]):
            with backend.comm.tracked("the sending of the main process's buffers"):
                broadcast_from_main(backend.comm, buffers)


@contextlib.contextmanager
def _discarding(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Zeros would not do: an optimizer moves a weight that has a gradient, and NaNs would stay."""
    earlier = gradients.set_aside(parameters)
    try:
        yield
    finally:
        gradients.set_aside(parameters)
        gradients.add_back(parameters, earlier)


class Shards(Reduction):
    """Of a model that each process holds a part of. As it is, one whose layers are split."""

    def __init__(self, backend: Backend, on_forward: Callable[[Reduction], None]) -> None:
        super().__init__(backend, on_forward)
        self._is_in_step = False
        for module in backend.model.modules():
            if module is backend.model or hasattr(module, "reshard"):
                fetch_idle_before(module)
        backend.model.register_forward_hook(lambda _, __, output: self.watch(output))
        vars(backend.model)[ATTRIBUTE] = self

    @contextlib.contextmanager
    def _reducing(self, loss: Tensor | None, is_only_model: bool) -> Iterator[None]:
        backend, comm = self.backend, self.backend.comm
        if not self._is_in_step:
            backend.begin()
        self._is_in_step = not self.syncs
        with backend.reducing_pass(loss, self.syncs):
            is_dummy = self._is_driven and _is_idle()
            with _discarding(backend.parameters) if is_dummy else contextlib.nullcontext():
                yield
        if self.syncs:
            with comm.tracked("the gradient reduction in backward"):
                backend.wait()
            everyones = comm.all_gather("backward", backend.used() + backend.flags())
            backend.finish(1 / comm.size, lambda: list(map(any, zip(*everyones, strict=True))))


class FullShards(Shards):
    """Under FSDP."""

    def __init__(self, backend: Backend, on_forward: Callable[[Reduction], None]) -> None:
        # The root gathers large weights in half precision only if it is opened under autocast.
        opening = contextlib.ExitStack()
        backend.model.register_forward_pre_hook(
            _eagerly(lambda: opening.enter_context(autocast(backend.precision, backend.device))),
            prepend=True,
        )
        backend.model.register_forward_pre_hook(_eagerly(opening.close))
        super().__init__(backend, on_forward)

    @contextlib.contextmanager
    def _reducing(self, loss: Tensor | None, is_only_model: bool) -> Iterator[None]:
        backend, count = self.backend, self.backend.comm.size
        if not self._is_in_step:
            self._held = [parameter.grad is not None for parameter in backend.parameters]
            backend.forget_used()
        self._is_in_step = not self.syncs
        if self.syncs:
            # The shards hold a mean and get a sum. Setting them aside would take twice the memory.
            gradients.scale(gradients.of(list(filter(is_dtensor, backend.parameters))), count)
        muting = backend.muted() if _is_idle() else contextlib.nullcontext()
        with backend.comm.tracked("backward"), backend.reducing(self.syncs), muting:
            yield
        if self.syncs:
            self._finish(1 / count, list(map(operator.or_, self._held, backend.used())))


@torch.no_grad()
def _copy_out(parameters: list[Tensor], factor: float, held: dict[Tensor, Tensor]) -> None:
    """Give each sum, scaled, memory of its own: scripts keep gradients past `zero_grad`."""
    found = {p: p.grad for p in parameters if p.grad is not None}
    scaled = torch._foreach_mul(list(found.values()), factor) if found else ()
    for parameter, mean in zip(found, scaled, strict=True):
        earlier = held.get(parameter)
        is_reusable = earlier is not None and not (earlier.is_sparse or mean.is_sparse)
        parameter.grad = held[parameter].copy_(mean) if is_reusable else mean


def _computed_tensors(value: Any) -> list[Tensor]:
    found = []
    for leaf in leaves(value):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            found.append(leaf)
        elif fields := named_fields(leaf):
            found += _computed_tensors(fields)
    return found


def _eagerly(action: Callable[[], object]) -> Callable[..., None]:
    """As a hook that changes no argument, and that compiled code does not trace."""

    def hook(*_: Any) -> None:
        action()

    return eager(hook)


def fetch_idle_before(module: nn.Module) -> None:
    """Calling a sharded module needs every process."""
    module.register_forward_pre_hook(_eagerly(loops.together), prepend=True)


def reduction_of(model: Any) -> Reduction | None:
    found = getattr(model, ATTRIBUTE, None)
    return found if isinstance(found, Reduction) else None


class DDPWrapper(nn.parallel.DistributedDataParallel):
    """What `prepare` returns under DDP: `module` is the model, as scripts expect.

    It is a DistributedDataParallel to `isinstance` alone; none of that class's machinery starts.
    """

    def __init__(
        self, module: nn.Module, reduction: Replicas, settings: DistributedDataParallelKwargs
    ) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
        # Libraries read these, and only the settings of `reduction` have an effect.
        self.dim = settings.dim
        self.find_unused_parameters = settings.find_unused_parameters
        self.static_graph = settings.static_graph
        self.gradient_as_bucket_view = settings.gradient_as_bucket_view
        self.bucket_bytes_cap = int(settings.bucket_cap_mb * 2**20)
        self.parameters_to_ignore = set()
        self.require_forward_param_sync = True
        device = reduction.backend.device
        self.device_type = device.type
        self.device_ids = None if device.type == "cpu" else [device.index or 0]
        self.output_device = None if device.type == "cpu" else device.index or 0
        vars(self)[ATTRIBUTE] = reduction

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if (reduction := vars(self).get(ATTRIBUTE)) is not None:
            reduction.watch(output)
        return output

    def no_sync(self) -> Any:
        return vars(self)[ATTRIBUTE].syncing(False)

    @property
    def require_backward_grad_sync(self) -> bool:
        return bool(vars(self)[ATTRIBUTE].syncs)

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, wanted: bool) -> None:
        vars(self)[ATTRIBUTE].syncs = wanted

    @property
    def broadcast_buffers(self) -> bool:
        return bool(getattr(vars(self).get(ATTRIBUTE), "broadcasts_buffers", False))

    @broadcast_buffers.setter
    def broadcast_buffers(self, wanted: bool) -> None:
        vars(self)[ATTRIBUTE].broadcasts_buffers = wanted

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return loops.world().process_group

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _set_static_graph(self) -> None:
        """The reducer never changes its order anyway."""

    def register_comm_hook(self, state: object, hook: Any) -> NoReturn:
        raise refusal("register_comm_hook", "Use DistributedDataParallelKwargs(comm_hook=...).")

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(
            "DistributedDataParallel.join", "Prepare the loader, with even_batches=False."
        )

    def train(self, mode: bool = True) -> Any:
        return nn.Module.train(self, mode)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
        return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an EMA, takes no part in training."""
        return {name: value for name, value in vars(self).items() if name != ATTRIBUTE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
