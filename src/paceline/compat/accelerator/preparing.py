"""`prepare` and its kin."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from paceline.compat.accelerator.core import Core
from paceline.compat.backends import context, deepspeed_engine, models
from paceline.compat.backends.deepspeed_plugin import DummyOptim, DummyScheduler
from paceline.compat.backends.reduction import DDPWrapper, Reduction, reduction_of
from paceline.compat.big_models.alignment import is_spread
from paceline.compat.data import loaders, loops
from paceline.compat.optimizers import AcceleratedOptimizer, AcceleratedScheduler
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils.inspection import extract_model_from_parallel
from paceline.compat.utils.sharded import model_has_dtensor
from paceline.optim.optimizers import parameters_of, prefer_fused
from paceline.optim.state import move_state
from paceline.parallel import DDP, Megatron, Strategy


class Preparing(Core):
    def prepare(self, *args: Any, device_placement: Sequence[bool] | None = None) -> Any:
        """Each model, optimizer, loader and scheduler, ready for the job. Others pass through."""
        placements = [None] * len(args) if device_placement is None else list(device_placement)
        if len(placements) != len(args):
            raise ValueError(
                f"device_placement has {len(placements)} values for {len(args)} objects. "
                "Give one for each."
            )
        found = list(args)

        def prepare_each(kind: type, prepare: Callable[..., Any]) -> None:
            for position, placement in enumerate(placements):
                if isinstance(found[position], kind):
                    found[position] = prepare(found[position], placement)

        if self.deepspeed_plugin is not None:
            prepare_each(DataLoader, self.prepare_data_loader)
            found = self._prepare_deepspeed(found)
        elif any(isinstance(one, DummyOptim | DummyScheduler) for one in args):
            raise ValueError("DummyOptim and DummyScheduler need DeepSpeed. Pass real ones.")
        else:
            optimizers = [_plain(one) for one in args if isinstance(one, Optimizer)]
            prepare_each(nn.Module, functools.partial(self._prepare_model, optimizers=optimizers))
            prepare_each(Optimizer, self.prepare_optimizer)
        prepare_each(DataLoader, self.prepare_data_loader)
        prepare_each(LRScheduler, lambda scheduler, _: self.prepare_scheduler(scheduler))
        return found[0] if len(found) == 1 else tuple(found)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """With `evaluation_mode`, the model gets its device and precision, and stays whole."""
        only_runs = evaluation_mode or self.deepspeed_plugin is not None
        return self._prepare_model(model, device_placement, only_runs)

    def _prepare_model(
        self,
        model: Any,
        placement: bool | None,
        only_runs: bool = False,
        optimizers: Sequence[Optimizer] = (),
    ) -> Any:
        is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        is_wrapped |= _is_scripts_own(model) or deepspeed_engine.is_engine(model)
        if not (is_wrapped or _is_sharded(model)):
            model = self._start_model(model, placement, only_runs, optimizers)
            if not only_runs:
                vars(model).update(_is_accelerate_prepared=True, _is_paceline_prepared=True)
        if reduction := reduction_of(model):
            self._remember(reduction)
        plain = extract_model_from_parallel(model)
        self._models = [
            one for one in self._models if extract_model_from_parallel(one) is not plain
        ]
        # Save and load hooks get these, and tell them apart by their classes.
        self._models.append(model.module if isinstance(model, DDPWrapper) else model)
        return model

    def _start_model(
        self, model: Any, placement: bool | None, only_runs: bool, optimizers: Sequence[Optimizer]
    ) -> Any:
        precision = self.mixed_precision if self.native_amp else "no"
        strategy, prepared = None if only_runs else self._strategy_for(model, precision), model
        trains = not only_runs and any(p.requires_grad for p in model.parameters())
        places = self.device_placement if placement is None else placement
        state, splits = self.state, self.state.context_size > 1
        if (ranks := context.split_over(model)) > 1 and not only_runs:
            if strategy is not None or ranks != state.context_size:
                raise ValueError(
                    f"An earlier prepare has split this model's sequences over {ranks} processes, "
                    "and it cannot take another layout. Prepare a copy.deepcopy of it."
                )
        elif splits:
            models.compile_for_context(model, state.dynamo_plugin)
        if is_spread(model):  # Its hooks place it, so it is never moved.
            if strategy is not None or precision == "fp8" or (trains and self.use_distributed):
                raise ValueError(
                    "A model that is offloaded or spread by a device_map cannot be trained on "
                    "several processes, sharded or run in fp8. Load it without a device_map and "
                    "use FSDP, or only run it: prepare_model(model, evaluation_mode=True)."
                )
        elif strategy is not None:
            models.shard(model, strategy, precision, self.state.grid, optimizers, self._remember)
        elif trains and (state.data_size > 1 or splits):
            handler = self.ddp_handler
            prepared = models.replicate(model, handler, precision, state.grid, self._remember)
        elif precision == "fp8" or (places and models.is_empty(model)):
            models.start(DDP(), model, precision, loops.world().alone)
        elif places:
            models.move(model, self.device)
        if self._exact is not None:
            self._exact.add(model)
        models.add_autocast(model, precision, self.device, self.autocast_handler)
        if not splits:
            models.compile_in_place(model, state.dynamo_plugin, by_block=strategy is not None)
        for optimizer in self._optimizers:
            models.follow_sharding(optimizer)
        return prepared

    def _strategy_for(self, model: nn.Module, precision: str) -> Strategy | None:
        """That which divides the model between the processes, if one is to."""
        state, config = self.state, self.state.parallelism_config
        if state.megatron_lm_plugin is not None:
            state.megatron_lm_plugin.check(model)
            return Megatron()
        if state.grid is not None and model_has_dtensor(model):  # By transformers or the script.
            if state.data_size * state.context_size > 1:
                raise refusal(
                    "Training a model that is split already, with any axis but tp_size",
                    "Load it without a tp_plan: prepare splits it by its own plan.",
                )
            return None
        if state.fsdp_plugin is not None:
            return state.fsdp_plugin.strategy(model, precision, config)
        if config is not None and config.dp_shard_enabled:
            raise ValueError(
                f"dp_shard_size={config.dp_shard_size} needs FSDP. Pass an fsdp_plugin as well."
            )
        has_tensor_axis = config is not None and config.tp_enabled
        return DDP(bucket_mb=self.ddp_handler.bucket_cap_mb) if has_tensor_axis else None

    def _remember(self, reduction: Reduction) -> None:
        """Also at each forward pass, since Trainer trains a model again after `free_memory`."""
        if reduction not in self._reductions:
            model = reduction.backend.model
            others = [one for one in self._reductions if one.backend.model is not model]
            self._reductions = [*others, reduction]

    def _prepare_deepspeed(self, found: list[Any]) -> list[Any]:
        started = deepspeed_engine.start(self, found)
        if started.engine is not None:
            self._models.append(started.engine)
            if self._exact is not None:
                self._exact.add(started.engine.module)
        if started.optimizer is not None:
            self._deepspeed, started.optimizer.exact = started.engine, self._exact
            self._optimizers.append(started.optimizer)
        return started.objects

    def prepare_optimizer(
        self, optimizer: Optimizer, device_placement: bool | None = None
    ) -> AcceleratedOptimizer:
        known = (one for one in self._optimizers if one.optimizer is optimizer)
        prepared = optimizer if isinstance(optimizer, AcceleratedOptimizer) else next(known, None)
        prepared = prepared or AcceleratedOptimizer(optimizer)
        prepared.gradient_state, prepared.scaler = self.gradient_state, self.scaler
        plain = prepared.optimizer
        models.follow_sharding(prepared)
        prepared.exact = self._exact
        if (plugin := self.state.megatron_lm_plugin) is not None and plugin.gradient_clipping:
            prepared.before_step = functools.partial(
                self._clip_own, plain, plugin.gradient_clipping
            )
        prefer_fused(plain, nn.ModuleList(self._models))
        if self.device_placement if device_placement is None else device_placement:
            move_state(plain)
        if prepared not in self._optimizers:
            self._optimizers.append(prepared)
        for one in self._optimizers:
            one.is_only = len(self._optimizers) == 1
        return prepared

    def _clip_own(self, optimizer: Optimizer, max_norm: float) -> None:
        accelerator: Any = self
        accelerator.clip_grad_norm_(parameters_of(optimizer), max_norm)

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        if not isinstance(scheduler, AcceleratedScheduler):
            own = getattr(scheduler, "optimizer", None)
            matching = [one for one in self._optimizers if own in (one, one.optimizer)]
            scheduler = AcceleratedScheduler(
                scheduler,
                matching or self._optimizers,
                self.step_scheduler_with_optimizer,
                self.split_batches,
            )
            if self.step_scheduler_with_optimizer:
                scheduler.steps_per_update = self._steps_per_update(scheduler.scheduler)
        scheduler.gradient_state = self.gradient_state
        if scheduler not in self._schedulers:
            self._schedulers.append(scheduler)
        return scheduler  # type: ignore[no-any-return]

    def _steps_per_update(self, scheduler: Any) -> int | None:
        if (schedules := self._schedules) is None:
            return None
        state, count = self.state, self.state.num_processes
        if self._exact is not None:
            rounds = self.gradient_accumulation_steps
            return schedules.steps_per_update(scheduler, count, state.data_size, rounds)
        usual = 1 if self.split_batches else count // state.context_size
        return usual * schedules.factor_for_context(scheduler, count, state.context_size)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        if _is_scripts_own(data_loader) and not isinstance(data_loader, loaders.DataLoaderShard):
            return data_loader
        if not isinstance(data_loader, loaders.DataLoaderShard):
            if self._schedules is not None:
                self._schedules.note_loader(data_loader)
            data_loader = loaders.prepare_data_loader(
                data_loader,
                put_on_device=self.device_placement
                if device_placement is None
                else device_placement,
                rng_types=self.rng_types,
                slice_fn_for_dispatch=slice_fn_for_dispatch,
                _grid=self.state.grid,
                _number=len(self._dataloaders),
                **dataclasses.asdict(self.dataloader_config),
            )
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> Any:
        return loaders.skip_first_batches(dataloader, num_batches)

    def unwrap_model(
        self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> Any:
        return extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def verify_device_map(self, model: nn.Module) -> bool:
        """Whether a part of the model is spread over several devices."""
        return any(len(getattr(part, "hf_device_map", ())) > 1 for part in model.modules())


def _is_scripts_own(one: Any) -> bool:
    """Libraries mark what they have sharded or wrapped themselves, so that `prepare` leaves it."""
    marks = vars(one)
    return bool(marks.get("_is_accelerate_prepared")) and "_is_paceline_prepared" not in marks


def _is_sharded(model: nn.Module) -> bool:
    return extract_model_from_parallel(model, keep_torch_compile=False) in models.under_fsdp


def _plain(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
