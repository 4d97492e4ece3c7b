"""Handing a model to DeepSpeed.

Scripts and Trainer use DeepSpeed's own engine for its updates and its checkpoints, so here it runs
whole, on the connection that Paceline's DeepSpeed strategy makes.
"""

import copy
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.compat.backends.deepspeed_plugin import DeepSpeedPlugin, DummyOptim, DummyScheduler
from paceline.compat.backends.reduction import fetch_idle_before
from paceline.compat.data import loops
from paceline.compat.data.loaders import DataLoaderShard
from paceline.compat.optimizers import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from paceline.parallel.deepspeed.config import auto_sizes
from paceline.parallel.deepspeed.library import connect, device_named

if TYPE_CHECKING:
    from paceline.compat.accelerator.core import Core

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


@dataclass(frozen=True)
class Started:
    objects: list[Any]
    engine: Any = None
    optimizer: DeepSpeedOptimizerWrapper | None = None


def is_engine(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def start(accelerator: "Core", objects: list[Any]) -> Started:
    """`objects`, with the model, its optimizer and a scheduler of DeepSpeed's own replaced."""
    plugin: DeepSpeedPlugin = accelerator.deepspeed_plugin
    model, optimizer = _only(objects, nn.Module), _only(objects, Optimizer | DummyOptim)
    scheduler = _only(objects, DummyScheduler)
    if model is None or is_engine(model):
        if optimizer is not None and not isinstance(optimizer, DeepSpeedOptimizerWrapper):
            raise ValueError("Under DeepSpeed, prepare an optimizer in one call with its model.")
        return Started(objects)
    _fill_sizes(plugin, accelerator, objects, model)
    arguments = _optimizing(plugin, accelerator, optimizer, scheduler)
    config = copy.deepcopy(plugin.deepspeed_config)
    if optimizer is None:
        config = {
            key: value for key, value in config.items() if key not in ("optimizer", "scheduler")
        }
        if plugin.zero_stage != 3:  # The other stages shard only what an optimizer needs.
            config["zero_optimization"] = {"stage": 0}
    if unfilled := list(_auto_keys(config)):
        raise ValueError(f'The DeepSpeed config has "auto" for {unfilled}. Give these values.')
    comm = loops.together()
    deepspeed = connect(comm)
    if plugin.transformer_moe_cls_names:
        names = plugin.transformer_moe_cls_names.split(",")
        deepspeed.utils.set_z3_leaf_modules(model, [name.strip() for name in names])
    with comm.tracked("DeepSpeed's start"), device_named(comm.device):
        engine, inner, _, schedule = deepspeed.initialize(model=model, config=config, **arguments)
    if plugin.zero_stage == 3:
        fetch_idle_before(model)
    wrapper = None if optimizer is None else DeepSpeedOptimizerWrapper(inner)
    replaced = {id(model): engine, id(optimizer): wrapper}
    if scheduler is not None:
        replaced[id(scheduler)] = DeepSpeedSchedulerWrapper(schedule, wrapper)
    return Started([replaced.get(id(one), one) for one in objects], engine, wrapper)


def _only(objects: list[Any], kind: Any) -> Any:
    found = [one for one in objects if isinstance(one, kind)]
    if len(found) > 1:
        raise ValueError(
            f"DeepSpeed takes one {type(found[0]).__name__} in a call of prepare, not {len(found)}."
            " Give each model a call, and each model that trains an Accelerator, of its own."
        )
    return found[0] if found else None


def _fill_sizes(
    plugin: DeepSpeedPlugin, accelerator: "Core", objects: list[Any], model: nn.Module
) -> None:
    if plugin.is_auto(_MICRO_BATCH):
        totals = [one.total_batch_size for one in objects if isinstance(one, DataLoaderShard)]
        if not totals or None in totals:
            raise ValueError(
                f"DeepSpeed needs the batch size. Set {_MICRO_BATCH} in its config, or prepare a "
                "loader that has a batch_size in the same call."
            )
        total = (min if plugin.is_train_batch_min else max)(filter(None, totals))
        plugin.fill({_MICRO_BATCH: total // accelerator.num_processes})
    plugin.fill({"gradient_accumulation_steps": accelerator.gradient_accumulation_steps})
    steps = plugin.get_value("gradient_accumulation_steps")
    if accelerator.gradient_accumulation_steps not in (1, steps):
        raise ValueError(
            f"gradient_accumulation_steps is {accelerator.gradient_accumulation_steps} for the "
            f'Accelerator, but {steps} in the DeepSpeed config. Write "auto" in the config.'
        )
    accelerator.gradient_accumulation_steps = steps
    plugin.fill({"gradient_clipping": 1.0})
    if (micro := plugin.get_value(_MICRO_BATCH)) is not None:
        plugin.fill({"train_batch_size": micro * steps * accelerator.num_processes})
    plugin.fill({f"zero_optimization.{key}": size for key, size in auto_sizes(model).items()})


def _optimizing(
    plugin: DeepSpeedPlugin, accelerator: "Core", optimizer: Any, scheduler: Any
) -> dict[str, Any]:
    """The arguments for `deepspeed.initialize` that say who makes the optimizer and scheduler."""
    config, arguments = plugin.deepspeed_config, {}
    if optimizer is None:
        return {}
    if ("optimizer" in config) != isinstance(optimizer, DummyOptim):
        raise ValueError(
            'An "optimizer" section in the DeepSpeed config and a DummyOptim in the script go '
            "together. Use both, or neither."
        )
    if isinstance(optimizer, DummyOptim):
        arguments["model_parameters"] = optimizer.params
        own = {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay} | optimizer.kwargs
        plugin.fill({f"optimizer.params.{key}": value for key, value in own.items()})
    else:
        arguments["optimizer"] = optimizer
        config.setdefault("zero_allow_untested_optimizer", True)
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    if scheduler is not None and scheduler.lr_scheduler_callable is not None:
        return arguments | {"lr_scheduler": scheduler.lr_scheduler_callable}
    if ("scheduler" in config) != (scheduler is not None):
        raise ValueError(
            'A "scheduler" section in the DeepSpeed config and a DummyScheduler in the script go '
            "together. Use both, or neither."
        )
    if scheduler is not None:
        own = {"warmup_min_lr": 0, "warmup_num_steps": scheduler.warmup_num_steps}
        own["warmup_max_lr"] = getattr(optimizer, "lr", None) or optimizer.defaults["lr"]
        if (total := scheduler.total_num_steps) is not None:
            shared_by = 1 if accelerator.split_batches else accelerator.num_processes
            own["total_num_steps"] = math.ceil(total / shared_by)
        plugin.fill({f"scheduler.params.{key}": value for key, value in own.items()})
    return arguments


def _auto_keys(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _auto_keys(value, f"{prefix}{key}.")
        elif value == "auto":
            yield prefix + key


def backward(engine: Any, loss: Tensor, ends_step: bool, options: dict[str, Any]) -> None:
    if engine is None:
        raise RuntimeError("Under DeepSpeed, prepare a model with its optimizer before backward.")
    with loops.together().tracked("backward"):
        engine.set_gradient_accumulation_boundary(ends_step)
        engine.backward(loss, **options)
        if ends_step:
            engine.step()


def weights(engine: Any) -> Any:
    if engine.zero_optimization_stage() < 3:
        # The parameters are views of one flat buffer, which a file would otherwise hold whole.
        from deepspeed.checkpoint.utils import clone_tensors_for_torch_save

        return clone_tensors_for_torch_save(engine.module.state_dict())
    if not engine.zero_gather_16bit_weights_on_model_save():
        # Trainer catches this kind of error, and saves DeepSpeed's own checkpoint instead.
        raise ValueError(
            "ZeRO-3 gathers the weights only with stage3_gather_16bit_weights_on_model_save. Set "
            "it in the config, or pass zero3_save_16bit_model=True."
        )
    with loops.together().tracked("get_state_dict"):
        return engine._zero3_consolidated_16bit_state_dict()
