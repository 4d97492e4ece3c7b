import pytest
import torch
import torch.nn.functional as F

import paceline
from paceline import DDP, FSDP
from tests.decoder import EXPERTS, Decoder, Experts, ragged_batches
from tests.harness import distributed
from tests.layouts import OnGrid, held_elements


def mixture():
    return Decoder(2, experts=6)


@pytest.mark.parametrize("kind", [DDP, FSDP])
@distributed(2, 3)
def test_a_rank_whose_experts_get_no_token(world, kind):
    """They still decay, as on one process. In the last step most ranks have no token either."""

    def build():
        model = mixture()
        for block in model.blocks:
            block.router.bias.data[2:] = -1e3
        return model

    run = OnGrid(world, f"expert={world.size}", kind, build=build)
    run.assert_trains_plainly(ragged_batches()[:5])
    split = [weight for block in run.model.blocks for weight in block.experts.parameters()]
    moments = [run.optimizer.state[weight]["exp_avg"] for weight in split]
    whole = sum(weight.numel() for weight in split)
    assert held_elements(split) == held_elements(moments) == whole // world.size


@distributed(2)
def test_a_script_may_clip_by_itself_but_not_read_experts_in_its_loss(world):
    run = OnGrid(world, "expert=2", build=mixture)
    step = next(iter(run.steps()))
    run.engine.backward(run.loss, step)
    norm = torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1e9)
    assert norm.item() == pytest.approx(run.engine.step().grad_norm.item(), rel=1e-12)
    with pytest.raises(RuntimeError, match="uses split experts' weights outside their module"):
        run.engine.backward(lambda batch: run.model.blocks[0].experts.up.square().sum(), step)


@distributed(2)
def test_dropout_inside_the_experts_is_warned_of(world):
    class Dropping(Experts):
        def forward(self, tokens, chosen, weights):
            return super().forward(F.dropout(tokens), chosen, weights)

    def build():
        model = mixture()
        model.blocks[0].experts.__class__ = Dropping
        return model

    run = OnGrid(world, "expert=2", build=build)
    with pytest.warns(RuntimeWarning, match="blocks.0.experts draws random numbers"):
        run.train(run.steps(ragged_batches()[:2]))


@distributed(1, 2)
def test_a_plan_that_cannot_work_is_refused_on_one_process_too(world):
    def engine(layout, plan, model=None):
        return paceline.Engine(layout, model or mixture(), strategy=DDP(expert_plan=plan))

    grid = world.grid(expert=world.size)
    with pytest.raises(ValueError, match="expert_plan needs a grid"):
        engine(world, EXPERTS)
    with pytest.raises(ValueError, match=r"matches no module.*\['blocks.0.experts', "):
        engine(grid, "experts")
    with pytest.raises(ValueError, match=r"blocks\.0\.router, a Linear, cannot be split by expert"):
        engine(grid, ["blocks.*.router"])
    with pytest.raises(ValueError, match="expert_plan=3: pass 'auto', or names"):
        engine(grid, 3)
    if world.size > 1:
        with pytest.raises(ValueError, match="has 5 experts, which 2 processes cannot share"):
            engine(grid, EXPERTS, Decoder(2, experts=5))


class Renormalising(Experts):
    def forward(self, tokens, chosen, weights):
        return super().forward(tokens, chosen, weights / weights.sum(-1, keepdim=True))


@distributed(2)
def test_a_module_that_is_no_weighted_sum_is_refused_at_its_first_batch(world):
    def build():
        model = mixture()
        model.blocks[0].experts.__class__ = Renormalising
        return model

    with pytest.raises(ValueError, match="gives another result when each of its rows has one"):
        OnGrid(world, "expert=2", build=build).train()
