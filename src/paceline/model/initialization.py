"""`Engine.init_weights`: first values for a model that was built on the meta device."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline._torch.compile import plain_key
from paceline._torch.modules import own_reset
from paceline.model.meta_init import transformers_rule
from paceline.model.stand_ins import Entry, StandIn, Workspace
from paceline.tensors.nested import listed
from paceline.tensors.rng import Generators, derive_seed

Rule = Callable[[nn.Module], object]


class ModelShards(NamedTuple):
    """A model's tensors as a back end holds them, by their plain keys."""

    targets: Mapping[str, Any]
    gather: Callable[[Tensor], Tensor]
    dtypes: Mapping[str, torch.dtype]  # Of the unfilled ones, as they were built.
    device: torch.device


class _Slot(NamedTuple):
    holder: dict[str, Any]
    name: str
    key: str
    stand_in: StandIn


@torch.no_grad()
def initialize(
    model: nn.Module, shards: ModelShards, unfilled: Collection[str], fn: Rule | None, seed: int
) -> None:
    """Children first, as `Module.apply` goes. Each module's draws depend on its name alone."""
    workspace, seen = Workspace(shards.device), set[Entry]()
    with _standing_in(model, shards, set(unfilled), workspace) as slots, Generators() as generators:
        wanted = [
            slot for own in slots.values() for slot in own if not slot.stand_in.entry.is_whole
        ]
        above = {
            ".".join(key[:end])
            for key in (s.key.split(".") for s in wanted)
            for end in range(len(key))
        }
        for name, module, rule, adapters in _children_first(model, "", None, {}, set()):
            if plain_key(name) not in above:
                continue
            own = [slot.stand_in.entry for slot in slots[module]]
            # A tied weight keeps what its first module gave it, as in transformers.
            tied = [one for one in own if one in seen and one.takes_writes and one.is_whole]
            seen.update(own)

            def run(*rules: Rule | None, module: nn.Module = module, name: str = name) -> None:
                generators.seed(derive_seed(seed, plain_key(name)))
                for one in filter(None, rules):
                    one(module)
                _take_assigned(slots[module])
                workspace.store()

            with _protected(tied):
                adapt = functools.partial(_as_peft_does, adapters)
                run(*[rule or _reset] * (fn is None), adapt, fn)
                # A rule may count on what the constructor would have done.
                if (rule or fn) and not all(entry.is_whole for entry in own):
                    run(_reset, rule, adapt, fn)
        _take_assigned([slot for own in slots.values() for slot in own])
        workspace.store()
    if lacking := [slot.key for slot in wanted if not slot.stand_in.entry.is_whole]:
        raise ValueError(
            f"Nothing gives values to {listed(lacking, str)}, and what a constructor computes is "
            "lost on the meta device. Fill them in their module's reset_parameters(), or pass "
            "init_weights a function of a module that does."
        )


@contextlib.contextmanager
def _standing_in(
    model: nn.Module, shards: ModelShards, unfilled: set[str], workspace: Workspace
) -> Iterator[dict[nn.Module, list[_Slot]]]:
    slots: dict[nn.Module, list[_Slot]] = {}
    made: dict[int, StandIn] = {}
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            slots[module] = []
            holders: list[dict[str, Any]] = [module._parameters, module._buffers]
            for holder, name, live in [(one, *item) for one in holders for item in one.items()]:
                key = plain_key(f"{path}.{name}".lstrip("."))
                if live is None or key not in shards.targets:
                    continue
                if id(live) not in made:
                    target, is_new = shards.targets[key], key in unfilled
                    dtype = shards.dtypes.get(key, target.dtype)
                    like = torch.empty(target.shape, dtype=dtype, device="meta")
                    gather = functools.partial(shards.gather, live)
                    entry = Entry(like, target, gather, is_new, not is_new, not is_new)
                    stand_in: Any = StandIn.of(workspace, entry, like)
                    if isinstance(live, nn.Parameter):
                        stand_in = nn.Parameter(stand_in, live.requires_grad)
                    made[id(live)] = stand_in
                stack.callback(holder.__setitem__, name, live)
                holder[name] = made[id(live)]
                slots[module].append(_Slot(holder, name, key, made[id(live)]))
        yield slots


def _take_assigned(slots: list[_Slot]) -> None:
    """A rule may put a new tensor in a module, rather than write to the one there."""
    for holder, name, key, stand_in in slots:
        if (assigned := holder.get(name)) is not stand_in:
            if assigned is None or assigned.shape != stand_in.shape:
                raise ValueError(f"{key} must keep its shape, {tuple(stand_in.shape)}.")
            stand_in.copy_(assigned)
            holder[name] = stand_in


@contextlib.contextmanager
def _protected(entries: list[Entry]) -> Iterator[None]:
    for entry in entries:
        entry.takes_writes = False
    yield
    for entry in entries:
        entry.takes_writes = True


def _children_first(
    module: nn.Module, name: str, rule: Rule | None, adapters: Any, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Rule | None, Any]]:
    """Each with the rule of the transformers model around it, and the settings of peft's."""
    seen.add(module)
    rule = transformers_rule(module) or rule
    adapters = vars(module).get("peft_config", adapters)
    for child_name, child in module.named_children():
        if child not in seen:
            yield from _children_first(
                child, f"{name}.{child_name}".lstrip("."), rule, adapters, seen
            )
    yield name, module, rule, adapters


def _reset(module: nn.Module) -> None:
    if (reset := own_reset(module)) is not None:
        reset()


def _as_peft_does(adapters: Mapping[str, Any], module: Any) -> None:
    """To any other rule, an adapter's factors are two plain layers."""
    if hasattr(type(module), "reset_lora_parameters"):
        for name in adapters.keys() & {*module.lora_A, *module.lora_embedding_A}:
            module.reset_lora_parameters(name, adapters[name].init_lora_weights)
    elif type(module).__name__ == "ModulesToSaveWrapper":
        originals = module.original_module.state_dict(keep_vars=True)
        for copied in module.modules_to_save.values():
            for key, tensor in copied.state_dict(keep_vars=True).items():
                tensor.copy_(originals[key])
