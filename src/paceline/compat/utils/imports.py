"""Accelerate's questions about what is installed, and which devices there are."""

import functools
import importlib.util
import operator
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

_COMPARISONS = {
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    "<": operator.lt,
}
# Installed or not, they cannot be used from here.
_UNUSABLE = (
    "torch_xla",
    "megatron_lm",
    "transformer_engine",
    "transformer_engine_mxfp8",
    "sagemaker",
    "lomo",
)
_PACKAGES = {
    "bnb": "bitsandbytes",
    "4bit_bnb": "bitsandbytes",
    "8bit_bnb": "bitsandbytes",
    "torchdata_stateful_dataloader": "torchdata",
}


def has_package(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _has_device(kind: str, *args: Any, **kwargs: Any) -> bool:
    return hasattr(torch, kind) and bool(getattr(torch, kind).is_available())


def _never(*args: Any, **kwargs: Any) -> bool:
    return False


def __getattr__(name: str) -> Callable[..., bool]:
    """`is_X_available`; `names` lists the X that exist."""
    if not (name.startswith("is_") and name.endswith("_available")):
        raise AttributeError(name)
    subject = name.removeprefix("is_").removesuffix("_available")
    if subject in ("cuda", "mps", "xpu", "npu", "mlu", "musa", "sdaa", "hpu", "neuron"):
        return functools.partial(_has_device, subject)
    if subject in _UNUSABLE:
        return _never
    return functools.partial(has_package, _PACKAGES.get(subject, subject))


def is_torch_distributed_available() -> bool:
    return torch.distributed.is_available()


def is_xccl_available() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_xccl_available()


def is_rocm_available() -> bool:
    return torch.version.hip is not None and torch.cuda.is_available()


def is_bitsandbytes_multi_backend_available() -> bool:
    if not has_package("bitsandbytes"):
        return False
    return "multi_backend" in getattr(importlib.import_module("bitsandbytes"), "features", ())


def is_bf16_available(ignore_tpu: bool = False) -> bool:
    return torch.cuda.is_bf16_supported() if torch.cuda.is_available() else True


def is_habana_gaudi1() -> bool:
    return False  # Gaudi cannot be used from here.


def is_fp16_available() -> bool:
    return True


def is_fp8_available() -> bool:
    return has_package("torchao")


def check_cuda_fp8_capability() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def get_torch_accelerator_backend(check_available: bool = True) -> tuple[str | None, Any]:
    """The accelerator's type and its module, such as `("cuda", torch.cuda)`, or two Nones."""
    device = torch.accelerator.current_accelerator(check_available=check_available)
    return (None, None) if device is None else (device.type, torch.get_device_module(device))


def compare_versions(
    library_or_version: str | Version, operation: str, requirement_version: str
) -> bool:
    if operation not in _COMPARISONS:
        raise ValueError(f"operation={operation!r}: use one of {', '.join(_COMPARISONS)}.")
    if isinstance(library_or_version, str):
        library_or_version = Version(metadata.version(library_or_version))
    return bool(_COMPARISONS[operation](library_or_version, Version(requirement_version)))


def is_torch_version(operation: str, version: str) -> bool:
    return compare_versions(Version(torch.__version__), operation, version)
