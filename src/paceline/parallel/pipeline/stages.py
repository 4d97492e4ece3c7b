"""Which stage holds which of a model's modules."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch.modules import NormWithStatistics
from paceline.group import Communicator
from paceline.group.subgroups import shared_partition
from paceline.model.blocks import count_weights
from paceline.model.parameters import holders
from paceline.optim.optimizers import sparse_parameters
from paceline.parallel.backend import Setup
from paceline.parallel.block_calls import blocks_to_split
from paceline.tensors.absent import make_absent


class Part(NamedTuple):
    """A module that one stage runs: a block, or what lies beside the blocks, such as the head."""

    name: str
    module: nn.Module
    stage: int
    is_block: bool


class Stages:
    """A module goes with the block that is defined before it, or else to the first stage.

    Every stage has the norms outside the blocks, and the parameters of the modules around them,
    such as a class token.

    Attributes:
        holders: for each of the model's parameters, in order, the stages that hold it.
    """

    def __init__(self, setup: Setup) -> None:
        self._model, self._axes = model, axes = setup.model, setup.axes
        self.own, self.count = axes.pipeline.rank, axes.pipeline.size
        self.axis = f"pipeline={self.count}"
        blocks = blocks_to_split(model, self.axis)
        if len(blocks) < self.count:
            raise ValueError(
                f"{self.axis}, but this {type(model).__name__} has {len(blocks)} blocks. Each "
                "stage needs one, so use fewer stages."
            )
        self.parts = _assigned(list(_parts_below(model, "", blocks)), blocks, self.count)
        stage_of = {module: part.stage for part in self.parts for module in part.module.modules()}
        everywhere, places = tuple(range(self.count)), holders(model)
        self.holders: list[tuple[int, ...]] = []
        for parameter in model.parameters():
            found = {stage_of.get(module, -1) for module, _ in places[parameter]}
            self.holders.append(everywhere if -1 in found else tuple(sorted(found)))
        self._check(setup.optimizers)

    @property
    def foreign(self) -> list[Part]:
        return [part for part in self.parts if part.stage != self.own]

    def among(self, *groups: Sequence[int]) -> Communicator:
        """This rank and its peers on the other stages of its group. Every rank calls it."""
        grid, chosen = self._axes.grid, set(itertools.chain(*groups))
        alone = [(stage,) for stage in range(self.count) if stage not in chosen]
        if len(groups) + len(alone) == 1:
            return self._axes.pipeline
        columns = torch.arange(grid.size, device="cpu").view(self.count, -1).T.tolist()
        parts = [
            [ranks[stage] for stage in some] for ranks in columns for some in (*groups, *alone)
        ]
        return shared_partition(grid, parts)

    @contextlib.contextmanager
    def alone(self, optimizers: Sequence[Optimizer], device: torch.device) -> Iterator[None]:
        """Meanwhile the model and the optimizers have only this stage. The rest is then absent."""
        model = self._model
        pairs = zip(model.parameters(), self.holders, strict=True)
        absent = {parameter for parameter, stages in pairs if self.own not in stages}
        for parameter in absent:
            make_absent(parameter, device)
        hidden = {module for part in self.foreign for module in part.module.modules()}
        # The back end may replace a tied weight, and must not find it in a foreign module.
        tied = [
            (place, next(one for one in places if one[0] not in hidden))
            for parameter, places in holders(model).items()
            for place in places
            if place[0] in hidden and parameter not in absent
        ]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        gaps = [[p if p in absent else None for p in group["params"]] for group in groups]
        for optimizer, parameter in itertools.product(optimizers, absent):
            optimizer.state.pop(parameter, None)
        for group in groups:
            group["params"][:] = [p for p in group["params"] if p not in absent]
        for (module, name), _ in tied:
            module._parameters[name] = None
        for part in self.foreign:
            model.set_submodule(part.name, nn.Identity())
        try:
            yield
        finally:
            for part in self.foreign:
                model.set_submodule(part.name, part.module)
            for (module, name), (owner, key) in tied:
                module._parameters[name] = owner._parameters[key]
            for group, slots in zip(groups, gaps, strict=True):
                own = iter(list(group["params"]))
                group["params"][:] = [next(own) if slot is None else slot for slot in slots]
        for module in hidden:
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = _placed(buffer, device)

    def _check(self, optimizers: Sequence[Optimizer]) -> None:
        model, sparse = self._model, sparse_parameters(self._model)
        for (name, parameter), stages in zip(model.named_parameters(), self.holders, strict=True):
            if parameter in sparse and len(stages) > 1:
                raise ValueError(f"{name} is sparse, and several stages hold it. Use sparse=False.")
        seen: dict[nn.Module, Part] = {}
        for part in self.parts:
            for name, module in part.module.named_modules(prefix=part.name):
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    raise ValueError(
                        f"{self.axis} cannot save the extra state of {name}. Keep it in buffers."
                    )
            if (first := seen.setdefault(part.module, part)).stage != part.stage:
                raise ValueError(
                    f"{first.name} and {part.name} are one module, which two stages would have to "
                    "run. Make them two modules that share their weights."
                )
        for optimizer in optimizers:
            if optimizer.defaults.get("max_grad_norm"):
                raise ValueError(
                    f"This {type(optimizer).__name__} would clip by one stage's gradient. Turn its "
                    "max_grad_norm off, and give the Engine a clip_norm."
                )


def _parts_below(
    module: nn.Module, prefix: str, blocks: Collection[str]
) -> Iterator[tuple[str, nn.Module]]:
    for key, child in module._modules.items():
        if child is None:
            continue
        name, is_called = prefix + key, type(child).forward is not nn.Module.forward
        if any(block.startswith(f"{name}.") for block in blocks) or not is_called:
            yield from _parts_below(child, f"{name}.", blocks)
        elif name in blocks or _is_worth_a_stage(child):
            yield name, child


def _is_worth_a_stage(module: nn.Module) -> bool:
    """Norms are small, and many models define theirs far from where they run."""
    has_statistics = any(isinstance(one, NormWithStatistics) for one in module.modules())
    return has_statistics or any(parameter.dim() > 1 for parameter in module.parameters())


def _assigned(
    found: list[tuple[str, nn.Module]], blocks: Collection[str], stages: int
) -> list[Part]:
    """The stages get about equally many weights to multiply by. A lookup costs next to nothing."""

    def work(module: nn.Module) -> int:
        tables = (one for one in module.modules() if isinstance(one, nn.Embedding))
        return count_weights(module) - sum(map(count_weights, tables))

    costs = [work(module) for _, module in found]
    parts, stage, done, left, has_block = [], 0, 0, len(blocks), False
    for (name, module), cost in zip(found, costs, strict=True):
        if name in blocks:
            is_full = done + cost / 2 > sum(costs) * (stage + 1) / stages
            if has_block and stage + 1 < stages and (is_full or left < stages - stage):
                stage += 1
            has_block, left = True, left - 1
        parts.append(Part(name, module, stage, name in blocks))
        done += cost
    return parts


def _placed(buffer: Tensor, device: torch.device) -> Tensor:
    return torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
