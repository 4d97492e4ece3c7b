"""An `Accelerator`'s settings, and the objects that it has prepared."""

import dataclasses
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from paceline.compat import trackers
from paceline.compat.backends.deepspeed_plugin import DeepSpeedPlugin
from paceline.compat.backends.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.compat.backends.reduction import Reduction
from paceline.compat.constants import DistributedType
from paceline.compat.data import loops
from paceline.compat.data.loaders import DataLoaderShard
from paceline.compat.exact.schedules import Schedules
from paceline.compat.exact.steps import ExactSteps
from paceline.compat.optimizers import AcceleratedOptimizer, AcceleratedScheduler
from paceline.compat.parallelism import ParallelismConfig
from paceline.compat.processes import Processes
from paceline.compat.settings import (
    AORecipeKwargs,
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
)
from paceline.compat.shim.finder import is_exact
from paceline.compat.shim.unsupported import refusal
from paceline.compat.state import AcceleratorState, GradientState
from paceline.compat.trainers import TrainerSteps, WholeBatches, building_trainer, save_all_shards
from paceline.compat.utils import environment
from paceline.compat.utils.memory import release_memory
from paceline.group import comm_of
from paceline.model.precision import check_precision

Handler = TypeVar("Handler", bound=KwargsHandler)


def _shown(holder: str, name: str) -> Any:
    """A property that reads and sets an attribute of one of the accelerator's settings."""
    return property(
        lambda self: getattr(getattr(self, holder), name),
        lambda self, value: setattr(getattr(self, holder), name, value),
    )


class Core(Processes):
    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: DeepSpeedPlugin | dict[str, DeepSpeedPlugin] | None = None,
        fsdp_plugin: FullyShardedDataParallelPlugin | None = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        rng_types: list[str] | None = None,
        log_with: Any = None,
        project_dir: str | os.PathLike[str] | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[KwargsHandler] | None = None,
        dynamo_backend: str | None = None,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugins: DeepSpeedPlugin | dict[str, DeepSpeedPlugin] | None = None,
        parallelism_config: ParallelismConfig | None = None,
    ) -> None:
        _refuse_both(deepspeed_plugin=deepspeed_plugin, deepspeed_plugins=deepspeed_plugins)
        _refuse_both(dynamo_backend=dynamo_backend, dynamo_plugin=dynamo_plugin)
        handlers = _known(kwargs_handlers or ())
        self.autocast_handler = _handler(handlers, AutocastKwargs)
        self.ddp_handler = _handler(handlers, DistributedDataParallelKwargs)
        self.profile_handler = _handler(handlers, ProfileKwargs)
        if recipe := _handler(handlers, AORecipeKwargs).to_kwargs():
            raise refusal(f"AORecipeKwargs with {sorted(recipe)}", "Leave them out.")
        accumulation = _accumulation(gradient_accumulation_steps, gradient_accumulation_plugin)
        self.project_configuration = project_config or ProjectConfiguration()
        if project_dir is not None and self.project_configuration.project_dir is None:
            self.project_configuration.set_directories(os.fspath(project_dir))
        self.log_with = trackers.filter_trackers(log_with, self.logging_dir)
        self.state = AcceleratorState(
            mixed_precision,
            cpu,
            dynamo_plugin or TorchDynamoPlugin(backend=dynamo_backend),
            deepspeed_plugin or deepspeed_plugins,
            fsdp_plugin,
            torch_tp_plugin,
            megatron_lm_plugin,
            parallelism_config,
            _from_accelerator=True,
            **_handler(handlers, InitProcessGroupKwargs).to_kwargs(),
        )
        self.gradient_state = GradientState(accumulation)
        self.dataloader_config = dataloader_config or DataLoaderConfiguration()
        if split_batches is not None:
            config = self.dataloader_config
            self.dataloader_config = dataclasses.replace(config, split_batches=split_batches)
        self.device_placement = device_placement
        self.rng_types = ["generator"] if rng_types is None else rng_types
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer
        # DeepSpeed casts and scales by itself.
        self.native_amp = self.mixed_precision != "no" and self.deepspeed_plugin is None
        self.scaler: Any = None
        if self.native_amp:
            check_precision(self.mixed_precision, self.device)
        if self.native_amp and self.mixed_precision == "fp16":
            scaling = _handler(handlers, GradScalerKwargs).to_kwargs()
            if is_exact():  # Each process's loss weighs that much more, and would overflow sooner.
                first = scaling.get("init_scale", GradScalerKwargs.init_scale)
                scaling["init_scale"] = first / (self.state.data_size * self.state.context_size)
            self.scaler = torch.amp.GradScaler(self.device.type, **scaling)
        self.trackers: list[trackers.GeneralTracker] = []
        self._trigger = False
        self._custom_objects: list[Any] = []
        self._save_model_state_pre_hook: OrderedDict[int, Callable[..., None]] = OrderedDict()
        self._load_model_state_pre_hook: OrderedDict[int, Callable[..., None]] = OrderedDict()
        grid = self.state.grid
        self._exact = (
            ExactSteps(comm_of(grid.data if grid else loops.world())) if is_exact() else None
        )
        self._schedules = Schedules() if self._exact or self.state.context_size > 1 else None
        self._trainers_config: ParallelismConfig | None = None
        trainer = building_trainer(sys._getframe())
        if trainer is not None and grid is not None:
            save_all_shards(trainer, self.state)
            self._trainers_config = WholeBatches(trainer, self.state).config
        if trainer is not None and (self._exact or not self.even_batches):
            TrainerSteps(trainer, self._exact)
        self._forget()

    def _forget(self) -> None:
        if self._exact is not None:
            self._exact.forget()
        self.step = 0
        self._models: list[Any] = []
        self._optimizers: list[AcceleratedOptimizer] = []
        self._schedulers: list[AcceleratedScheduler] = []
        self._dataloaders: list[DataLoaderShard] = []
        self._reductions: list[Reduction] = []
        self._deepspeed: Any = None  # The DeepSpeed engine that trains.

    def free_memory(self, *objects: Any) -> list[None]:
        """Let go of everything prepared, and empty the device's cache."""
        self._forget()
        return release_memory(*objects)

    def clear(self, *objects: Any) -> list[None]:
        return self.free_memory(*objects)

    device = _shown("state", "device")
    distributed_type = _shown("state", "distributed_type")
    process_index = _shown("state", "process_index")
    local_process_index = _shown("state", "local_process_index")
    mixed_precision = _shown("state", "mixed_precision")
    deepspeed_plugin = _shown("state", "deepspeed_plugin")
    is_fsdp2 = _shown("state", "is_fsdp2")
    is_composable_parallelism_enabled = _shown("state", "is_fsdp2")
    torch_device_mesh = _shown("state", "device_mesh")
    split_batches = _shown("dataloader_config", "split_batches")
    dispatch_batches = _shown("dataloader_config", "dispatch_batches")
    even_batches = _shown("dataloader_config", "even_batches")
    use_seedable_sampler = _shown("dataloader_config", "use_seedable_sampler")
    non_blocking = _shown("dataloader_config", "non_blocking")
    use_stateful_dataloader = _shown("dataloader_config", "use_stateful_dataloader")
    project_dir = _shown("project_configuration", "project_dir")
    logging_dir = _shown("project_configuration", "logging_dir")
    save_iteration = _shown("project_configuration", "iteration")
    sync_gradients = _shown("gradient_state", "sync_gradients")
    pipeline_parallel_rank = 0

    @property
    def parallelism_config(self) -> Any:
        return self._trainers_config or self.state.parallelism_config

    @parallelism_config.setter
    def parallelism_config(self, config: ParallelismConfig | None) -> None:
        self.state.parallelism_config, self._trainers_config = config, None

    @property
    def num_processes(self) -> int:
        is_driven = self._exact is not None and self._exact.is_driven
        if self._schedules is not None and not (is_driven or loops.current_loop()):
            self._schedules.note_count_read(sys._getframe(1))
        return self.state.num_processes

    @num_processes.setter
    def num_processes(self, count: int) -> None:
        self.state.num_processes = count

    @property
    def data_parallel_rank(self) -> int:
        return self.process_index if self.state.grid is None else self.state.grid.data.rank

    @property
    def tensor_parallel_rank(self) -> int:
        return 0 if self.state.grid is None else self.state.grid.tensor.rank

    @property
    def context_parallel_rank(self) -> int:
        return 0 if self.state.grid is None else self.state.grid.context.rank

    @property
    def should_save_model(self) -> bool:
        return self.is_local_main_process

    @property
    def multi_device(self) -> bool:
        plain = self.distributed_type not in (DistributedType.FSDP, DistributedType.DEEPSPEED)
        return plain and self.use_distributed and self.device.type != "cpu"

    @property
    def fp8_backend(self) -> str | None:
        return "AO" if self.mixed_precision == "fp8" else None

    @property
    def data_parallel_shard_rank(self) -> int:
        config = self.parallelism_config
        shards = config.dp_shard_size if config else self.num_processes if self.is_fsdp2 else 1
        return int(self.data_parallel_rank % shards)

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self.gradient_state.plugin_kwargs["num_steps"] = _checked_steps(steps)


def _refuse_both(**given: Any) -> None:
    if None not in given.values():
        raise ValueError(f"{' and '.join(given)} exclude each other. Pass one.")


def _known(handlers: Sequence[KwargsHandler]) -> list[KwargsHandler]:
    kinds = (
        *(AutocastKwargs, DistributedDataParallelKwargs, GradScalerKwargs),
        *(InitProcessGroupKwargs, ProfileKwargs, AORecipeKwargs),
    )
    for handler in handlers:
        if not isinstance(handler, kinds):
            names = ", ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"kwargs_handlers holds a {type(handler).__name__}. It takes {names}.")
    return list(handlers)


def _handler(handlers: list[KwargsHandler], kind: type[Handler]) -> Handler:
    found = [handler for handler in handlers if isinstance(handler, kind)]
    if len(found) > 1:
        raise ValueError(f"kwargs_handlers holds {len(found)} {kind.__name__}. Pass one.")
    return found[0] if found else kind()


def _accumulation(steps: int, plugin: GradientAccumulationPlugin | None) -> Any:
    if plugin is None:
        launched = environment.whole_number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
        plugin = GradientAccumulationPlugin(num_steps=launched or steps)
    elif steps != 1:
        _refuse_both(gradient_accumulation_steps=steps, gradient_accumulation_plugin=plugin)
    if plugin.num_steps is not None:
        _checked_steps(plugin.num_steps)
    return plugin


def _checked_steps(steps: Any) -> int:
    if not hasattr(steps, "__index__") or steps < 1:
        raise ValueError(f"gradient_accumulation_steps={steps!r}: give a whole number, 1 or more.")
    return int(steps)
