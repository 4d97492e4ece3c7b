"""How many bytes a model and its parts take."""

import enum
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.format.weight_files import parse_size

Part = tuple[str, Any]  # A module or a tensor, with its name in the model.


class CustomDtype(enum.Enum):
    FP8 = "fp8"
    INT4 = "int4"
    INT2 = "int2"


_CUSTOM_BYTES = {CustomDtype.FP8: 1, CustomDtype.INT4: 1 / 2, CustomDtype.INT2: 1 / 4}


def convert_file_size_to_int(size: int | float | str) -> int:
    """Bytes, from a number or text such as "5GB". As in Accelerate, "5Gb" counts bits."""
    if not isinstance(size, str):
        return parse_size(int(size)) if int(size) else 0
    if re.fullmatch(r"0+(\.0+)?\s*([KMGT]i?)?B?", size, re.IGNORECASE):
        return 0
    return parse_size(size) // (8 if re.search("[KMGTkmgt]b$", size) else 1)


def as_dtype(dtype: Any) -> Any:
    """A dtype, from one or from its name."""
    if not isinstance(dtype, str):
        return dtype
    if not isinstance(found := getattr(torch, dtype.removeprefix("torch."), None), torch.dtype):
        raise ValueError(f'{dtype!r} is not a dtype. Name one of torch\'s, such as "float16".')
    return found


def dtype_byte_size(dtype: torch.dtype | CustomDtype | str) -> float:
    if isinstance(dtype, CustomDtype):
        return _CUSTOM_BYTES[dtype]
    return 1 / 8 if dtype == torch.bool else int(as_dtype(dtype).itemsize)


def id_tensor_storage(tensor: Tensor) -> tuple[torch.device, int, int]:
    """Equal for tensors that share their memory."""
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def lineage(name: str) -> Iterator[str]:
    """The name, then the names of the modules around it, out to the model's own, which is ""."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def compute_module_sizes(
    model: nn.Module,
    dtype: Any = None,
    special_dtypes: Mapping[str, Any] | None = None,
    buffers_only: bool = False,
) -> dict[str, int]:
    """Bytes by the name of each module and tensor. A tied weight counts under its first name."""
    sizes: dict[str, Any] = defaultdict(int)
    parameters = () if buffers_only else model.named_parameters()
    for name, tensor in (*parameters, *model.named_buffers()):
        each = dtype_byte_size(tensor.dtype)
        if special_dtypes and name in special_dtypes:
            each = dtype_byte_size(special_dtypes[name])
        elif dtype is not None and (tensor.is_floating_point() or tensor.is_complex()):
            each = min(each, dtype_byte_size(dtype))
        for owner in lineage(name):
            sizes[owner] += tensor.numel() * each
    return sizes


def compute_module_total_buffer_size(
    model: nn.Module, dtype: Any = None, special_dtypes: Mapping[str, Any] | None = None
) -> int:
    return compute_module_sizes(model, dtype, special_dtypes, buffers_only=True)[""]


def get_module_leaves(module_sizes: Mapping[str, int]) -> list[str]:
    """The names that hold no other."""
    parents = {name.rpartition(".")[0] for name in module_sizes}
    return [name for name in module_sizes if name and name not in parents]


def class_names(classes: str | Iterable[str] | None) -> set[str]:
    return {classes} if isinstance(classes, str) else set(classes or ())


def is_layer(part: Any, no_split: Collection[str]) -> bool:
    """Whether it stays in one place: a tensor, a module without children, or a no-split class."""
    is_module = isinstance(part, nn.Module)
    return not is_module or next(part.children(), None) is None or type(part).__name__ in no_split


def get_max_layer_size(
    modules: list[Part], module_sizes: Mapping[str, int], no_split_module_classes: Any
) -> tuple[int, list[str]]:
    """The size and the names of the largest parts that cannot be divided."""
    no_split = class_names(no_split_module_classes)

    def layers(name: str, module: Any) -> list[str]:
        if is_layer(module, no_split):
            return [name]
        children = module.named_children()
        return [found for part, child in children for found in layers(f"{name}.{part}", child)]

    sizes = {name: module_sizes.get(name, 0) for part in modules for name in layers(*part)}
    largest = max(sizes.values(), default=0)
    return largest, [name for name, size in sizes.items() if size == largest]


def parts_of(module: nn.Module, name: str = "") -> list[Part]:
    """Its own parameters, its children and its own buffers, a shared one under each name."""
    prefix = name and f"{name}."
    slots = {**module._parameters, **module._modules, **module._buffers}
    return [(prefix + key, part) for key, part in slots.items() if part is not None]


def calculate_maximum_sizes(model: nn.Module) -> tuple[int, tuple[int, list[str]]]:
    """The model's size, and `get_max_layer_size` of it."""
    sizes = compute_module_sizes(model)
    no_split = getattr(model, "_no_split_modules", None)
    return sizes[""], get_max_layer_size(parts_of(model), sizes, no_split)
