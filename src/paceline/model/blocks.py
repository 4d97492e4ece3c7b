"""Finding a model's parts: by name, and the blocks that it repeats, to shard or compile them."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

# A bare layer smaller than this costs more in messages than a unit of its own would save.
_LARGE_LAYER = 1 << 18
_LISTS = (nn.ModuleList, nn.Sequential)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost ones: those that transformers names, or else like members of a list."""
    named = {
        name for part in model.modules() for name in getattr(part, "_no_split_modules", ()) or ()
    }
    found = list(_named_blocks(model, named)) if named else []
    return list(dict.fromkeys(found or _listed_blocks(model)))


def main_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the repeated blocks of the list with the most weights, such as the decoder's."""
    blocks, lists = set(repeated_blocks(model)), dict[str, dict[str, nn.Module]]()
    for name, module in model.named_modules():
        owner = name.rpartition(".")[0]
        if module in blocks and isinstance(model.get_submodule(owner), _LISTS):
            lists.setdefault(owner, {})[name] = module
    return max(lists.values(), key=lambda some: sum(map(count_weights, some.values())), default={})


def count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def name_matches(name: str, pattern: str) -> bool:
    """A `*` stays within one part of a dotted name, so `blocks.*` takes no block's children."""
    parts, rules = name.split("."), pattern.split(".")
    return len(parts) == len(rules) and all(map(fnmatchcase, parts, rules))


def transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with the start of its keys."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(module).__mro__}
    if ("transformers", "PreTrainedModel") in kinds:
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from transformers_models(child, f"{prefix}{name}.")


def _named_blocks(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).__name__ in names:
            yield child
        else:
            yield from _named_blocks(child, names)


def _listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """A ModuleDict is passed over: its members are alternatives, which batches choose between."""
    listed = isinstance(module, _LISTS)
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        if listed and kinds[type(child)] > 1 and _is_block(child):
            yield child
        else:
            yield from _listed_blocks(child)


def _is_block(module: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward:  # A mere container is never called.
        return False
    kinds = Counter(type(child) for child in module.children() if list(child.children()))
    if isinstance(module, nn.Sequential) and any(count > 1 for count in kinds.values()):
        return False  # A stage, whose own members repeat.
    return count_weights(module) >= (
        1 if next(module.children(), None) is not None else _LARGE_LAYER
    )
