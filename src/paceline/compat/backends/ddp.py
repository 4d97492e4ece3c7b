"""The wrapper that scripts take for torch's DistributedDataParallel."""

from typing import Any, NoReturn

import torch
from torch import nn

from paceline.compat.backends.reduction import ATTRIBUTE, Replicas
from paceline.compat.shim.unsupported import refusal


class DDPWrapper(nn.parallel.DistributedDataParallel):
    """What `prepare` returns under DDP: `module` is the model, as scripts expect.

    It is a DistributedDataParallel to `isinstance` alone; none of that class's machinery starts.
    """

    def __init__(self, module: nn.Module, reduction: Replicas) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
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
