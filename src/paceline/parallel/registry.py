"""What one engine's function may do to other engines' models, as a GAN's or a student's does.

Engines share no settings and no state. But a sharded model needs every process, and BatchNorm
needs combining, whichever engine's function runs it; so the models are listed, weakly, here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from paceline.group.communicator import Communicator
from paceline.tensors.rng import derive_seed


class Sharded(Protocol):
    """A model that communicates as it runs."""

    def release(self) -> None:
        """The batch is done with, its backward pass included: drop what was gathered for it."""


@dataclass(slots=True)
class ForwardContext:
    """One call of a user's function, on one batch."""

    owner: Any  # The backend of the engine that makes the call.
    announce: Callable[[bool], object] | None = None  # Tells idle processes whether to join.
    sharded: list[Sharded] = field(default_factory=list)


class ModelRegistry:
    def __init__(self) -> None:
        self.models: WeakSet[nn.Module] = WeakSet()
        # Objects die at different times on different processes. So whatever decides that a
        # message is sent only ever grows: these counts, and the flag.
        self.norm_layers: dict[str, WeakKeyDictionary[nn.Module, int]] = {}
        self.norm_layers_ever: dict[str, int] = {}
        self.has_sharded = False
        self.visit: ForwardContext | None = None
        self.trace = 0  # A hash of the sharded units that have run, in order, in this call.

    def note(self, unit: object) -> None:
        """Add to `trace`, which the processes compare at the end of the call."""
        self.trace = derive_seed(self.trace, unit) >> 40

    def join(self, model: Sharded) -> bool:
        """Call before a sharded model first communicates. False outside any engine's function."""
        visit = self.visit
        if visit is None:
            return False
        if visit.announce is not None:
            announce, visit.announce = visit.announce, None
            announce(True)
        if model not in visit.sharded:
            visit.sharded.append(model)
        return True


def registry_of(comm: Communicator) -> ModelRegistry:
    return comm.context.attachment(ModelRegistry)
