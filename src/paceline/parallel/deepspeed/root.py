"""The root of a ZeRO-3 model, which is open for as long as the user's function runs.

DeepSpeed begins its trace of modules, and gathers parameters that are read outside their own
module, only inside its root's `forward`. Here the root is a holder whose hooks are run by hand.
"""

import functools
from typing import Any

import torch
from torch import nn

from paceline.group.communicator import Communicator
from paceline.parallel.deepspeed.library import Holder, device_named
from paceline.parallel.registry import registry_of
from paceline.tensors.rng import derive_seed


class Root:
    """Opened by its own engine, or else by the first call of one of the model's modules."""

    def __init__(self, comm: Communicator, holder: Holder, gatherer: Any) -> None:
        from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

        self._comm = comm
        self._registry = registry_of(comm)
        self._holder = holder
        self._gatherer = gatherer
        self._running: list[nn.Module] = FWD_MODULE_STACK
        self._depth: int | None = None  # The holder's place in `_running`, while it is open.
        self._opened_by: nn.Module | None = None
        for name, module in holder.model.named_modules():
            if next(module.parameters(), None) is None:
                continue
            # DeepSpeed gathers a leaf as a whole, and batches may take any path inside it.
            owned = list(module.parameters(recurse=False))
            fixed = owned and not hasattr(owned[0], "ds_z3_leaf_module")
            label = f"the sharded module {name or type(module).__name__}" if fixed else None
            module.register_forward_pre_hook(_Hook(self._before, label), prepend=True)
            module.register_forward_hook(_Hook(self._after), always_call=True)

    def open(self) -> None:
        if self._depth is not None:
            return
        self._registry.join(self)
        holder, self._depth = self._holder, len(self._running)
        tracking = self._comm.tracked("a sharded model's forward pass")
        with tracking, device_named(self._comm.device):
            for key, hook in holder._forward_pre_hooks.items():
                hook(holder, (), *[{}] * (key in holder._forward_pre_hooks_with_kwargs))

    def close(self, output: Any = None) -> Any:
        """A backward pass through what it returns gathers again what the root had gathered."""
        if self._depth is None:
            return output
        # After an error, the modules that were running are still listed.
        self._running[self._depth :] = [self._holder]
        self._depth = self._opened_by = None
        wrapped = output if torch.is_grad_enabled() else None
        for hook in self._holder._forward_hooks.values():
            changed = hook(self._holder, (), _NOTHING if wrapped is None else wrapped)
            wrapped = wrapped if wrapped is None or changed is None else changed
        return output if wrapped is None else wrapped

    def release(self) -> None:
        self.close()
        self._gatherer.release_backward_leftovers()

    def _before(self, label: str | None, module: nn.Module, args: Any) -> None:
        if _in_backward():  # Activations are being recomputed.
            return
        if self._depth is None:
            self.open()
            self._opened_by = module
        if label is not None:
            self._comm.advance(label)
            self._registry.trace = derive_seed(self._registry.trace, label) >> 40

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.close(output) if module is self._opened_by else None


_NOTHING = ()


class _Hook(functools.partial[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise TypeError(
            "A sharded model cannot be copied. Copy it before you build its Engine, and give the "
            "copy an Engine of its own."
        )


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
