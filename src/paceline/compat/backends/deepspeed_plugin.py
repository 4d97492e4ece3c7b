"""DeepSpeed's settings as Accelerate holds them: a config whose "auto" values are filled later."""

import base64
import binascii
import contextlib
import copy
import importlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline import documents
from paceline.compat.utils import environment
from paceline.compat.utils.imports import has_package

_PREFIX = "ACCELERATE_DEEPSPEED_"
_SAVE_WHOLE = "zero_optimization.stage3_gather_16bit_weights_on_model_save"


class HfDeepSpeedConfig:
    """A DeepSpeed config, read by dotted keys. transformers subclasses it."""

    def __init__(self, config_file_or_dict: Any) -> None:
        self.config = _read(config_file_or_dict)
        self.set_stage_and_offload()

    def set_stage_and_offload(self) -> None:
        self._stage = self.get_value("zero_optimization.stage", -1)
        places = (f"zero_optimization.offload_{kind}.device" for kind in ("optimizer", "param"))
        offloads = any(self.get_value(place) in ("cpu", "nvme") for place in places)
        self._offload = offloads and self._stage in (2, 3)

    def find_config_node(self, ds_key_long: str) -> tuple[dict[str, Any] | None, str]:
        *sections, key = ds_key_long.split(".")
        node: Any = self.config
        for section in sections:
            node = node and node.get(section)
        return node, key

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        node, key = self.find_config_node(ds_key_long)
        return (node or {}).get(key, default)

    def del_config_sub_tree(self, ds_key_long: str, must_exist: bool = False) -> None:
        node, key = self.find_config_node(ds_key_long)
        if node and key in node:
            del node[key]
        elif must_exist:
            raise ValueError(f"The DeepSpeed config has no {ds_key_long!r} to remove.")

    def is_true(self, ds_key_long: str) -> bool:
        return bool(self.get_value(ds_key_long))

    def is_false(self, ds_key_long: str) -> bool:
        return not self.get_value(ds_key_long, True)

    def is_zero2(self) -> bool:
        return bool(self._stage == 2)

    def is_zero3(self) -> bool:
        return bool(self._stage == 3)

    def is_offload(self) -> bool:
        return self._offload


def _read(given: Any) -> dict[str, Any]:
    if isinstance(given, dict):
        return copy.deepcopy(given)
    if os.path.exists(os.path.expanduser(given)):
        return documents.read(given, default_format="json")
    # DeepSpeed's own launcher passes a config as text, plain or in base64.
    for decode in (str, base64.urlsafe_b64decode):
        with contextlib.suppress(ValueError, binascii.Error):
            if isinstance(found := json.loads(decode(str(given))), dict):
                return found
    raise FileNotFoundError(f"There is no DeepSpeed config file {os.fspath(given)!r}.")


@dataclass
class DeepSpeedPlugin:
    hf_ds_config: Any = None
    gradient_accumulation_steps: int | None = None
    gradient_clipping: float | None = None
    zero_stage: int | None = None
    is_train_batch_min: bool = True
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None
    transformer_moe_cls_names: str | None = None

    def __post_init__(self) -> None:
        self.selected = False
        self._read_environment()
        given = self.hf_ds_config or environment.text(f"{_PREFIX}CONFIG_FILE") or self._template()
        known = isinstance(given, HfDeepSpeedConfig)
        self.hf_ds_config = given if known else HfDeepSpeedConfig(given)
        self.deepspeed_config: dict[str, Any] = self.hf_ds_config.config
        self.deepspeed_config.setdefault("gradient_accumulation_steps", "auto")
        self.deepspeed_config.setdefault("steps_per_print", float("inf"))
        self._apply_own_settings()
        self.hf_ds_config.set_stage_and_offload()
        self.zero_stage = self.get_value("zero_optimization.stage", 0)
        if self.zero3_init_flag is None:
            self.zero3_init_flag = environment.flag(f"{_PREFIX}ZERO3_INIT", self.zero_stage == 3)
        self.zero3_init_flag = self.zero3_init_flag and self.zero_stage == 3

    def _apply_own_settings(self) -> None:
        offload = "zero_optimization.offload"
        own = {
            "gradient_accumulation_steps": (self.gradient_accumulation_steps, "auto"),
            "gradient_clipping": (self.gradient_clipping, "auto"),
            "zero_optimization.stage": (self.zero_stage, 2),
            f"{offload}_optimizer.device": (self.offload_optimizer_device, "none"),
            f"{offload}_param.device": (self.offload_param_device, "none"),
            f"{offload}_optimizer.nvme_path": (self.offload_optimizer_nvme_path, None),
            f"{offload}_param.nvme_path": (self.offload_param_nvme_path, None),
            _SAVE_WHOLE: (self.zero3_save_16bit_model or None, False),
        }
        for key, (given, usual) in own.items():
            self.fill({key: usual if given is None else given})
            if given not in (None, "none", found := self.get_value(key)):
                warnings.warn(
                    f"{given!r} is asked for as DeepSpeed's {key}, but its config has {found!r}, "
                    'which counts. Write "auto" there.',
                    stacklevel=4,
                )

    def _read_environment(self) -> None:
        for kind in ("optimizer_device", "param_device", "optimizer_nvme_path", "param_nvme_path"):
            name = f"offload_{kind}"
            setattr(self, name, getattr(self, name) or environment.text(_PREFIX + name.upper()))
        if self.gradient_accumulation_steps is None:
            steps = environment.whole_number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
            self.gradient_accumulation_steps = steps
        clipping = environment.text("ACCELERATE_GRADIENT_CLIPPING")
        if self.gradient_clipping is None and clipping not in (None, "none", "auto"):
            self.gradient_clipping = float(str(clipping))
        if self.zero_stage is None:
            self.zero_stage = environment.whole_number(f"{_PREFIX}ZERO_STAGE")
        if self.zero3_save_16bit_model is None:
            self.zero3_save_16bit_model = environment.flag(f"{_PREFIX}ZERO3_SAVE_16BIT_MODEL")
        if self.transformer_moe_cls_names is None:
            self.transformer_moe_cls_names = environment.text(f"{_PREFIX}MOE_LAYER_CLS_NAMES")

    def _template(self) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": "auto", _SAVE_WHOLE.partition(".")[2]: "auto"}
        for kind in ("optimizer", "param"):
            zero[f"offload_{kind}"] = {"device": "auto", "nvme_path": "auto"}
        sizes = ("train_batch_size", "train_micro_batch_size_per_gpu")
        open_keys = (*sizes, "gradient_accumulation_steps", "gradient_clipping")
        return dict.fromkeys(open_keys, "auto") | {"zero_optimization": zero}

    def fill(self, values: dict[str, Any]) -> None:
        """Give each of these keys its value, where the config says "auto"."""
        for long_key, value in values.items():
            node, key = self.hf_ds_config.find_config_node(long_key)
            if node and node.get(key) == "auto":
                node[key] = value

    def is_auto(self, ds_key_long: str) -> bool:
        return bool(self.get_value(ds_key_long) == "auto")

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        return self.hf_ds_config.get_value(ds_key_long, default)

    @property
    def precision(self) -> str:
        enabled = (kind for kind in ("fp16", "bf16") if self.get_value(f"{kind}.enabled") is True)
        return next(enabled, "no")

    def set_mixed_precision(self, mixed_precision: str) -> None:
        if mixed_precision != "no" and self.precision not in ("no", mixed_precision):
            raise ValueError(
                f"mixed_precision={mixed_precision!r}, but the DeepSpeed config enables "
                f"{self.precision}. Set it in one place."
            )
        for kind in ("fp16", "bf16"):
            section = self.deepspeed_config.setdefault(kind, {"enabled": "auto"})
            if section.get("enabled", "auto") == "auto" or kind == mixed_precision:
                section["enabled"] = kind == mixed_precision
        if mixed_precision == "fp16":
            self.deepspeed_config["fp16"].setdefault("auto_cast", True)

    def set_deepspeed_weakref(self) -> None:
        """With `zero3_init_flag`, transformers then shards each model as it loads it."""
        if not (self.zero3_init_flag and has_package("transformers")):
            return
        integration = importlib.import_module("transformers.integrations.deepspeed")
        if isinstance(self.hf_ds_config, integration.HfDeepSpeedConfig):
            integration.set_hf_deepspeed_config(self.hf_ds_config)
            return
        config = {key: value for key, value in self.deepspeed_config.items() if value != "auto"}
        config.setdefault("train_micro_batch_size_per_gpu", 1)
        self.dschf = integration.HfDeepSpeedConfig(config)  # transformers holds it only weakly.

    def is_zero3_init_enabled(self) -> bool:
        return bool(self.zero3_init_flag)

    @contextlib.contextmanager
    def zero3_init_context_manager(self, enable: bool = False) -> Iterator[None]:
        earlier, self.zero3_init_flag = self.zero3_init_flag, enable
        if earlier and not enable and has_package("transformers"):
            integration = importlib.import_module("transformers.integrations.deepspeed")
            integration.unset_hf_deepspeed_config()
        self.set_deepspeed_weakref()
        try:
            yield
        finally:
            self.zero3_init_flag, self.dschf = earlier, None
            self.set_deepspeed_weakref()


class DummyOptim:
    """Holds the place of the optimizer that the DeepSpeed config describes."""

    def __init__(self, params: Any, lr: float = 0.001, weight_decay: float = 0, **kwargs: Any):
        self.params = params
        self.lr = lr
        self.weight_decay = weight_decay
        self.kwargs = kwargs


class DummyScheduler:
    """Holds the place of the config's scheduler, or of `lr_scheduler_callable(optimizer)`."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.optimizer = optimizer
        self.total_num_steps = total_num_steps
        self.warmup_num_steps = warmup_num_steps
        self.lr_scheduler_callable = lr_scheduler_callable
        self.kwargs = kwargs
