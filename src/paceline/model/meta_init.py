"""A model built on the meta device: giving it memory, and not running it until it has values."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch.autograd import hooks_of, set_hooks
from paceline._torch.compile import plain_key
from paceline._torch.modules import convert_tensors, is_persistent
from paceline._torch.tensors import take_contents
from paceline.tensors.nested import listed
from paceline.tensors.sharded import is_dtensor


class MetaInit:
    """The keys that were on the meta device, and that nothing has filled since."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
        self.keys = [key for key, tensor in tensors if tensor.is_meta]
        self.dtypes = {plain_key(key): tensor.dtype for key, tensor in tensors if tensor.is_meta}
        self._hooks: list[Any] = []

    def watch(self) -> None:
        """Once it has memory, the model would run on whatever lies there, under any engine."""
        if self.keys:
            owners = {self._model.get_submodule(key.rpartition(".")[0]) for key in self.keys}
            hook = functools.partial(_refuse, self.keys)
            for module in owners | {self._model}:
                self._hooks.append(module.register_forward_pre_hook(hook, prepend=True))

    @contextlib.contextmanager
    def being_filled(self) -> Iterator[None]:
        """A rule may run a module, as reading a parametrized weight does."""
        keys, self.keys[:] = list(self.keys), []
        try:
            yield
        finally:
            self.keys[:] = keys

    def check(self) -> None:
        _refuse(self.keys)

    def filled(self, *, but: Collection[str] = ()) -> None:
        self.keys[:] = [key for key in self.keys if plain_key(key) in but]
        while self._hooks:
            self._hooks.pop().remove()
        self.watch()


def _refuse(keys: list[str], *hook_arguments: Any) -> None:
    if keys:
        raise RuntimeError(
            f"The model was built on the meta device, and nothing has filled {listed(keys, str)}. "
            "First call engine.load_weights(path), load a checkpoint, or draw what no file holds "
            "with engine.init_weights()."
        )


def allocate_shards(model: nn.Module, device: torch.device) -> None:
    """After `allocate`, for the DTensors."""
    if any(parameter.is_meta for parameter in model.parameters()):
        convert_tensors(model, lambda t: torch.empty_like(t, device=device) if t.is_meta else t)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give memory to the plain tensors on the meta device. The parameters stay the same objects."""
    for parameter in model.parameters():
        if parameter.is_meta and not is_dtensor(parameter):
            empty = torch.empty_like(
                parameter, device=device, requires_grad=parameter.requires_grad
            )
            take_contents(parameter, empty)
            set_hooks(parameter, hooks_of(parameter))
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                if buffer not in made:
                    made[buffer] = torch.empty_like(buffer, device=device)
                module._buffers[name] = made[buffer]


def compute_unsaved(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """No file holds what is outside the state dict. Compute it where the model says how."""
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.is_meta:
                    raise ValueError(
                        f"This {type(optimizer).__name__} has made its {key!r} on the meta device, "
                        "so its values are lost. Build the model on a real device."
                    )
    _compute_below(model, "", None)


def transformers_rule(module: Any) -> Callable[[nn.Module], Any] | None:
    """By which a model of that library initialises each module inside it."""
    is_theirs = hasattr(type(module), "_init_weights") and hasattr(module, "base_model_prefix")
    return module._init_weights if is_theirs else None


def _compute_below(
    module: nn.Module, prefix: str, initialise: Callable[[nn.Module], Any] | None
) -> None:
    initialise = transformers_rule(module) or initialise
    buffers = [
        name
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.is_meta and not is_persistent(module, name)
    ]
    ways: list[Any] = [initialise and functools.partial(initialise, module)]
    ways.append(getattr(module, "reset_parameters", None))
    # Either way would draw anew any weight that has values.
    harmless = bool(buffers) and all(parameter.is_meta for parameter in module.parameters())
    if harmless and any(_computes(module, buffers, way) for way in ways if way):
        buffers = []
    # The old weight_norm and spectral_norm keep such an attribute, and renew it in each call.
    renewed = {name.rpartition("_")[0] for name, _ in module._parameters.items()}
    attributes = [
        name
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and name not in renewed
    ]
    if lost := [prefix + name for name in buffers + attributes]:
        raise ValueError(
            f"{listed(lost, str)}: on the meta device but not in the state dict, so no file can "
            f"fill it. In {type(module).__name__}, make it with device='cpu', or make it a buffer "
            "that reset_parameters() computes."
        )
    for name, child in module.named_children():
        _compute_below(child, f"{prefix}{name}.", initialise)


@torch.no_grad()
def _computes(module: nn.Module, names: list[str], way: Callable[[], Any]) -> bool:
    """Only if it gives the same values whatever the buffers held before. If not, undoes it."""
    before, results = dict(module._buffers), []
    for start in (0, 1):
        for name in names:
            module._buffers[name] = torch.full_like(getattr(module, name), start, device="cpu")
        way()
        results.append([getattr(module, name) for name in names])
    pairs = zip(*results, strict=True)
    if all(not first.is_meta and torch.equal(first, second) for first, second in pairs):
        return True
    module._buffers.update(before)
    return False
