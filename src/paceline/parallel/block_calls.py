"""What the context and pipeline axes share: a block's call, and all that comes out of it.

A block that runs on a part of the sequence, or on one stage, must pass on its results where the
axis can see them: in what it returns, or in the outputs that transformers records.
"""

import contextlib
import gc
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline._torch.autograd import in_backward
from paceline._torch.compile import is_compiled
from paceline._torch.modules import post_hooks
from paceline._torch.tensors import operands_of
from paceline.group.late_checks import user_level
from paceline.model.blocks import main_blocks, transformers_models

Call = Callable[..., Any]
Recorded = dict[str, list[Any]]

_CAPTURING = "transformers.utils.output_capturing"


def blocks_to_split(model: nn.Module, axis: str) -> dict[str, nn.Module]:
    """`axis` is as the script gave it, such as "context=2"."""
    if not (blocks := main_blocks(model)):
        raise ValueError(
            f"{axis} splits a model's repeated blocks, and this {type(model).__name__} has none. "
            "Put its layers, each of one class, in a ModuleList or a Sequential."
        )
    for name, module in model.named_modules():
        if is_compiled(module) or hasattr(module, "graph_for"):
            raise ValueError(
                f"{axis} must see each block's call, but {name or 'the model'} is compiled or "
                "scripted. Pass the plain model, with compile=True."
            )
    is_theirs = next(transformers_models(model), None) is not None
    if is_theirs and not hasattr(sys.modules.get(_CAPTURING), "_active_collector"):
        raise ValueError(
            f"{axis} cannot see the outputs that this version of transformers records, such as "
            "router logits. Install the version that Paceline's requirements name."
        )
    return blocks


class Recording:
    """The outputs that a transformers model records from now on, such as its router logits."""

    def __init__(self) -> None:
        collector = getattr(sys.modules.get(_CAPTURING), "_active_collector", None)
        found = (collector and collector.get()) or {}
        self._lists: Recorded = {key: one for key, one in found.items() if isinstance(one, list)}
        self._starts = {key: len(one) for key, one in self._lists.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._lists

    def new(self) -> Recorded:
        found = {key: one[self._starts[key] :] for key, one in self._lists.items()}
        return {key: one for key, one in found.items() if one}

    def put(self, entries: Recorded) -> None:
        """In place of what is new."""
        for key, one in self._lists.items():
            one[self._starts[key] :] = entries.get(key, [])


def cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A transformers model's key-value cache, or None."""
    return next((one for one in (*args, *kwargs.values()) if hasattr(one, "get_seq_length")), None)


def hidden_state(output: Any) -> Any:
    """Of what a block returns."""
    return output[0] if type(output) in (tuple, list) and output else output


def with_hidden_state(output: Any, hidden: Any, change: Callable[[Any], Any]) -> Any:
    """`output` with another hidden state, and with `change` applied to the rest."""
    if type(output) in (tuple, list):
        return type(output)([hidden, *map(change, output[1:])])
    return hidden


class LeakCheck:
    """Looks, now and then, for the other ways in which a result may leave a block."""

    def __init__(self, name: str, block: nn.Module, axis: str, unseen: str) -> None:
        self._name, self._block, self._axis, self._unseen = name, block, axis, unseen
        self._calls = 0

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        if self._calls.bit_count() > 1:  # Calls 1, 2, 4, 8: a steady step pays nothing.
            return call(*args, **kwargs)
        containers = [
            one for one in (*args, *kwargs.values()) if isinstance(one, list | MutableMapping)
        ]
        lengths = list(map(len, containers))
        recording, cache = Recording(), cache_in(args, kwargs)
        with _kept_elsewhere(self._calls <= 2 and not in_backward()) as kept:
            output = call(*args, **kwargs)
        if lengths != list(map(len, containers)):
            self._refuse(f"{self._name} adds to a list or a dict that it is given")
        for name, module in self._block.named_modules(prefix=self._name):
            # The old weight_norm and pruning keep a computed weight in an attribute.
            weights = {key.rpartition("_")[0] for key in module._parameters}
            for key, value in vars(module).items():
                if key in weights:
                    kept.pop(id(value), None)
                elif key != "_parameters" and any(map(_is_result, operands_of(value))):
                    self._refuse(f"{name} keeps a result in its attribute {key}")
            if any(map(_is_scripts, post_hooks(module))):
                warnings.warn(
                    f"Under {self._axis}, a forward hook inside {self._name} {self._unseen}. If "
                    "it collects anything for the loss or for a log, have the block return that.",
                    RuntimeWarning,
                    stacklevel=user_level(),
                )
        caches = (
            getattr(cache, "self_attention_cache", cache),
            getattr(cache, "cross_attention_cache", None),
        )
        cached = [vars(layer) for one in caches for layer in getattr(one, "layers", ())]
        if kept.keys() - set(map(id, operands_of([recording.new(), cached]))):
            self._refuse(f"{self._name} puts a result into a list or a dict outside it")
        return output

    def _refuse(self, fault: str) -> None:
        raise ValueError(
            f"{self._axis} cannot split this model: {fault}, and code that reads it "
            f"{self._unseen}. Have a block return it after its hidden state, or compute it outside."
        )


def _is_result(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


@contextlib.contextmanager
def _kept_elsewhere(searches: bool) -> Iterator[dict[int, Tensor]]:
    """Afterwards it has, by id, the results made meanwhile that an older list or dict holds.

    While nothing is collected, the collector's youngest generation has all that is new.
    """
    found: dict[int, Tensor] = {}
    if not (searches and torch.is_grad_enabled() and gc.isenabled()):
        yield found
        return
    gc.collect(0)
    gc.disable()
    try:
        yield found
        young = gc.get_objects(0)
    finally:
        gc.enable()
    results = {id(one): one for one in young if issubclass(type(one), Tensor) and _is_result(one)}
    new = {*map(id, young), id(young), id(results)}
    for holder in gc.get_referrers(*results.values()) if results else ():
        if isinstance(holder, list | dict | deque) and id(holder) not in new:
            values = holder.values() if isinstance(holder, dict) else holder
            found.update({id(one): one for one in values if id(one) in results})


def _is_scripts(hook: Any) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.partition(".")[0] not in ("paceline", "torch", "transformers")
