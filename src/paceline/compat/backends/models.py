"""Preparing a model: its device, its precision, its strategy and its compilation."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from paceline._torch.compile import compile_call
from paceline.compat.backends import context
from paceline.compat.backends.reduction import DDPWrapper, FullShards, Reduction, Replicas, Shards
from paceline.compat.constants import DDPCommunicationHookType
from paceline.compat.data import loops
from paceline.compat.exact.draws import script_seed
from paceline.compat.optimizers import AcceleratedOptimizer
from paceline.compat.settings import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    TorchDynamoPlugin,
)
from paceline.compat.shim.finder import is_exact
from paceline.compat.shim.unsupported import refusal
from paceline.compat.utils import environment
from paceline.compat.utils.inspection import extract_model_from_parallel
from paceline.compat.utils.structures import convert_to_fp32
from paceline.group import Grid, Group
from paceline.group.late_checks import user_level
from paceline.model.blocks import repeated_blocks
from paceline.model.compile import compile_blocks
from paceline.model.meta_init import allocate
from paceline.model.parameters import keeping_parameters, rebinding
from paceline.model.placement import broadcast_from_main
from paceline.model.precision import COMPUTE_DTYPES
from paceline.optim.optimizers import parameters_of
from paceline.parallel import DDP, FSDP, Strategy, start_backend
from paceline.parallel.axes import Axes
from paceline.parallel.backend import Backend, Setup
from paceline.tensors.nested import listed
from paceline.tensors.sharded import is_dtensor

OnForward = Callable[[Reduction], None]

under_fsdp: WeakSet[nn.Module] = WeakSet()  # On one process too, where they stay whole.
_successors = WeakIdKeyDictionary()  # Of parameters that sharding replaced.


def autocast(precision: str, device: torch.device, handler: AutocastKwargs) -> torch.autocast:
    return torch.autocast(device.type, COMPUTE_DTYPES[precision], **handler.to_kwargs())


def add_autocast(
    model: nn.Module, precision: str, device: torch.device, handler: AutocastKwargs
) -> None:
    """Make `forward` compute in this precision and return float32. A copy of the model does too."""
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    if precision == "no":
        return
    original = model.forward
    is_method = getattr(original, "__self__", None) is model
    function: Any = original.__func__ if is_method else original  # type: ignore[attr-defined]

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with autocast(precision, device, handler):
            return convert_to_fp32(function(*args, **kwargs))

    vars(model)["_original_forward"] = original
    model.forward = types.MethodType(forward, model) if is_method else forward


def start(strategy: Strategy, model: nn.Module, precision: str, layout: Group | Grid) -> Backend:
    """The optimizers stay the script's to step, so the back end gets none."""
    chosen: Any = None if precision == "no" else precision
    axes = Axes.of(layout)
    setup = Setup(
        axes=axes,
        model=model,
        optimizers=[],
        precision=chosen,
        has_grid=isinstance(layout, Grid),
        bare_dtensors=True,
    )
    if axes.world.size > 1:
        loops.together()
    backend = start_backend(strategy, setup)
    context.watch_inputs(model, axes.context)
    if unfilled := sorted(backend.state.unfilled()):
        backend.init_weights(None, axes.world.broadcast("prepare", script_seed()))
        if loops.world().is_main:
            warnings.warn(
                f"{listed(unfilled, str)} were on the meta device, and have got random first "
                "values. If the model is to start from saved weights, load them after prepare().",
                stacklevel=user_level(),
            )
    return backend


def ddp_strategy(handler: DistributedDataParallelKwargs) -> DDP:
    """The handler's other fields ask for what this DDP always does, such as allow unused layers."""
    hooks = DDPCommunicationHookType
    compressions: dict[str, Any] = {hooks.NO: None, hooks.FP16: "fp16", hooks.BF16: "bf16"}
    if handler.comm_hook not in compressions or handler.comm_wrapper != hooks.NO:
        what = f"comm_hook={handler.comm_hook!s} with comm_wrapper={handler.comm_wrapper!s}"
        raise refusal(what, "Use comm_hook=FP16 or BF16, without a wrapper.")
    return DDP(bucket_mb=handler.bucket_cap_mb, compression=compressions[handler.comm_hook])


def replicate(
    model: nn.Module,
    handler: DistributedDataParallelKwargs,
    precision: str,
    grid: Grid | None,
    on_forward: OnForward,
) -> nn.Module:
    """Each rank of a context axis has the whole loss, so the mean over all ranks is still right."""
    layout = grid if grid and context.split_over(model) == 1 else loops.world()
    reduction = Replicas(start(ddp_strategy(handler), model, precision, layout), on_forward)
    reduction.is_exact = is_exact()
    reduction.broadcasts_buffers = handler.broadcast_buffers
    reduction.lends_buckets = handler.gradient_as_bucket_view
    return DDPWrapper(model, reduction, handler)


def shard(
    model: nn.Module,
    strategy: Strategy,
    precision: str,
    grid: Grid | None,
    optimizers: Sequence[Optimizer],
    on_forward: OnForward,
) -> None:
    """Under FSDP, or along the tensor axis of a grid."""
    is_fsdp = isinstance(strategy, FSDP)
    names = WeakIdKeyDictionary({parameter: name for name, parameter in model.named_parameters()})
    own = [one for one in optimizers if all(p in names for p in parameters_of(one))]
    with rebinding(model, own):
        _complete_from_main(model)
        for parameter in model.parameters() if is_fsdp and precision != "no" else ():
            if parameter.requires_grad and parameter.dtype in COMPUTE_DTYPES.values():
                parameter.data = parameter.data.float()  # As Accelerate does, under FSDP alone.
        backend = start(strategy, model, precision, grid or loops.world())
    under_fsdp.add(model)
    if backend.shards_gradients:
        is_gathered = isinstance(strategy, FSDP) and (backend.comm.size > 1 or strategy.cpu_offload)
        (FullShards if is_gathered else Shards)(backend, on_forward)
        replaced = dict(model.named_parameters())
        _successors.update({parameter: replaced[name] for parameter, name in names.items()})


def _complete_from_main(model: nn.Module) -> None:
    """With `cpu_ram_efficient_loading`, transformers leaves parts out on the other processes."""
    comm = loops.together()
    main, *others = comm.all_gather("prepare", is_empty(model))
    if not main and (environment.flag("FSDP_CPU_RAM_EFFICIENT_LOADING") or any(others)):
        allocate(model, torch.device("cpu"))
        with comm.tracked("the sending of the main process's buffers"):
            broadcast_from_main(comm, model.buffers())  # The back end sends only saved ones.


def follow_sharding(prepared: AcceleratedOptimizer) -> None:
    """For an optimizer that is prepared after its model, or that spans several."""
    optimizer = prepared.optimizer
    for group in optimizer.param_groups:
        parameters: list[Tensor] = group["params"]
        if any(p in _successors and optimizer.state.get(p) for p in parameters):
            raise ValueError(
                "This optimizer has state for parameters that FSDP has since sharded. "
                "Prepare it in one call with its model, or load its state afterwards."
            )
        parameters[:] = [_successors.get(parameter, parameter) for parameter in parameters]
    if len(set(map(is_dtensor, parameters_of(optimizer)))) > 1:
        from torch.distributed.tensor.experimental import implicit_replication

        prepared.around_step = implicit_replication  # Or `foreach` refuses the mixture.


def compile_in_place(model: nn.Module, plugin: TorchDynamoPlugin, *, by_block: bool) -> None:
    if "backend" in (options := plugin.to_kwargs()):
        blocks = repeated_blocks(model) if by_block or plugin.use_regional_compilation else []
        for module in blocks or [model]:
            compile_call(module, **options)


def compile_for_context(model: nn.Module, plugin: TorchDynamoPlugin) -> None:
    """As the engine does: only `forward`, since the context axis goes around a block's call."""
    if "backend" in (options := plugin.to_kwargs()):
        if options != {"backend": "inductor"}:
            warnings.warn(
                "With cp_size or sp_size, the blocks are compiled by torch.compile's defaults, "
                f"and not with {options}.",
                stacklevel=user_level(),
            )
        compile_blocks(model)


def move(model: nn.Module, device: torch.device) -> None:
    """A model that is there already is left alone, since a quantized one refuses `to`."""
    here = torch.empty(0, device=device).device
    if any(tensor.device != here for tensor in (*model.parameters(), *model.buffers())):
        with keeping_parameters(model):
            model.to(device)


def is_empty(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
