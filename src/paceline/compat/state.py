"""Accelerate's state objects.

There, all instances of each class are one. Here only the processes are shared: an `Accelerator`
has its own `AcceleratorState` and `GradientState`, and one built without arguments shows the
newest `Accelerator`'s.
"""

from datetime import timedelta
from typing import Any, ClassVar

import torch

from paceline.compat.backends.deepspeed_plugin import DeepSpeedPlugin
from paceline.compat.backends.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.compat.backends.megatron_plugin import MegatronLMPlugin
from paceline.compat.constants import DistributedType, PrecisionType, member
from paceline.compat.data import loops
from paceline.compat.parallelism import ParallelismConfig
from paceline.compat.processes import Processes
from paceline.compat.settings import (
    GradientAccumulationPlugin,
    TorchDynamoPlugin,
)
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils import environment
from paceline.group import Grid, Group, comm_of, init
from paceline.group.bootstrap.startup import started_world
from paceline.parallel import Megatron
from paceline.parallel.deepspeed.library import connect as connect_deepspeed

_TIMEOUT = timedelta(minutes=30)


class PartialState(Processes):
    """The processes. It holds plain values only, because Trainer pickles it."""

    _shared_state: ClassVar[dict[str, Any]] = {}
    backend: str | None

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        if not self._shared_state:
            self._shared_state.update(_describe(_connect(cpu, **kwargs), cpu))
        elif cpu:
            init(device="cpu")  # Raises if the process is on another device already.
        vars(self).update(PartialState._shared_state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "debug":
            PartialState._shared_state[name] = value
        super().__setattr__(name, value)

    @staticmethod
    def _reset_state() -> None:
        """The connection stays, so the next `PartialState` finds the same processes."""
        PartialState._shared_state.clear()

    @property
    def initialized(self) -> bool:
        return True

    @property
    def default_device(self) -> torch.device:
        return torch.device(self.device.type)

    def set_device(self) -> None:
        """Nothing is left to do: connecting chose the device."""

    def destroy_process_group(self, group: Any = None) -> None:
        """End a group of the script's own. The job's connection closes when the process exits."""
        if group is not None and group is not torch.distributed.group.WORLD:
            torch.distributed.destroy_process_group(group)

    def __repr__(self) -> str:
        backend = f"  Backend: {self.backend}" if self.backend else ""
        return (
            f"Distributed environment: {self.distributed_type}{backend}\n"
            f"Num processes: {self.num_processes}\n"
            f"Process index: {self.process_index}\n"
            f"Local process index: {self.local_process_index}\n"
            f"Device: {self.device}\n"
        )


def _connect(
    cpu: bool,
    backend: str | None = None,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    **others: Any,
) -> Group:
    if init_method not in (None, "env://"):
        others["init_method"] = init_method
    if others:
        raise refusal(
            f"Connecting with {others}",
            "Call torch.distributed.init_process_group first; its connection is adopted.",
        )
    cpu = cpu or environment.flag("ACCELERATE_USE_CPU")
    device = "cpu" if cpu else environment.text("ACCELERATE_TORCH_DEVICE")
    # The device's own back end is the default, and InitProcessGroupKwargs names NCCL unasked.
    if backend == "nccl" or (backend == "gloo" and cpu):
        backend = None
    if started_world() is not None:
        return init(device=device, backend=backend)
    return init(device=device, backend=backend, timeout=(timeout or _TIMEOUT).total_seconds())


def _describe(world: Group, cpu: bool) -> dict[str, Any]:
    kind, backend = DistributedType.NO, None
    if world.launched:
        name = "GPU" if world.device.type == "cuda" else world.device.type.upper()
        kind = DistributedType.__members__.get(f"MULTI_{name}", kind)
        backend = comm_of(world).context.backend.rpartition(":")[2]
    if environment.flag("ACCELERATE_USE_DEEPSPEED"):
        kind = DistributedType.DEEPSPEED
        connect_deepspeed(comm_of(world))
    return {
        "_cpu": cpu,
        "backend": backend,
        "device": world.device if world.launched else torch.device(world.device.type),
        "debug": environment.flag("ACCELERATE_DEBUG_MODE"),
        "distributed_type": kind,
        "num_processes": world.size,
        "process_index": world.rank,
        "local_process_index": world.local_rank,
        "fork_launched": False,
    }


class AcceleratorState(PartialState):
    """The processes, the precision and the plugins."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugin: DeepSpeedPlugin | dict[str, DeepSpeedPlugin] | None = None,
        fsdp_plugin: FullyShardedDataParallelPlugin | None = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        parallelism_config: ParallelismConfig | None = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        if self._shared_state and not _from_accelerator:
            vars(self).update(self._shared_state)
            return
        if torch_tp_plugin is not None:
            raise refusal("torch_tp_plugin", "Pass ParallelismConfig(tp_size=...).")
        if not isinstance(megatron_lm_plugin, MegatronLMPlugin | None):
            raise TypeError(f"megatron_lm_plugin={megatron_lm_plugin!r}: pass a MegatronLMPlugin.")
        if megatron_lm_plugin is None and environment.flag("ACCELERATE_USE_MEGATRON_LM"):
            megatron_lm_plugin = MegatronLMPlugin()
        if deepspeed_plugin is None and environment.flag("ACCELERATE_USE_DEEPSPEED"):
            deepspeed_plugin = DeepSpeedPlugin()
        if fsdp_plugin is None and environment.flag("ACCELERATE_USE_FSDP"):
            fsdp_plugin = FullyShardedDataParallelPlugin()
        if parallelism_config is None and environment.flag("ACCELERATE_USE_PARALLELISM_CONFIG"):
            parallelism_config = ParallelismConfig()
        _refuse_several(FSDP=fsdp_plugin, DeepSpeed=deepspeed_plugin, Megatron=megatron_lm_plugin)
        precision = mixed_precision or environment.text("ACCELERATE_MIXED_PRECISION") or "no"
        self.mixed_precision: str = member(PrecisionType, precision, "mixed_precision").value
        vars(self).update(vars(PartialState(cpu, **kwargs)))
        self.dynamo_plugin = dynamo_plugin or TorchDynamoPlugin()
        self.fsdp_plugin = fsdp_plugin
        self.deepspeed_plugins = deepspeed_plugin
        self.parallelism_config = parallelism_config
        self.megatron_lm_plugin = megatron_lm_plugin
        self.torch_tp_plugin = self.device_mesh = None
        self.grid: Grid | None = None
        if parallelism_config is not None:
            self._lay_out(parallelism_config)
        if megatron_lm_plugin is not None:
            self.distributed_type = DistributedType.MEGATRON_LM
            self.grid = loops.world().grid(tensor=megatron_lm_plugin.tp_degree)
            Megatron.initialize(self.grid)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
        if deepspeed_plugin is not None:
            self.distributed_type = DistributedType.DEEPSPEED
            self._adopt_deepspeed()
        self._shared_state.clear()
        self._shared_state.update(vars(self))

    def _lay_out(self, config: ParallelismConfig) -> None:
        config.check(self.num_processes)
        if config.non_data_parallel_size > 1:
            others = {"DeepSpeed": self.deepspeed_plugins, "Megatron": self.megatron_lm_plugin}
            if config.sp_enabled and self.deepspeed_plugins is not None:
                raise refusal(
                    f"sp_size={config.sp_size} under DeepSpeed",
                    "Turn DeepSpeed off and keep sp_size: it runs under FSDP or DDP.",
                )
            _refuse_several(**{f"{config.non_dp_dim_names[0]}_size": config}, **others)
            self.grid = loops.world().grid(tensor=config.tp_size or 1, context=config._context_size)
        if config.total_size > 1:
            with loops.together().tracked("the building of the device mesh"):
                self.device_mesh = config.get_device_mesh(self.device.type)

    @property
    def data_size(self) -> int:
        """How many of the processes get different batches."""
        return self.num_processes if self.grid is None else self.grid.data.size

    @property
    def context_size(self) -> int:
        """How many of the processes split each sequence."""
        return 1 if self.grid is None else self.grid.context.size

    def _adopt_deepspeed(self) -> None:
        connect_deepspeed(comm_of(loops.world()))  # Before transformers loads a model through it.
        first, *_ = plugins = list(self._named_plugins().values())
        for plugin in plugins:
            plugin.set_mixed_precision(self.mixed_precision)
            plugin.selected = plugin is first
        first.set_deepspeed_weakref()
        self.mixed_precision = first.precision

    def _named_plugins(self) -> dict[str, DeepSpeedPlugin]:
        plugins = self.deepspeed_plugins
        return {"": plugins} if isinstance(plugins, DeepSpeedPlugin) else plugins or {}

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        AcceleratorState._shared_state.clear()
        if reset_partial_state:
            PartialState._reset_state()

    @property
    def is_fsdp2(self) -> bool:
        return self.fsdp_plugin is not None and self.fsdp_plugin.fsdp_version == 2

    @property
    def deepspeed_plugin(self) -> DeepSpeedPlugin | None:
        plugins = list(self._named_plugins().values())
        return next((plugin for plugin in plugins if plugin.selected), next(iter(plugins), None))

    def get_deepspeed_plugin(self, name: str) -> DeepSpeedPlugin:
        return self._named_plugins()[name]

    def select_deepspeed_plugin(self, name: str | None = None) -> None:
        chosen = self.get_deepspeed_plugin(name or "")
        for plugin in self._named_plugins().values():
            plugin.selected = plugin is chosen
        chosen.set_deepspeed_weakref()

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nMixed precision type: {self.mixed_precision}\n"


def _refuse_several(**given: Any) -> None:
    if len(names := [name for name, one in given.items() if one is not None]) > 1:
        raise ValueError(
            f"Both {names[0]} and {names[1]} are asked for, by plugins or by the launch settings, "
            "and they exclude each other. Keep one."
        )


def is_initialized() -> bool:
    """Whether there is an `Accelerator` for `AcceleratorState()` to show."""
    return bool(AcceleratorState._shared_state)


def rank_without_context() -> int:
    """This process's rank in the same job without a context axis. It is for seeds."""
    grid: Grid | None = AcceleratorState._shared_state.get("grid")
    return grid.data.rank * grid.tensor.size + grid.tensor.rank if grid else loops.world().rank


def get_active_deepspeed_plugin(state: AcceleratorState) -> DeepSpeedPlugin:
    if state.deepspeed_plugin is None:
        raise ValueError("DeepSpeed is not in use. Pass a deepspeed_plugin to the Accelerator.")
    return state.deepspeed_plugin


class GradientState:
    """Whether the present batch ends an accumulation, and where its loader stands."""

    _newest: ClassVar["GradientState | None"] = None
    sync_gradients: bool
    plugin_kwargs: dict[str, Any]

    def __init__(
        self, gradient_accumulation_plugin: GradientAccumulationPlugin | None = None
    ) -> None:
        plugin = gradient_accumulation_plugin
        if plugin is None and GradientState._newest is not None:
            self.__dict__ = vars(GradientState._newest)
            return
        self.sync_gradients = True
        self.plugin_kwargs = plugin.to_kwargs() if plugin else {}
        GradientState._newest = self

    @staticmethod
    def _reset_state() -> None:
        GradientState._newest = None

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        self.sync_gradients = sync_gradients

    @property
    def num_steps(self) -> int:
        return int(self.plugin_kwargs.get("num_steps", 1))

    @property
    def adjust_scheduler(self) -> bool:
        return bool(self.plugin_kwargs.get("adjust_scheduler", False))

    @property
    def sync_with_dataloader(self) -> bool:
        return bool(self.plugin_kwargs.get("sync_with_dataloader", True))

    @property
    def in_dataloader(self) -> bool:
        return loops.current_loop() is not None

    @property
    def active_dataloader(self) -> Any:
        return getattr(loops.newest_loop(), "loader", None)

    @property
    def end_of_dataloader(self) -> bool:
        return bool(getattr(self.active_dataloader, "end_of_dataloader", False))

    @property
    def remainder(self) -> int:
        return int(getattr(self.active_dataloader, "remainder", -1))
