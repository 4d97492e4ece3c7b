"""What decides the order of a prepared loader's epoch, kept so that a restart finds it again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from paceline.compat.data import loops
from paceline.compat.data.sharding import SeedableRandomSampler
from paceline.compat.utils import rng
from paceline.tensors.rng import Generators


class Order:
    """`parts` are the loader, its samplers and its dataset; `shared` is the shuffle's generator."""

    def __init__(
        self, parts: Sequence[Any], shared: torch.Generator | None, rng_types: Sequence[str]
    ) -> None:
        self.epoch = 0
        self._parts = list({id(part): part for part in parts}.values())
        self._shared = shared
        self._rng_types = [kind for kind in rng_types if kind != "generator" or shared is not None]
        self._beginning: dict[str, Any] | None = None  # Of an epoch that has batches left.
        self._is_ending = False
        self._replay: dict[str, Any] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_ending = epoch, False
        for part in self._parts[1:]:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        """Goes around the reading of an epoch's first batch, which is when samplers shuffle."""
        self.set_epoch(self.epoch)
        replay, self._replay = self._replay, None
        # The script's own draws go on from the checkpoint, so a replay borrows the generators.
        with Generators() if replay else contextlib.nullcontext():
            if replay:
                rng.set_host_state(replay)
            elif loops.world().size > 1:
                rng.synchronize_rng_states(self._rng_types, self._shared)
            self._beginning = self._own_state() | {"host": rng.host_state()}
            yield

    def reach_last_batch(self) -> None:
        self._beginning, self._is_ending = None, True

    def end(self) -> None:
        self._beginning, self._is_ending = None, False
        self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        return self._beginning or self._own_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._is_ending = state["epoch"], False
        self._replay = state.get("host")
        self._beginning = state if self._replay else None
        for generator, saved in zip(self._generators(), state["generators"], strict=False):
            if generator is not None and saved is not None:
                generator.set_state(saved)
        for sampler, seed in zip(self._seedable(), state["seeds"], strict=False):
            sampler.initial_seed = seed

    def _own_state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch + self._is_ending,
            "generators": [found and found.get_state() for found in self._generators()],
            "seeds": [sampler.initial_seed for sampler in self._seedable()],
        }

    def _generators(self) -> list[torch.Generator | None]:
        found = (getattr(part, "generator", None) for part in self._parts)
        return [one if isinstance(one, torch.Generator) else None for one in found]

    def _seedable(self) -> list[SeedableRandomSampler]:
        return [part for part in self._parts if isinstance(part, SeedableRandomSampler)]
