"""The file that `accelerate config` writes, read into launch options."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from paceline import documents
from paceline.compat.constants import DistributedType
from paceline.compat.launch import options
from paceline.compat.launch.options import OPTIONS
from paceline.compat.utils import environment

_SECTIONS = {option.section for option in OPTIONS.values() if option.section}
_ALSO_AT_THE_TOP = ("dynamo_backend", "mpirun_hostfile")
# Keys that a file, or a file of an older Accelerate, spells unlike the flag.
_SPELLINGS = {
    "use_cpu": "cpu",
    "tpu_use_cluster": "tpu_cluster",
    "fsdp_backward_prefetch_policy": "fsdp_backward_prefetch",
    "deepspeed_config.gradient_accumulation_steps": "deepspeed_gradient_accumulation_steps",
}
# What Accelerate takes for a key that a file leaves out.
_DEFAULTS = {
    "compute_environment": "LOCAL_MACHINE",
    "distributed_type": "NO",
    "mixed_precision": None,
    "num_processes": -1,
    "machine_rank": 0,
    "num_machines": 1,
    "rdzv_backend": "static",
    "main_training_function": "main",
    **dict.fromkeys(("use_cpu", "debug", "same_network", "enable_cpu_affinity"), False),
    **dict.fromkeys(("downcast_bf16", "tpu_use_cluster", "tpu_use_sudo"), False),
    **dict.fromkeys(("gpu_ids", "main_process_ip", "main_process_port", "tpu_name", "tpu_zone")),
    **dict.fromkeys(("command_file", "commands", "tpu_vm", "tpu_env")),
}


def _default_folder() -> Path:
    cache = Path(environment.text("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    return Path(environment.text("HF_HOME") or cache).expanduser() / "accelerate"


def default_path() -> Path | None:
    paths = (_default_folder() / f"default_config.{kind}" for kind in ("yaml", "json"))
    return next(filter(Path.is_file, paths), None)


default_yaml_config_file = default_json_config_file = str(_default_folder() / "default_config.yaml")
default_config_file = str(default_path() or default_yaml_config_file)


class ClusterConfig(SimpleNamespace):
    """A config file's keys as attributes, whether or not Paceline can launch it."""

    def __init__(self, **keys: Any) -> None:
        sections = {name: keys.get(name) or {} for name in sorted(_SECTIONS)}
        super().__init__(**_DEFAULTS | keys | sections)
        kind = options.read("distributed_type", vars(self)["distributed_type"], "distributed_type")
        self.distributed_type = DistributedType(kind)

    def to_dict(self) -> dict[str, Any]:
        keys = vars(self) | {"distributed_type": self.distributed_type.value}
        return {name: value for name, value in keys.items() if value not in (None, {})}

    def to_json_file(self, json_file: str | Path) -> None:
        Path(json_file).write_text(json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n")

    def to_yaml_file(self, yaml_file: str | Path) -> None:
        self.to_json_file(yaml_file)  # JSON is YAML too.


def load_config_from_file(config_file: str | Path | None) -> ClusterConfig:
    """None is the default file."""
    path = config_file or default_path() or default_config_file
    return ClusterConfig(**documents.read(path, default_format="yaml"))


def write_basic_config(
    mixed_precision: str = "no", save_location: str | Path | None = None
) -> Path | bool:
    """A file for this machine's GPUs. If there is one already, it stays, and this gives False."""
    import torch

    path = Path(save_location or _default_folder() / "default_config.yaml")
    count = torch.accelerator.device_count()
    config = ClusterConfig(
        distributed_type="MULTI_GPU" if count > 1 else "NO",
        mixed_precision=options.read("mixed_precision", mixed_precision, "mixed_precision"),
        num_processes=max(count, 1),
        use_cpu=not count,
    )
    if path.exists():
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    config.to_json_file(path)
    return path


def read(path: str | Path) -> options.Given:
    """Options by their flags' names. Raises ValueError or OSError."""
    document = documents.read(path, default_format="yaml")
    if not document:
        raise ValueError(f"{path} is empty. Write the settings into it, or remove it.")
    found = options.Given()
    try:
        for name, spelt, value in _entries(document, ""):
            if _meaning(name) in map(_meaning, found.values):
                raise ValueError(f"{spelt} is given twice, under two spellings. Remove one.")
            found.add(name, value, spelt)
    except ValueError as error:
        raise ValueError(documents.shortened(f"{path}: {error}")) from None
    found.spellings = {name: f"{path}: {words}" for name, words in found.spellings.items()}
    return found


def _meaning(name: str) -> str:
    return OPTIONS[name].variable or name


def _entries(mapping: dict[Any, Any], section: str) -> Iterator[tuple[str, str, Any]]:
    for key, value in mapping.items():
        spelt = f"{section}.{key}" if section else str(key)
        word = str(key).strip().replace("-", "_")
        if not section and word in _SECTIONS:
            if not isinstance(value, dict | None):
                raise ValueError(f"{spelt} is {value!r}: expected keys with values under it.")
            yield from _entries(value or {}, word)
        else:
            name = _option_name(word, section, spelt)
            if value not in (None, "", []):
                yield name, spelt, value


def _option_name(word: str, section: str, spelt: str) -> str:
    prefix = "fp8_" if section == "fp8_config" and not word.startswith("fp8_") else ""
    name = _SPELLINGS.get(word) or _SPELLINGS.get(f"{section}.{word}", prefix + word)
    if name in OPTIONS:
        home = OPTIONS[name].section
        if home == section or (not section and name in _ALSO_AT_THE_TOP):
            return name
        where = f"under {home}" if home else "at the top level"
        raise ValueError(f"{spelt} belongs {where}. Move it, or check its indentation.")
    near = [name for name, option in OPTIONS.items() if option.section == section]
    known = [*near, *([] if section else [*_SECTIONS, "use_cpu"])]
    known = [one.replace("deepspeed_gradient", "gradient") for one in known]
    guess = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(name, known, 1))
    raise ValueError(f"{spelt} is not a setting.{guess}")
