"""The calls inside a training loop, and its collectives."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor

from paceline._torch.optim import is_scaled
from paceline.compat.accelerator.preparing import Preparing
from paceline.compat.backends import deepspeed_engine, models
from paceline.compat.backends.reduction import reduction_of
from paceline.compat.data import loops
from paceline.compat.settings import AutocastKwargs
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils import operations
from paceline.optim import gradients
from paceline.optim.grad_norm import cpu_norm
from paceline.tensors.sharded import is_dtensor


class Training(Preparing):
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Every process calls it. The loss is divided by the number of accumulation steps."""
        comm, exact, factor = loops.together(), self._exact, 1.0
        if exact is not None:  # DeepSpeed holds the earlier batches' gradients out of reach.
            factor = exact.weight(loss, self.gradient_state, self.deepspeed_plugin is None)
        factor *= comm.rank not in loops.idle_in_any()
        self._backward(loss if factor == 1 else loss * factor, kwargs)
        if exact is not None:
            exact.after_backward()

    def _backward(self, loss: Tensor, kwargs: dict[str, Any]) -> None:
        if self.deepspeed_plugin is not None:
            deepspeed_engine.backward(self._deepspeed, loss, self.sync_gradients, kwargs)
            return
        if "learning_rate" in kwargs:
            self.lomo_backward(loss, kwargs["learning_rate"])
        if (steps := self.gradient_accumulation_steps) > 1:
            loss = loss / steps
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        trained = [reduction for reduction in self._reductions if reduction.trains]
        with contextlib.ExitStack() as stack:
            for reduction in trained:
                stack.enter_context(reduction.around_backward(loss, len(trained) == 1))
            loss.backward(**kwargs)

    @contextlib.contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """Goes around each batch. Optimizers and schedulers act only on the last of a step."""
        state = self.gradient_state
        if self._exact is not None:
            self._exact.note_accumulate()
        ends_loader = state.sync_with_dataloader and state.end_of_dataloader
        self.step = 0 if ends_loader else self.step + 1
        state.sync_gradients = self.step % state.num_steps == 0
        if state.sync_gradients and self._exact is not None:
            self.step = 0  # It is saved, and another number of processes has other steps.
        syncs = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch")
        with contextlib.ExitStack() as stack:
            for model in () if syncs else models:
                stack.enter_context(self.no_sync(model))
            yield

    def no_sync(self, model: Any) -> AbstractContextManager[Any]:
        """Gradients stay on their process. Under FSDP, that holds them whole."""
        if reduction := reduction_of(model):
            return reduction.syncing(False)
        is_torchs = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        return model.no_sync() if is_torchs else contextlib.nullcontext()

    @staticmethod
    def trigger_sync_in_backward(model: Any) -> AbstractContextManager[Any]:
        reduction = reduction_of(model)
        return reduction.syncing(True) if reduction else contextlib.nullcontext()

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: Iterable[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        """Prepared loaders keep the processes in step anyway; this only sets `even_batches`."""
        sources = [loader._source for loader in self._dataloaders]
        earlier = [source.even for source in sources]
        for source in sources if even_batches is not None else ():
            source.even = bool(even_batches)
        try:
            yield
        finally:
            for source, even in zip(sources, earlier, strict=True):
                source.even = even

    def autocast(
        self, autocast_handler: AutocastKwargs | None = None
    ) -> AbstractContextManager[Any]:
        if not self.native_amp:
            return contextlib.nullcontext()
        handler = autocast_handler or self.autocast_handler
        return models.autocast(self.mixed_precision, self.device, handler)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Under fp16, take the loss scale out of the gradients. Doing so twice is harmless."""
        if self.scaler is None or not self.scaler.is_enabled():
            return
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        for one in self._optimizers if optimizer is None else given:
            plain = getattr(one, "optimizer", one)
            if is_scaled(self.scaler, plain):
                self.scaler.unscale_(plain)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Returns the norm before clipping. DeepSpeed has clipped already, by its own config."""
        if self.deepspeed_plugin is not None:
            return self._deepspeed and self._deepspeed.get_global_grad_norm()
        chosen = self._unscaled(parameters)
        found = [parameter.grad for parameter in chosen if parameter.grad is not None]
        if any(map(is_dtensor, found)) or (found and self.state.megatron_lm_plugin is not None):
            with loops.together().tracked("clip_grad_norm_"):
                return self._clip_shards(chosen, max_norm, norm_type).to(found[0].dtype)
        if norm_type != 2 or not found or not all(gradient.is_cpu for gradient in found):
            return torch.nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)
        stored = gradients.of(chosen)
        size = cpu_norm(stored)
        if not size + 1e-6 <= max_norm:
            gradients.scale(stored, max_norm / (size + 1e-6))
        return torch.tensor(size, dtype=found[0].real.dtype)

    def _clip_shards(self, chosen: list[Any], max_norm: float, norm_type: float) -> Tensor:
        wanted = {id(parameter) for parameter in chosen if parameter.grad is not None}
        for backend in (one.backend for one in self._reductions if norm_type == 2):
            if wanted == {id(p) for p in backend.parameters if p.grad is not None}:
                norm = torch.as_tensor(backend.grad_norm(), dtype=torch.float64)
                backend.scale_gradients((max_norm / (norm + 1e-6)).clamp(max=1.0))
                return norm
        if self.state.megatron_lm_plugin is not None:
            raise refusal(
                "Clipping a part of a Megatron model, or by another norm than the 2-norm",
                "Pass all of the model's parameters.",
            )
        if self.state.grid is not None:  # Its gradients lie on several meshes, or on none.
            return _clip_each(chosen, max_norm, norm_type)
        spread: Any = torch.nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)
        whole: Tensor = spread.full_tensor()
        return whole

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self.deepspeed_plugin is not None:
            raise refusal(
                "clip_grad_value_ under DeepSpeed", "Set gradient_clipping in its config."
            )
        for gradient in gradients.of(self._unscaled(parameters)):
            gradient.clamp_(-clip_value, clip_value)

    def _unscaled(self, parameters: Any) -> list[Any]:
        chosen = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.scaler is not None:
            # Only their own optimizers: another's gradients may be yet to come.
            wanted = set(map(id, chosen))
            for optimizer in self._optimizers:
                if any(
                    id(p) in wanted for group in optimizer.param_groups for p in group["params"]
                ):
                    self.unscale_gradients(optimizer)
        return chosen

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._optimizers)

    def gather(self, tensor: Any) -> Any:
        self._note_gather()
        return operations.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Every process's samples in order, without those that the loader added as padding."""
        self._note_gather()
        width = self.state.num_processes // self.state.data_size
        return operations.gather_for_metrics(input_data, use_gather_object, width)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        self._note_gather()
        return operations.reduce(tensor, reduction, scale)

    def _note_gather(self) -> None:
        if self._exact is not None:
            self._exact.note_gather()

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        return operations.pad_across_processes(tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        """Any one process may call it. It sends nothing."""
        self._trigger = True

    def check_trigger(self) -> bool:
        """Whether any process has set the trigger since the last check."""
        mine, self._trigger = self._trigger, False
        return any(loops.together().all_gather("check_trigger", mine))

    def maybe_context_parallel(
        self, buffers: Any = None, buffer_seq_dims: Any = None, no_restore_buffers: Any = None
    ) -> AbstractContextManager[None]:
        """The buffers stay whole: a prepared model splits the sequence itself, in its blocks."""
        return contextlib.nullcontext()

    def lomo_backward(self, loss: Tensor, learning_rate: float) -> NoReturn:
        raise refusal("The LOMO optimizer")

    def deepspeed_ulysses_dl_adapter(self, dl: Any, model: Any) -> Any:
        """A prepared loader gives all ranks of `sp_size` the same whole batches already."""
        return self.prepare_data_loader(dl)


@torch.no_grad()
def _clip_each(parameters: list[Any], max_norm: float, norm_type: float) -> Tensor:
    found: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norms: list[Any] = [torch.linalg.vector_norm(gradient, norm_type) for gradient in found]
    wholes = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    total: Tensor = torch.linalg.vector_norm(torch.stack(wholes), norm_type)
    gradients.scale(gradients.of(parameters), (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total
