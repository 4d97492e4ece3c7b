"""Random draws inside the user's functions, which follow a batch's position and not its rank."""

from typing import Any

from torch import nn

from paceline._torch.compile import plain_key
from paceline.tensors.rng import derive_seed

_SAVED = ("seed", "backward_calls", "predict_calls")


class RNGTracker:
    """Training and predicting are counted apart, so that neither changes what the other draws."""

    def __init__(
        self, seed: int, is_own: bool, model: nn.Module, shapes: list[tuple[int, ...]]
    ) -> None:
        """An engine's own seed counts beside that of its steps. Any other only stands in for it."""
        self.seed = seed
        self._is_own = is_own
        self.backward_calls = 0
        self.predict_calls = 0
        # A GAN's two engines get the same steps, and must not get the same noise.
        self._names = [plain_key(name) for name, _ in model.named_parameters()]
        self._shapes = shapes
        self._marked: list[str] = []  # A run that began with `_orig_mod` in its keys drew by them.
        self._model = self._identity()

    def next_backward(self, seed: int | None) -> int:
        self.backward_calls += 1
        # So that an evaluation which a restart leaves out does not shift all later ones.
        self.predict_calls = 0
        return derive_seed(self.seed if seed is None else seed, self._model, self.backward_calls)

    def next_predict(self) -> int:
        self.predict_calls += 1
        calls = self.backward_calls, self.predict_calls
        return derive_seed(self.seed, self._model, "predict", calls)

    def for_weights(self) -> int:
        return derive_seed(self.seed, self._model, "weights")

    def state_dict(self) -> dict[str, Any]:
        marked = {"marked_keys": self._marked} if self._marked else {}
        own = {"is_own": True} if self._is_own else {}
        return {name: getattr(self, name) for name in _SAVED} | marked | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self._marked = state.get("marked_keys", [])
        self._is_own = state.get("is_own", False)
        self._model = self._identity()

    def _identity(self) -> int:
        marked = {plain_key(key): key for key in self._marked}
        names = [marked.get(name, name) for name in self._names]
        return derive_seed(names, self._shapes, *[self.seed] * self._is_own)
