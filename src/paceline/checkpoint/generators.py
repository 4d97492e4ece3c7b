"""The state of the global random generators."""

import random
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    state = {
        "python": (version, np.array(words, np.uint32), spare),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.default_generator.get_state().numpy(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    algorithm = state["numpy"]["bit_generator"]
    if algorithm != np.random.get_state(legacy=False)["bit_generator"]:
        known = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        np.random.set_bit_generator(known[algorithm]())  # type: ignore[attr-defined]
    np.random.set_state(state["numpy"])
    torch.default_generator.set_state(torch.from_numpy(state["cpu"]))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(state[device.type]), device)
