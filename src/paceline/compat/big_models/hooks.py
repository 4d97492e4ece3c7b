"""Hooks around a module's `forward`. Libraries look for them in `_hf_hook` and `_old_forward`."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from paceline.compat.big_models import prefetch, ties
from paceline.compat.utils.memory import clear_device_cache
from paceline.compat.utils.structures import send_to_device

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

SUPPORTED_PYTORCH_LAYERS_FOR_UPCASTING = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    nn.Linear,
)
GUARDED_MOVES = ("to", "cuda", "xpu")  # The methods that `dispatch_model` replaces.


class ModelHook:
    """Subclass it, and override what you need. With `no_grad`, `forward` records no graph."""

    no_grad = False

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        return module

    def _forward_failed(self, module: nn.Module) -> None:
        """In place of `post_forward`, after an error."""


class SequentialHook(ModelHook):
    """Several hooks as one. At every event they run in the order given."""

    def __init__(self, *hooks: ModelHook) -> None:
        self.hooks = hooks

    def init_hook(self, module: nn.Module) -> nn.Module:
        return functools.reduce(lambda done, hook: hook.init_hook(done), self.hooks, module)

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        for at, hook in enumerate(self.hooks):
            try:
                args, kwargs = hook.pre_forward(module, *args, **kwargs)
            except BaseException:
                SequentialHook(*self.hooks[:at])._forward_failed(module)
                raise
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        for hook in self.hooks:
            output = hook.post_forward(module, output)
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        return functools.reduce(lambda done, hook: hook.detach_hook(done), self.hooks, module)

    def _forward_failed(self, module: nn.Module) -> None:
        for hook in self.hooks:
            if isinstance(hook, ModelHook):
                hook._forward_failed(module)


def hooks_of(module: nn.Module) -> list[Any]:
    """Its own, out of their sequences. A wrapper's `getattr` would find the wrapped module's."""

    def unpacked(hook: Any) -> list[Any]:
        if isinstance(hook, SequentialHook):
            return [found for inner in hook.hooks for found in unpacked(inner)]
        return [] if hook is None else [hook]

    return unpacked(vars(module).get("_hf_hook"))


def _fetcher_of(module: nn.Module) -> prefetch.Fetcher | None:
    return next((hook for hook in hooks_of(module) if hasattr(hook, "bytes_ahead")), None)


def _hooked_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and prefetch.current_pass() is None:
        with prefetch.new_pass(module, _fetcher_of):
            return _between_hooks(module, args, kwargs)
    return _between_hooks(module, args, kwargs)


def _between_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    hook = module._hf_hook
    args, kwargs = hook.pre_forward(module, *args, **kwargs)
    try:
        forward = torch.no_grad()(module._old_forward) if hook.no_grad else module._old_forward
        output = forward(*args, **kwargs)
    except BaseException:
        SequentialHook(hook)._forward_failed(module)
        raise
    return hook.post_forward(module, output)


def add_hook_to_module(module: nn.Module, hook: ModelHook, append: bool = False) -> nn.Module:
    """The hook replaces the module's present one, or with `append` runs after it."""
    module = hook.init_hook(module)
    own = vars(module)
    if "_hf_hook" not in own:
        own["_old_forward"] = module.forward
        # A partial, unlike a closure, follows the module into a copy or a pickle.
        hooked = functools.partial(_hooked_forward, module)
        own["forward"] = functools.update_wrapper(hooked, module.forward)
    elif append:
        hook = SequentialHook(own["_hf_hook"], hook)
    own["_hf_hook"] = hook
    return module


def remove_hook_from_module(module: nn.Module, recurse: bool = False) -> nn.Module:
    tied = ties.find_tied_parameters(module) if recurse else []
    for part in module.modules() if recurse else [module]:
        own = vars(part)
        if "_hf_hook" not in own:
            continue
        own["_hf_hook"].detach_hook(part)
        del own["_hf_hook"]
        forward = own["forward"] = own.pop("_old_forward")
        if getattr(forward, "__func__", None) is type(part).forward:
            del own["forward"]  # An fx.GraphModule changes its class's when it recompiles.
        remove_guards(part)
    # Each hook has brought back a tensor of its own.
    parted = (names for names in tied if len({id(module.get_parameter(n)) for n in names}) > 1)
    ties.retie_parameters(module, parted)
    return module


def remove_guards(module: nn.Module) -> None:
    for name in GUARDED_MOVES:
        if isinstance(vars(module).get(name), functools.partial):
            del vars(module)[name]


remove_hook_from_submodules = functools.partial(remove_hook_from_module, recurse=True)


class CpuOffload(ModelHook):
    """Keeps a whole model on the CPU until it is called, and on the device from then on."""

    def __init__(
        self, execution_device: Any = None, prev_module_hook: "UserCpuOffloadHook | None" = None
    ) -> None:
        if execution_device is None:
            execution_device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
        self.execution_device, self.prev_module_hook = execution_device, prev_module_hook

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module.to("cpu")

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        before, device = self.prev_module_hook, self.execution_device
        if before is not None and not _is_on(before.model, "cpu"):
            before.offload()
            clear_device_cache()
        if not _is_on(module, device):
            # Moved in inference mode, the weights could never be trained or edited again.
            with torch.inference_mode(False):
                module.to(device)
        return send_to_device(args, device), send_to_device(kwargs, device)


def _is_on(module: nn.Module, device: Any) -> bool:
    here = torch.empty(0, device=device).device
    return all(tensor.device == here for tensor in (*module.parameters(), *module.buffers()))


class UserCpuOffloadHook:
    """The handle that `cpu_offload_with_hook` returns."""

    def __init__(self, model: nn.Module, hook: ModelHook) -> None:
        self.model, self.hook = model, hook

    def offload(self) -> None:
        with torch.inference_mode(False):
            self.hook.init_hook(self.model)

    def remove(self) -> None:
        remove_hook_from_module(self.model)


class LayerwiseCastingHook(ModelHook):
    """Keeps a module's weights in `storage_dtype`, except while it runs."""

    def __init__(
        self, storage_dtype: torch.dtype, compute_dtype: torch.dtype, non_blocking: bool
    ) -> None:
        self.storage_dtype, self.compute_dtype = storage_dtype, compute_dtype
        self.non_blocking = non_blocking

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module.to(dtype=self.storage_dtype, non_blocking=self.non_blocking)

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        module.to(dtype=self.compute_dtype, non_blocking=self.non_blocking)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        self.init_hook(module)
        return output

    def _forward_failed(self, module: nn.Module) -> None:
        self.init_hook(module)


def attach_layerwise_casting_hooks(
    module: nn.Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    skip_modules_pattern: str | Iterable[str] | None = None,
    skip_modules_classes: Iterable[type[nn.Module]] | None = None,
    non_blocking: bool = False,
) -> None:
    """On each linear and convolutional layer, except inside the modules that are skipped."""
    given = skip_modules_pattern
    patterns = [given] if isinstance(given, str) else list(given or ())
    skipped = tuple(skip_modules_classes or ())

    def attach(part: nn.Module, name: str) -> None:
        if isinstance(part, skipped) or any(re.search(pattern, name) for pattern in patterns):
            return
        if isinstance(part, SUPPORTED_PYTORCH_LAYERS_FOR_UPCASTING):
            hook = LayerwiseCastingHook(storage_dtype, compute_dtype, non_blocking)
            add_hook_to_module(part, hook, append=True)
            return
        for key, child in part.named_children():
            attach(child, f"{name}.{key}" if name else key)

    attach(module, "")
