"""peft's adapters: what a save notes of them, and exporting them alone or merged."""

import importlib
import json
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from paceline._torch.compile import plain_key
from paceline.checkpoint.format.reader import Reader
from paceline.checkpoint.format.values import dtype_named
from paceline.checkpoint.format.weight_files import weight_files
from paceline.checkpoint.frozen import check_frozen
from paceline.checkpoint.objects import Stateful, model_of, weights_of
from paceline.checkpoint.storage import commit
from paceline.checkpoint.weights import lone_comm, tensors_of
from paceline.tensors.nested import listed
from paceline.tensors.sharded import ShardedValue

T = TypeVar("T")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OLD = ".original_module."
_PREFIX = "base_model.model."  # Before the base model's keys, in peft's models and files.


def describe(obj: Stateful) -> dict[str, Any] | None:
    """What an export needs beside the weights, where `obj` holds one model with adapters."""
    if (model := model_of(obj)) is None or not (found := _adapted(model)):
        return None
    weights = weights_of(obj)
    if len(found) > 1 or weights is None:
        return None
    base = adapted = found[0]
    while _libraries_class(base, "peft"):
        base = next(base.children())
    names = {module: plain_key(f"{name}.") for name, module in model.named_modules()}
    statistics = {
        f"{names[module].lstrip('.')}{name}"
        for module in names
        if getattr(module, "track_running_stats", False)
        for name, _ in module.named_buffers(recurse=False)
    }
    parameters = {plain_key(key) for key, _ in model.named_parameters(remove_duplicate=False)}
    kind, config = _libraries_class(base, "transformers"), getattr(base, "config", None)
    described = {
        "prefix": names[base].lstrip("."),
        "configs": {name: one.to_dict() for name, one in adapted.peft_config.items()},
        "trained": sorted((parameters - weights.frozen) | statistics),
        "class": kind,
        # As text, since it may hold infinities.
        "config": _as_json(config.to_dict()) if kind and config else None,
    }
    plain: dict[str, Any] = json.loads(_as_json(described), parse_constant=str)
    return plain


def _adapted(module: Any) -> list[Any]:
    if isinstance(configs := getattr(module, "peft_config", None), dict) and configs:
        return [module]
    return list(dict.fromkeys(one for child in module.children() for one in _adapted(child)))


def _libraries_class(module: nn.Module, library: str) -> str | None:
    """FSDP and scripts make subclasses."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith(f"{library}."))
    return next((kind.__name__ for kind in kinds), None)


def _as_json(tree: Any) -> str:
    def convert(value: Any) -> Any:
        return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)

    return json.dumps(tree, default=convert, skipkeys=True)


def has_lora(reader: Reader, name: str) -> bool:
    configs = reader.notes("adapters").get(name, {}).get("configs", {})
    return any(config["peft_type"] == "LORA" for config in configs.values())


class Adapter:
    """One LoRA adapter of the model called `name` in a checkpoint."""

    def __init__(self, reader: Reader, name: str, chosen: str | None) -> None:
        self._reader, self._name = reader, name
        self._noted = reader.notes("adapters")[name]
        configs = self._noted["configs"]
        if chosen not in configs and (chosen is not None or len(configs) > 1):
            raise ValueError(f"{name} has the adapters {list(configs)}. Choose one with --adapter.")
        self._adapter = chosen or next(iter(configs))
        self.config = configs[self._adapter] | {"inference_mode": True}
        if self.config["peft_type"] != "LORA":
            raise ValueError(f"The adapter {self._adapter!r} is not LoRA's. Choose one that is.")

    def weights(self, stored: Mapping[str, T]) -> dict[str, T]:
        """Under peft's names: the adapter's own, and whatever else the run has trained."""
        found, trained = {}, set(self._noted["trained"])
        for key, inner in self._within(stored).items():
            if self._owner(inner) == self._adapter:
                inner = re.sub(self._marks(), _unmarked, inner)
            elif key not in trained or _OLD in inner:
                continue
            found[inner] = stored[key]
        left_out = self._within(self._reader.notes("frozen").get(self._name, {})).values()
        if lost := [key for key in left_out if self._owner(key) == self._adapter]:
            raise ValueError(
                f"The adapter's {listed(lost, str)} were frozen, so this checkpoint leaves them "
                "out. Export one that was saved without trainable_only."
            )
        return found

    def write_config(self, folder: Path) -> None:
        (folder / CONFIG).write_text(json.dumps(self.config, indent=2, sort_keys=True))

    @torch.no_grad()
    def merged(self, base: Path | None) -> Any:
        """The transformers model, once peft has added the adapter to its weights."""
        stored = tensors_of(self._reader, self._name)
        frozen = self._reader.notes("frozen").get(self._name, {})
        if bool(frozen) != (base is not None):
            raise ValueError(
                "This checkpoint leaves out the frozen weights. Give their folder with --base."
                if frozen
                else "This checkpoint holds the base model's weights too. Leave --base out."
            )
        tensors = {inner: stored[key] for key, inner in self._within(stored).items()}
        records = {inner: frozen[key] for key, inner in self._within(frozen).items()}
        dtypes = [dtype_named(record["dtype"]) for record in records.values()]
        dtypes += [one.dtype for key, one in tensors.items() if self._owner(key) is None]
        model = self._rebuilt(base, next(one for one in dtypes if one.is_floating_point))
        state = model.state_dict()
        shapes = {key: one.shape for key, one in tensors.items()}
        shapes |= {key: tuple(record["shape"]) for key, record in records.items()}
        live = {key: tuple(one.shape) for key, one in state.items()}
        if others := [key for key in shapes | live if shapes.get(key) != live.get(key)]:
            raise ValueError(
                f"The run's model is not the {self._noted['class']} that its configuration builds: "
                f"they differ in {listed(others, str)}. Export the adapter, and merge it with peft."
            )
        # A module that was trained in full replaces its original, which may be a new head's.
        records = {key: one for key, one in records.items() if _OLD not in key}
        try:
            check_frozen(lone_comm(), "export", records, state, set())
        except ValueError as error:
            raise ValueError(f"{self._reader.folder} does not fit {base}. {error}") from None
        for key, one in tensors.items():
            self._reader.fill(one, ShardedValue.of(state[key]).shards)
        return _merged(model)

    def _rebuilt(self, base: Path | None, dtype: torch.dtype) -> Any:
        try:
            peft, transformers = map(importlib.import_module, ("peft", "transformers"))
        except ModuleNotFoundError as error:
            raise ValueError(f"--merge needs {error.name}: pip install peft") from None
        if (kind := getattr(transformers, self._noted["class"] or "-", None)) is None:
            raise ValueError(
                "--merge needs a base model of one of transformers' own classes. "
                "Export the adapter, and merge it with peft's merge_and_unload."
            )
        config = kind.config_class.from_dict(json.loads(self._noted["config"]))
        if base is None:
            model = kind._from_config(config, dtype=dtype)
        elif not base.is_dir():
            raise ValueError(f"--base {base} is not a folder. Give one that save_pretrained wrote.")
        else:
            model = kind.from_pretrained(base, config=config, dtype=dtype, local_files_only=True)
        settings = self.config | {"base_model_name_or_path": None}
        return peft.get_peft_model(model, peft.get_peft_config(settings), self._adapter)

    def _within(self, keys: Mapping[str, Any]) -> dict[str, str]:
        """Keys as a model with this adapter alone would have them."""
        prefix = self._noted["prefix"]
        if outside := [key for key in keys if not key.startswith(prefix)]:
            warnings.warn(
                f"{listed(outside, str)}: outside the model that has the adapter, and so left out. "
                "For all weights, export to a name ending in .safetensors.",
                stacklevel=2,
            )
        inner = {key: _PREFIX + key.removeprefix(prefix) for key in keys if key not in outside}
        return {key: one for key, one in inner.items() if self._owner(one) in (None, self._adapter)}

    def _owner(self, key: str) -> str | None:
        found = re.search(self._marks(), key)
        return found and found["adapter"]

    def _marks(self) -> str:
        names = "|".join(map(re.escape, self._noted["configs"]))
        kinds = r"lora_\w+|modules_to_save|trainable_tokens_delta"
        return rf"\.(?P<kind>{kinds})\.(?P<adapter>{names})(?P<rest>\..*|$)"


def _unmarked(found: re.Match[str]) -> str:
    if found["kind"] == "modules_to_save":
        return found["rest"]
    return f".{found['kind']}{'' if found['kind'] == 'lora_magnitude_vector' else found['rest']}"


def _merged(model: Any) -> Any:
    """An adapter on one of two tied layers makes them differ."""
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    for layer in [one.base_layer for one in model.modules() if "base_layer" in one._modules]:
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.clone())
    merged = model.merge_and_unload()
    first, last = merged.get_input_embeddings(), merged.get_output_embeddings()
    if last is not None and last.weight is not first.weight:
        merged.config.tie_word_embeddings = False
    return merged


def write_model(model: Any, folder: Path, max_bytes: int) -> None:
    """Earlier weights go only once the new are written."""
    commit.make_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".merged-", dir=folder) as staging:
        model.save_pretrained(staging, max_shard_size=max_bytes)
        for earlier in weight_files(folder):
            earlier.unlink()
        for file in sorted(Path(staging).iterdir()):  # The index comes after its files.
            os.replace(file, folder / file.name)
