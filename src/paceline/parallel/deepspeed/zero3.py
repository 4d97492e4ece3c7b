"""ZeRO 3: the weights are partitioned too, and gathered a module at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.modules import run_post_hooks, run_pre_hooks
from paceline.group import Communicator
from paceline.parallel.backend import Setup
from paceline.parallel.deepspeed.backend import Fragment, ZeroBackend
from paceline.parallel.deepspeed.library import device_named
from paceline.parallel.root import Holder, ShardedRoot
from paceline.tensors.device import Number


class Zero3Backend(ZeroBackend):
    def __init__(self, setup: Setup, config: dict[str, Any]) -> None:
        super().__init__(setup, config)
        # Without an optimizer, DeepSpeed builds only the part that gathers weights.
        self._gatherer = self._zero.parameter_offload if self._trained else self._zero
        self._root = Zero3Root(self.comm, self._engine.module, self._gatherer)
        self._reached = self._root.reached
        for parameter in self._trained:
            self._root.watch_gradient(parameter, parameter)

    def replicated(self) -> list[Tensor]:
        return []

    def forward(self, function: Callable[[Any], object], batch: Any) -> object:
        self._root.open()
        return super().forward(function, batch)

    def backward(self, loss: Tensor | None, factor: Number, *, sync: bool) -> None:
        super().backward(self._root.close(loss), factor, sync=sync)

    @contextlib.contextmanager
    def reducing(self, sync: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(sync)
        with self.comm.tracked("a sharded model's backward pass"):
            yield
            self._engine.allreduce_gradients()
            self._zero.backward_epilogue()

    def dummy_backward(self, loss: Tensor, *, sync: bool) -> None:
        with self._root.muted():
            self.backward(loss if loss.requires_grad else None, 1.0, sync=sync)

    def _find_fragments(self) -> dict[Tensor, Fragment]:
        flats = self._zero.fp32_partitioned_groups_flat if self._trained else []
        padded = {parameter: vars(parameter)["ds_tensor"] for parameter in self._frozen}
        padded.update(self._shares(flats))
        return {p: self._fragment(p, share.data) for p, share in padded.items()}

    def _summed_gradients(self) -> dict[Tensor, Tensor]:
        zero = self._zero
        if zero.offload_optimizer:
            parts = list(self._shares([flat.grad for flat in zero.fp32_partitioned_groups_flat]))
        else:
            groups = enumerate(zero.fp16_groups)
            parts = [
                p for i, ps in groups for p in zip(ps, zero.averaged_gradients[i], strict=True)
            ]
        return {p: part[: len(self.parts[p].local)].float() for p, part in parts}

    def _forget_gradients(self) -> None:
        if self._trained:
            self._zero.zero_grad()
            for bucket in self._zero.ipg_buckets.values():
                bucket.clear_params()

    def _publish(self) -> None:
        self._gatherer.partition_all_parameters()  # Whatever is still gathered is out of date.
        if self._trained:
            for index in range(len(self._zero.fp16_groups)):
                self._zero._reassign_or_swap_out_partitioned_parameters(index)
            self._zero._post_step(set())

    def _shares(self, flats: list[Tensor]) -> Iterator[tuple[Any, Tensor]]:
        """Each parameter's share of DeepSpeed's flat tensors, padding included."""
        for index, flat in enumerate(flats):
            parameters = self._zero.fp16_groups[index]
            sizes = [parameter.partition_numel() for parameter in parameters]
            yield from zip(parameters, flat.data.split(sizes), strict=True)

    def _fragment(self, parameter: Tensor, padded: Tensor) -> Fragment:
        shape, start = torch.Size(vars(parameter)["ds_shape"]), self.comm.rank * len(padded)
        return Fragment(shape, start, padded[: max(shape.numel() - start, 0)])


class Zero3Root(ShardedRoot):
    """Only inside its root does DeepSpeed trace modules, and gather what they read."""

    _stays_open = False

    def __init__(self, comm: Communicator, holder: Holder, gatherer: Any) -> None:
        from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

        super().__init__(comm, holder)
        self._gatherer = gatherer
        self._running: list[nn.Module] = FWD_MODULE_STACK
        self._depth = 0  # The holder's place in `_running`, while it is open.
        self._read = 0
        for name, module in holder.model.named_modules():
            if next(module.parameters(), None) is not None:
                # DeepSpeed gathers a leaf as a whole, and batches may take any path inside it.
                owned = list(module.parameters(recurse=False))
                fixed = owned and not hasattr(owned[0], "ds_z3_leaf_module")
                label = f"the sharded module {name or type(module).__name__}"
                self._watch(module, label if fixed else None)

    def _enter(self, dtype: torch.dtype | None) -> None:
        self._depth = len(self._running)
        # A weight that the function reads by itself becomes the holder's. DeepSpeed's record of a
        # pass lacks any that was first read since, and it would raise.
        read = len(list(self._holder.ds_external_parameters()))
        if (
            read != self._read
            and (tracer := self._gatherer.get_param_coordinator()).is_complete_trace()
        ):
            tracer._invalidate_trace()
        self._read = read
        with device_named(self.comm.device):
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
