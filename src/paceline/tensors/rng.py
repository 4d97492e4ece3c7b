"""The global random generators: their state, and lending them to one position in a run."""

import operator
import random
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from paceline.tensors.device import accelerator_generator

_SEEDS = range(2**64)


def checked_seed(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or int(value) not in _SEEDS:
        raise ValueError(f"seed={value!r}: a seed is a whole number from 0 to 2**64 - 1.")
    return operator.index(value)


def derive_seed(*position: object) -> int:
    """A seed that depends on these numbers and names alone, on any machine."""
    return xxhash.xxh3_64_intdigest(repr(position).encode()) >> 1


class Generators:
    """Python's, NumPy's and torch's global generators, and that of the accelerator in use.

    As a context manager, it puts them back afterwards as they were.
    """

    def __init__(self) -> None:
        self._saved: list[tuple[Any, ...]] = []

    def seed(self, value: int) -> None:
        # All three are one algorithm, and equal seeds could make their draws agree.
        random.seed(value)
        np.random.seed(value >> 31)
        torch.default_generator.manual_seed(value)
        # A loader's spawned worker may start the accelerator in its dataset's code.
        if accelerator := accelerator_generator(started=get_worker_info() is None):
            accelerator.manual_seed(value)

    def __enter__(self) -> "Generators":
        accelerator = (module := accelerator_generator()) and (module, module.get_rng_state())
        cpu = torch.default_generator.get_state()
        self._saved.append((random.getstate(), _borrow_numpy(), cpu, accelerator))
        return self

    def __exit__(self, *_: object) -> None:
        python, numpy, cpu, accelerator = self._saved.pop()
        random.setstate(python)
        _give_back_numpy(*numpy)
        torch.default_generator.set_state(cpu)
        if accelerator is not None:
            module, state = accelerator
            module.set_rng_state(state)


# Setting NumPy's state is slow, so its own bit generator is put aside for a spare one meanwhile.
_spares: list[np.random.BitGenerator] = []
_numpy_random: Any = np.random  # Some releases leave these calls out of their types.


def _borrow_numpy() -> tuple[Any, ...]:
    own, state = _numpy_random.get_bit_generator(), np.random.get_state(legacy=False)
    _numpy_random.set_bit_generator(spare := _spares.pop() if _spares else np.random.MT19937(0))
    return own, spare, state


def _give_back_numpy(own: Any, spare: Any, state: Any) -> None:
    _numpy_random.set_bit_generator(own)
    _spares.append(spare)
    if state["has_gauss"]:  # Normal draws come in pairs, and only the state holds the second.
        np.random.set_state(own.state | {name: state[name] for name in ("has_gauss", "gauss")})


def global_rng_state(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    state = {
        "python": (version, np.array(words, np.uint32), spare),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.default_generator.get_state().numpy(),
    }
    if device.type != "cpu" and (accelerator := accelerator_generator(started=False)):
        state[device.type] = accelerator.get_rng_state(device).numpy()
    return state


def torch_draws(device: torch.device) -> int:
    """A number that changes when torch draws, on the CPU or on that device."""
    states = [torch.default_generator.get_state()]
    if device.type != "cpu" and (accelerator := accelerator_generator()):
        states.append(accelerator.get_rng_state(device))
    return xxhash.xxh3_64_intdigest(b"".join(state.numpy().tobytes() for state in states))


def set_global_rng_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    algorithm = state["numpy"]["bit_generator"]
    if algorithm != np.random.get_state(legacy=False)["bit_generator"]:
        known = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        np.random.set_bit_generator(known[algorithm]())  # type: ignore[attr-defined]
    np.random.set_state(state["numpy"])
    torch.default_generator.set_state(torch.from_numpy(state["cpu"]))
    has_own = device.type != "cpu" and device.type in state
    if has_own and (accelerator := accelerator_generator(started=False)):
        accelerator.set_rng_state(torch.from_numpy(state[device.type]), device)
