"""The dataclasses that configure an `Accelerator`, apart from the FSDP and DeepSpeed plugins."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from paceline.compat.constants import DDPCommunicationHookType, DynamoBackend, member
from paceline.compat.parallelism import ParallelismConfig as ParallelismConfig  # As released.
from paceline.compat.utils import environment


@dataclass
class KwargsHandler:
    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def to_kwargs(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        defaults = {found.name: _default(found) for found in dataclasses.fields(self)}
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


def _default(found: dataclasses.Field[Any]) -> Any:
    factory = found.default_factory
    return found.default if factory is dataclasses.MISSING else factory()


@dataclass
class AutocastKwargs(KwargsHandler):
    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: int = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)

    def to_dict(
        self, ignore_keys: tuple[str, ...] = ("comm_hook", "comm_wrapper", "comm_state_option")
    ) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name not in ignore_keys}


@dataclass
class GradScalerKwargs(KwargsHandler):
    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    backend: str | None = "nccl"
    init_method: str | None = None
    timeout: timedelta | None = None


@dataclass
class AORecipeKwargs(KwargsHandler):
    config: Any = None
    module_filter_func: Callable[..., bool] | None = None
    pad_inner_dim: bool | None = None
    enable_fsdp_float8_all_gather: bool | None = None


@dataclass
class ProfileKwargs(KwargsHandler):
    activities: list[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[..., Any] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | None = None

    def build(self) -> Any:
        """A `torch.profiler.profile` with these settings."""
        from torch import profiler

        options = dict(vars(self))
        del options["output_trace_dir"]
        if (schedule := options.pop("schedule_option")) is not None:
            options["schedule"] = profiler.schedule(**schedule)
        if self.activities is not None:
            known = {
                name.lower(): kind for name, kind in profiler.ProfilerActivity.__members__.items()
            }
            if not set(self.activities) <= set(known):
                raise ValueError(f"activities={self.activities!r}: choose from {sorted(known)}.")
            options["activities"] = [known[name] for name in self.activities]
        return profiler.profile(**options)


@dataclass
class DataLoaderConfiguration:
    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass
class ProjectConfiguration:
    project_dir: str | None = None
    logging_dir: str | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        if self.total_limit is not None and self.total_limit < 1:
            raise ValueError(
                f"total_limit={self.total_limit}: keep at least one checkpoint, or leave it out."
            )
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: str | None = None) -> None:
        self.project_dir = project_dir
        if self.logging_dir is None:
            self.logging_dir = project_dir


@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    num_steps: int | None = None
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False


@dataclass
class TorchDynamoPlugin(KwargsHandler):
    backend: Any = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: Any = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        prefix = "ACCELERATE_DYNAMO_"
        backend = self.backend or environment.text(f"{prefix}BACKEND") or "no"
        self.backend = member(DynamoBackend, backend, "dynamo_backend")
        self.mode = self.mode or environment.text(f"{prefix}MODE") or "default"
        if self.fullgraph is None:
            self.fullgraph = environment.flag(f"{prefix}USE_FULLGRAPH")
        if self.dynamic is None and environment.text(f"{prefix}USE_DYNAMIC"):
            self.dynamic = environment.flag(f"{prefix}USE_DYNAMIC")
        if self.use_regional_compilation is None:
            self.use_regional_compilation = environment.flag(f"{prefix}USE_REGIONAL_COMPILATION")

    def to_kwargs(self) -> dict[str, Any]:
        """The arguments for `torch.compile` that differ from its defaults."""
        options = self.to_dict() | {"backend": self.backend.lower()}
        del options["use_regional_compilation"]
        defaults = {"backend": "no", "mode": "default", "fullgraph": False, "disable": False}
        return {name: value for name, value in options.items() if value != defaults.get(name)}
