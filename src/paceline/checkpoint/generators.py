"""The state of random generators: the global ones, and any of the user's own."""

import random
from typing import Any, TypeAlias

import numpy as np
import torch

from paceline.group import PerProcess

Generator: TypeAlias = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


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


class Own:
    """Gives one of the user's generators a `state_dict`. It resumes as the global ones do."""

    def __init__(self, generator: Generator, rank: int) -> None:
        self._generator = generator
        self._rank = rank

    def state_dict(self) -> dict[str, Any]:
        generator = self._generator
        state: Any
        if isinstance(generator, torch.Generator):
            kind, state = f"torch {generator.device.type}", generator.get_state().numpy()
        elif isinstance(generator, random.Random):
            kind, state = "python", generator.getstate()
        elif isinstance(generator, np.random.Generator):
            state = generator.bit_generator.state
            kind = f"numpy {state['bit_generator']}"
        else:
            state = generator.get_state(legacy=False)
            kind = f"numpy legacy {state['bit_generator']}"
        return {"generator": kind, "state": PerProcess(state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generator, states = self._generator, state["state"].saved
        own = states[self._rank % len(states)]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.from_numpy(own))
        elif isinstance(generator, random.Random):
            generator.setstate(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = own
        else:
            generator.set_state(own)

    def _plan_load(self, saved: Any) -> Any:
        then = saved.get("generator") if isinstance(saved, dict) else None
        if then != (now := self.state_dict()["generator"]):
            raise ValueError(f"The generator is of the kind {now!r}, but was saved as {then!r}.")
        return saved
