"""The random generators: seeding them, making them agree, and their state in Accelerate's form."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paceline.compat.constants import RNGType, member
from paceline.compat.data import loops
from paceline.compat.state import rank_without_context


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch on this process; with `device_specific`, add its rank."""
    if device_specific:
        seed += rank_without_context()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def synchronize_rng_states(
    rng_types: Sequence[str], generator: torch.Generator | None = None
) -> None:
    for rng_type in rng_types:
        synchronize_rng_state(rng_type, generator)


def synchronize_rng_state(
    rng_type: str | None = None, generator: torch.Generator | None = None
) -> None:
    """Give this generator the main process's state. Every process calls it."""
    kind = member(RNGType, rng_type, "rng_type")
    if kind is RNGType.GENERATOR:
        if generator is None:
            raise ValueError("rng_type='generator' needs a generator. Pass one.")
        read, write = generator.get_state, generator.set_state
    else:
        module: Any = torch if kind is RNGType.TORCH else torch.get_device_module(kind.value)
        read, write = module.get_rng_state, module.set_rng_state
    write(loops.together().broadcast(f"the synchronizing of random state ({kind})", read()))


def host_state() -> dict[str, Any]:
    name, key, *rest = np.random.get_state(legacy=True)
    return {
        "random_state": random.getstate(),
        "numpy_random_seed": (name, np.asarray(key).tolist(), *rest),
        "torch_manual_seed": torch.get_rng_state(),
    }


def set_host_state(state: dict[str, Any]) -> None:
    random.setstate(state["random_state"])
    np.random.set_state(state["numpy_random_seed"])
    torch.set_rng_state(state["torch_manual_seed"])


def device_state(device: torch.device) -> dict[str, Any]:
    """Accelerate lists every device's generator; reading another's would start a context there."""
    if device.type == "cpu":
        return {}
    own = torch.get_device_module(device).get_rng_state(device)
    return {f"torch_{device.type}_manual_seed": [own] * ((device.index or 0) + 1)}


def set_device_state(state: dict[str, Any], device: torch.device) -> None:
    if saved := state.get(f"torch_{device.type}_manual_seed"):
        own = saved[min(device.index or 0, len(saved) - 1)]
        torch.get_device_module(device).set_rng_state(own, device)
