"""`Engine.init_weights`: first values for a model that was built on the meta device."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from paceline._torch.compile import plain_key
from paceline._torch.modules import own_reset
from paceline.group import Communicator
from paceline.group.late_checks import user_level
from paceline.model.meta_init import transformers_rule
from paceline.model.stand_ins import Entry, StandIn, Workspace
from paceline.tensors.nested import listed
from paceline.tensors.rng import Generators, derive_seed

Rule = Callable[[nn.Module], object]


class ModelShards(NamedTuple):
    """A model's tensors as a back end holds them, by their plain keys."""

    targets: Mapping[str, Any]
    dtypes: Mapping[str, torch.dtype]  # Of the unfilled ones, as they were built.
    world: Communicator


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
    workspace = Workspace(shards.world)
    with _standing_in(model, shards, set(unfilled), workspace) as slots, Generators() as generators:
        wanted = [
            slot for own in slots.values() for slot in own if not slot.stand_in.entry.is_whole
        ]
        above = {
            ".".join(key[:end])
            for key in (s.key.split(".") for s in wanted)
            for end in range(len(key))
        }
        visits = [
            one for one in _children_first(model, "", None, {}, set()) if plain_key(one[0]) in above
        ]
        # As if the model were built, and then given `apply(fn)`.
        for given in (None, fn) if fn else (None,):
            seen: set[Entry] = set()
            for name, module, rule, adapters in visits:
                own = [slot.stand_in.entry for slot in slots[module]]
                # A tied weight keeps what its first module gave it, as in transformers.
                tied = [one for one in own if one in seen and one.takes_writes and one.is_whole]
                seen.update(own)
                draws = derive_seed(seed, plain_key(name), *["fn"] * (given is not None))

                def run(
                    *rules: Rule | None, module: nn.Module = module, draws: int = draws
                ) -> None:
                    generators.seed(draws)
                    for one in filter(None, rules):
                        one(module)
                    _take_assigned(slots[module])
                    workspace.store()

                with _protected(tied):
                    adapt = functools.partial(_as_peft_does, adapters)
                    run(None if given else rule or _reset, adapt, given)
                    # A rule may count on what the constructor would have done.
                    if rule and not given and not all(entry.is_whole for entry in own):
                        run(_reset, rule, adapt)
        _take_assigned([slot for own in slots.values() for slot in own])
        workspace.store()
    if lacking := [slot.key for slot in wanted if not slot.stand_in.entry.is_whole]:
        raise ValueError(
            f"Nothing gives values to {listed(lacking, str)}, and what a constructor computes is "
            "lost on the meta device. Fill them in their module's reset_parameters(), or pass "
            "init_weights a function of a module that does."
        )


def warn_of_frozen(model: nn.Module, unfilled: Collection[str]) -> None:
    """After a load, a frozen weight that is left over has most likely been missed by it."""
    frozen = (plain_key(name) for name, one in model.named_parameters() if not one.requires_grad)
    # peft keeps a new head's first values beside the copy that trains.
    if keys := [key for key in frozen if key in unfilled and ".original_module." not in key]:
        warnings.warn(
            f"The loaded weights lack {listed(keys, str)}, which are frozen and now get random "
            "values. If the file has them under other names, see what load_weights returns.",
            stacklevel=user_level(),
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
                    entry = Entry(like, target, is_new, is_whole=not is_new, is_stored=not is_new)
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
