"""What a particular card is and can compute. torch tells that only through each vendor's module."""

from collections.abc import Iterator
from typing import Any, Literal

import torch


def bfloat16_support(device: torch.device) -> Literal["native", "emulated", "none"]:
    if device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False):
        return "native"
    return "emulated" if torch.cuda.is_bf16_supported() else "none"


def multiplies_float8(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.version.hip:
        return bool(_properties(device).gcnArchName.startswith(("gfx94", "gfx95", "gfx12")))
    return torch.cuda.get_device_capability(device) >= (8, 9)


def hardware_id(device: torch.device) -> str | None:
    """What identifies a GPU, whichever number a process sees it under."""
    found = getattr(_properties(device), "uuid", None)
    return None if found is None else str(found)


def model_name(device: torch.device) -> str:
    """Of the chip, by which torch and its libraries choose their kernels."""
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name", "")
        return f"cpu: {name} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{device.type}: {getattr(_properties(device), 'name', 'unnamed')}"


def stop_trying_algorithms() -> None:
    """cuDNN can time its algorithms and keep the fastest, which is another on each run."""
    torch.backends.cudnn.benchmark = False


def describe(kind: torch.device) -> Iterator[tuple[str, str]]:
    """Topics and findings, for a person to read."""
    yield "accelerator", f"{torch.accelerator.device_count()} of type {kind.type}"
    if kind.type == "cuda":
        yield "cuda", f"{torch.version.cuda or torch.version.hip}"
    for index in range(torch.accelerator.device_count()):
        if (card := _properties(torch.device(kind.type, index))) is not None:
            yield f"{kind.type}:{index}", f"{card.name}, {card.total_memory / 2**30:.0f} GiB"


def _properties(device: torch.device) -> Any:
    ask = getattr(torch.get_device_module(device), "get_device_properties", None)
    return None if ask is None else ask(device)
