"""Which stored tensor belongs under which of a model's keys.

Files of transformers and peft often name a tensor otherwise than the model does. Their rules are
taken from the libraries themselves, which a model of theirs has imported already.
"""

import copy
import functools
import importlib
import importlib.util
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.compile import plain_key
from paceline.model.blocks import transformers_models
from paceline.model.loading.files import WeightEntry

# Buffers that transformers once saved, and now computes.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")


def sources_by_key(
    model: nn.Module, keys: list[str], stored: dict[str, WeightEntry]
) -> tuple[dict[str, WeightEntry], list[str]]:
    """What is stored for each of `keys` that has anything, and the stored keys left over."""
    sources = {key: stored[key] for key in keys if key in stored}
    left = {key: value for key, value in stored.items() if key not in sources}
    names = {name for part in model.modules() for name in vars(part).get("peft_config", ())}
    adapters = "|".join(map(re.escape, sorted(names)))
    # peft adds the adapter's name to its own keys, and "base_layer" to those that it adapts.
    marks = re.compile(rf"\.(base_layer|modules_to_save|{adapters})(?=\.|$)" if adapters else "$^")
    wanted = {marks.sub("", key): key for key in reversed(keys) if key not in sources}
    sources |= {wanted.pop(key): left.pop(key) for key in list(left) if key in wanted}
    found = list(transformers_models(model))
    if left and len(found) == 1:
        prefix, inner = plain_key(found[0][0]), found[0][1]
        within = {key.removeprefix(prefix): wanted[key] for key in wanted if key.startswith(prefix)}
        renamed, left = _as_transformers_loads(inner, within, left)
        sources |= {within[key]: value for key, value in renamed.items()}
    if adapters and not any(re.search(rf"(?<!_save)\.({adapters})(\.|$)", key) for key in sources):
        # A base model's file. Beside each module that it trains in full, peft keeps the original.
        copies = rf"\.modules_to_save\.({adapters})(?=\.)"
        originals = {re.sub(copies, ".original_module", key): one for key, one in sources.items()}
        sources = {key: originals[key] for key in keys if key in originals} | sources
    caches = {plain_key(key) for key, _ in model.named_buffers(remove_duplicate=False)} - set(keys)
    return sources, [key for key in left if key not in caches]


def _as_transformers_loads(
    model: Any, keys: Collection[str], stored: dict[str, WeightEntry]
) -> tuple[dict[str, WeightEntry], dict[str, WeightEntry]]:
    """By the model's keys, and what is left."""
    rename, converters = _rules(model)
    base = f"{model.base_model_prefix}."
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), *_ONCE_SAVED]
    found: dict[str, WeightEntry] = {}
    left: dict[str, WeightEntry] = {}
    merged: dict[str, list[tuple[str, str, WeightEntry]]] = {}
    for old in sorted(stored, key=_natural):  # Experts are stacked in this order.
        new, pattern = rename(old)
        # A file saved with a head has the base model's prefix, and one saved without lacks it.
        spellings = [(one, pattern) for one in (new, base + new, new.removeprefix(base))]
        spellings += [(one, None) for one in (old, base + old, old.removeprefix(base))]
        key, pattern = next((one for one in spellings if one[0] in keys), ("", None))
        if pattern is not None:
            merged.setdefault(key, []).append((old, pattern, stored[old]))
        elif key:
            found[key] = stored[old]
        elif not any(re.search(rule, old) for rule in ignored):
            left[old] = stored[old]
    for key, parts in merged.items():
        found |= _converted(model, converters[parts[0][1]], key, parts)
    return {key: value for key, value in found.items() if key in keys}, left


def _rules(model: Any) -> tuple[Callable[[str], tuple[str, str | None]], dict[str, Any]]:
    """A key's new name with the pattern of its converter, if any; and converters by pattern."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:  # Before version 5.
        return lambda key: (key, None), {}
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    return lambda key: loading.rename_source_key(key, renamings, converters), by_pattern


def _converted(
    model: Any, converter: Any, key: str, parts: list[tuple[str, str, WeightEntry]]
) -> dict[str, WeightEntry]:
    """Tensors that are joined or split as they load, such as a layer's experts."""

    def convert(read: Callable[[WeightEntry], Tensor]) -> Iterator[tuple[str, Tensor]]:
        fresh = copy.deepcopy(converter)
        for old, pattern, part in parts:
            fresh.add_tensor(key, old, pattern, read(part))
        for name, value in fresh.convert(key, model=model, config=model.config).items():
            yield name, value[0] if isinstance(value, list) else value

    def read_one(name: str) -> Tensor:
        return dict(convert(lambda part: part.read()))[name]

    try:
        shapes = dict(
            convert(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
        )
    except RuntimeError as error:
        raise ValueError(f"transformers cannot make {key} of what is stored: {error}") from error
    return {
        name: WeightEntry(tuple(value.shape), value.dtype, functools.partial(read_one, name))
        for name, value in shapes.items()
    }


def _natural(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]
