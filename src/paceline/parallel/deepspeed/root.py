"""ZeRO-3's root. Only inside it does DeepSpeed trace modules, and gather what they read."""

from typing import Any

import torch
from torch import nn

from paceline._torch.modules import run_post_hooks, run_pre_hooks
from paceline.group.communicator import Communicator
from paceline.parallel.deepspeed.library import device_named
from paceline.parallel.root import Holder, ShardedRoot


class Zero3Root(ShardedRoot):
    _stays_open = False

    def __init__(self, comm: Communicator, holder: Holder, gatherer: Any) -> None:
        from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

        super().__init__(comm, holder)
        self._gatherer = gatherer
        self._running: list[nn.Module] = FWD_MODULE_STACK
        self._depth = 0  # The holder's place in `_running`, while it is open.
        for name, module in holder.model.named_modules():
            if next(module.parameters(), None) is not None:
                # DeepSpeed gathers a leaf as a whole, and batches may take any path inside it.
                owned = list(module.parameters(recurse=False))
                fixed = owned and not hasattr(owned[0], "ds_z3_leaf_module")
                label = f"the sharded module {name or type(module).__name__}"
                self._watch(module, label if fixed else None)

    def _enter(self, dtype: torch.dtype | None) -> None:
        self._depth = len(self._running)
        with device_named(self._comm.device):
            run_pre_hooks(self._holder)

    def _leave(self, output: Any) -> Any:
        # After an error, the modules that were running are still listed.
        self._running[self._depth :] = [self._holder]
        if output is not None and torch.is_grad_enabled():
            return run_post_hooks(self._holder, output)
        run_post_hooks(self._holder, ())
        return output

    def _free(self) -> None:
        self._gatherer.release_backward_leftovers()
