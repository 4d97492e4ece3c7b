"""Random draws inside the user's functions, which follow a batch's position and not its rank."""

from typing import Any

from torch import nn

from paceline.tensors.rng import derive_seed


class RNGTracker:
    """Training and predicting are counted apart, so that neither changes what the other draws."""

    def __init__(self, seed: int, model: nn.Module, shapes: list[tuple[int, ...]]) -> None:
        self.seed = seed
        self.backward_calls = 0
        self.predict_calls = 0
        # A GAN's two engines get the same steps, and must not get the same noise.
        self._model = derive_seed([name for name, _ in model.named_parameters()], shapes)

    def next_backward(self, seed: int | None) -> int:
        self.backward_calls += 1
        # So that an evaluation which a restart leaves out does not shift all later ones.
        self.predict_calls = 0
        return derive_seed(self.seed if seed is None else seed, self._model, self.backward_calls)

    def next_predict(self) -> int:
        self.predict_calls += 1
        calls = self.backward_calls, self.predict_calls
        return derive_seed(self.seed, self._model, "predict", calls)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("seed", "backward_calls", "predict_calls")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, state[name])
