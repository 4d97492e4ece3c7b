"""An engine's weights, gradients and settings, in a form small enough to record at each step."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline._torch.compile import plain_key
from paceline.data.checks import fingerprint_batch
from paceline.model.replicas import is_plain
from paceline.parallel.backend import Backend
from paceline.tensors.absent import is_absent
from paceline.tensors.sharded import is_dtensor
from paceline.verification.records import Summaries, Summary

_SAMPLE = 64
_TOLERANCES = {8: 1e-7, 4: 1e-3}  # By the bytes of the narrowest float in use.
_NARROW_TOLERANCE = 5e-2


class Snapshots:
    """Every rank makes the same calls.

    `is_native`: whether the model's own tensors are whole ones, or DTensors. Other strategies have
    only what `weights()` gives.
    """

    def __init__(self, backend: Backend, *, is_native: bool, narrows: bool) -> None:
        self._backend = backend
        self._is_native = is_native
        floats = [one for one in backend.model.parameters() if one.is_floating_point()]
        width = 2 if narrows else min((one.element_size() for one in floats), default=4)
        self.tolerance = 0.0 if backend.bitwise else _TOLERANCES.get(width, _NARROW_TOLERANCE)

    def model(self) -> tuple[Summaries, Summaries]:
        """Its weights and its buffers. Ranks other than the main one give those that they hold."""
        backend = self._backend
        state = backend.state.weights()
        if self._is_native and not state:
            held = backend.state.model_state().items()
            state = {key: one for key, one in held if isinstance(one, Tensor) and is_plain(one)}
        named = backend.model.named_buffers(remove_duplicate=False)
        buffers = {plain_key(name) for name, _ in named}
        found = _summaries(state)
        return (
            {key: one for key, one in found.items() if key not in buffers},
            {key: one for key, one in found.items() if key in buffers},
        )

    @torch.no_grad()
    def gradients(self) -> Summaries:
        if not self._is_native:
            return {}
        backend = self._backend
        mine = {plain_key(name): one.grad for name, one in backend.model.named_parameters()}
        sharded = {name for name, gradient in mine.items() if is_dtensor(gradient)}
        found = backend.axes.world.all_gather("paceline verify", sharded)
        width = len(found) // backend.axes.pipeline.size
        on_all = set.intersection(*found[backend.axes.pipeline.rank * width :][:width])
        held = {
            name: _summary(backend.state.whole(gradient))
            for name, gradient in mine.items()
            if gradient is not None and not is_absent(gradient)
            if name in on_all or name not in sharded
        }
        by_stage = backend.axes.pipeline.all_gather("paceline verify", held)
        return {name: summary for some in by_stage for name, summary in some.items()}

    def settings(self) -> dict[str, str]:
        """Not `fused` and the like, which Paceline sets."""
        return {
            f"{name} in group {number} of the {type(optimizer).__name__}": _shown(value)
            for optimizer in self._backend.optimizers
            for number, group in enumerate(optimizer.param_groups)
            for name, value in group.items()
            if name in optimizer.defaults and _is_figure(value)
        }


def _is_figure(value: Any) -> bool:
    if type(value) is Tensor:
        return value.numel() == 1
    return isinstance(value, numbers.Real | tuple) and not isinstance(value, bool)


def _shown(figure: Any) -> str:
    return repr(figure if isinstance(figure, tuple) else float(figure))


def _summaries(state: Mapping[str, Any]) -> Summaries:
    return {key: _summary(one) for key, one in state.items() if isinstance(one, Tensor)}


def _summary(tensor: Tensor) -> Summary:
    values = tensor.detach().cpu()
    if values.is_sparse:
        values = values.coalesce().values()
    elif values.is_quantized or not is_plain(values):
        values = values.dequantize()
    flat = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).flatten()
    sample = flat[:: len(flat) // _SAMPLE + 1 | 1]  # Odd, so as not to stay in one column.
    return Summary(fingerprint_batch(flat), len(flat), sample.double().tolist())
