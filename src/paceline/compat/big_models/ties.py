"""Tied weights: one tensor under several names."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from paceline.compat.big_models.device_maps import DeviceMap, place_of
from paceline.compat.big_models.sizes import Part, lineage


def names_by_tensor(named: Iterable[tuple[str, Tensor]]) -> list[tuple[Tensor, list[str]]]:
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in named:
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


def find_tied_parameters(model: nn.Module, **kwargs: Any) -> list[list[str]]:
    groups = names_by_tensor(model.named_parameters(remove_duplicate=False))
    return [sorted(names) for _, names in groups if len(names) > 1]


def retie_parameters(model: nn.Module, tied_params: Iterable[list[str]]) -> None:
    """Each group gets the first of its parameters that has values."""
    for names in tied_params:
        parameters = [model.get_parameter(name) for name in names]
        if (kept := next((one for one in parameters if not one.is_meta), None)) is not None:
            for name in names:
                path, _, short = name.rpartition(".")
                setattr(model.get_submodule(path), short, kept)


def check_tied_parameters_in_config(model: Any) -> bool:
    """Whether a transformers model's config asks for tied weights."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return False
    config = model.config.get_text_config(decoder=True)
    ties_head = getattr(config, "tie_word_embeddings", False)
    ties_stacks = getattr(model.config, "tie_encoder_decoder", False)
    return bool(ties_stacks or (ties_head and model.get_output_embeddings() is not None))


def check_tied_parameters_on_same_device(
    tied_params: Iterable[list[str]], device_map: DeviceMap
) -> None:
    for names in tied_params:
        places = {name: place_of(name, device_map) for name in names}
        if len(set(places.values())) > 1:
            warnings.warn(
                f"The device_map parts tied weights, so they take memory twice: {places}. "
                "Give them one place.",
                stacklevel=2,
            )


def get_module_size_with_ties(
    tied_params: list[str],
    module_size: int,
    module_sizes: Mapping[str, int],
    modules_to_treat: list[Part],
) -> tuple[int, list[str], list[nn.Module]]:
    """A module's size with the rest of each module that it is tied to, and those modules."""
    waiting = dict(modules_to_treat)
    holders = [next(name for name in lineage(tied) if name in waiting) for tied in tied_params]
    for tied, holder in zip(tied_params, holders, strict=True):
        module_size += module_sizes[holder] - module_sizes[tied]
    return module_size, holders, [waiting[name] for name in holders]
