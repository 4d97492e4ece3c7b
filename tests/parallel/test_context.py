import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from tests.decoder import IGNORED, WIDTH, Block, Decoder, ragged_batches, scored
from tests.harness import distributed
from tests.layouts import OnGrid, saved_bytes
from tests.reference import assert_same


@pytest.mark.parametrize("key_heads", [1, 3, 6])
@distributed(2, 3)
def test_grouped_heads_that_the_ranks_do_not_divide(world, key_heads):
    run = OnGrid(world, f"context={world.size}", build=lambda: Decoder(2, key_heads=key_heads))
    run.assert_trains_plainly(ragged_batches()[:4])


@distributed(2)
def test_the_blocks_keep_about_half_of_their_activations(world):
    def kept(run):
        run.train(run.steps(ragged_batches()[:1]))
        with saved_bytes(run.model) as found:
            run.train(run.steps(ragged_batches([(1, 64)])))
        return found["most"]

    def of_four_blocks(group, layout):
        small, large = (OnGrid(group, layout, build=lambda n=n: Decoder(n)) for n in (2, 6))
        return kept(large) - kept(small)

    assert of_four_blocks(world, "context=2") <= 0.6 * of_four_blocks(world.alone, "context=1")


@distributed(1, 2, 3)
def test_each_rank_computes_only_its_own_logits(world):
    run, lengths = OnGrid(world, f"context={world.size}"), []

    def summed(hidden, labels):
        lengths.append(hidden.shape[1])
        return F.cross_entropy(run.model.head(hidden).mT, labels, reduction="sum")

    def loss(batch):
        hidden, _ = run.model.features(batch["tokens"], batch.get("kept"))
        count = (batch["labels"] != IGNORED).sum()
        total = paceline.sum_over_tokens(run.grid, summed, hidden, batch["labels"])
        return paceline.Loss(total / count, count)

    run.assert_trains_plainly(loss=loss)
    assert lengths[-9] == len(range(13)[world.rank :: world.size])
    for wrong in lambda x: x.mean(), lambda x: (x[:, 1:] * x[:, :-1]).sum():
        with pytest.raises(ValueError, match="not the sum of its results for two halves"):
            paceline.sum_over_tokens(run.grid, wrong, torch.ones(2, 9))
    with pytest.raises(ValueError, match="equally many tokens"):
        paceline.sum_over_tokens(run.grid, summed, torch.ones(2, 3), torch.ones(2, 4))
    with pytest.raises(TypeError, match="takes a Grid, not a Group"):
        paceline.sum_over_tokens(world, summed, torch.ones(2, 3))


class Meddling(Decoder):
    """It uses and changes what lies between its blocks, and checkpoints them by itself."""

    def features(self, tokens, kept=None):
        hidden, pooled = self.embed(tokens), 0
        places = torch.arange(tokens.shape[1], device=tokens.device)
        angles = places[:, None] * torch.linspace(0.1, 1, 4).to(hidden)
        for number, block in enumerate(self.blocks):
            hidden, _ = checkpoint(block, hidden, angles, None, use_reentrant=False)
            if number == 0:
                pooled = hidden.mean(1).square().sum()
            elif number == 1:
                hidden += hidden.flip(1)
            elif number == 2 and hidden.requires_grad:
                hidden.register_hook(lambda gradient: 0.1 * gradient)
        return hidden, pooled


@distributed(2)
def test_code_between_the_blocks_sees_the_whole_sequence(world):
    OnGrid(world, "context=2", build=Meddling).assert_trains_plainly()


@distributed(2)
def test_two_calls_of_other_lengths_are_recomputed_as_they_ran(world):
    """7 and 8 tokens both leave 4 to the first rank."""
    run = OnGrid(world, "context=2", activation_checkpointing=True)
    pair, plain = ragged_batches([(2, 7), (2, 8), (1, 3)]), run.plain()
    result = run.engine.backward(
        lambda pair: paceline.Loss(sum(scored(run.model, one)[0] for one in pair), 1), [pair]
    )
    (want := sum(scored(plain, one)[0] for one in pair)).backward()
    assert_same(result.loss, want.detach())
    assert_same([p.grad for p in run.model.parameters()], [p.grad for p in plain.parameters()])


@distributed(2)
def test_a_copy_of_the_model_runs_by_itself(world):
    run, batch = OnGrid(world, "context=2"), ragged_batches()[world.rank]
    twin = copy.deepcopy(run.model).cpu()
    assert_same(scored(twin, batch), scored(run.plain(), batch))


@distributed(2)
def test_dropout_in_the_blocks_is_warned_of_and_differs_between_ranks(world):
    run, masks = OnGrid(world, "context=2", build=lambda: Decoder(2, dropout=0.5)), []
    dropout = run.model.blocks[0].dropout
    dropout.forward = lambda x: masks.append(F.dropout(x, 0.5, dropout.training) != 0) or x
    with pytest.warns(RuntimeWarning, match="not those of one process"):
        run.train(run.steps(ragged_batches([(2, 16)])))
    assert not torch.equal(*world.gather([masks[-1]]))


def convolves(self, hidden, angles, mask):
    mixed = F.avg_pool1d(hidden.mT, 3, 1, 1).mT
    return Block.forward(self, hidden + 0 * mixed, angles, mask)


def counts_positions(self, hidden, angles, mask):
    own = torch.arange(hidden.shape[1], device=hidden.device)[:, None].to(hidden)
    return Block.forward(self, hidden, own, mask)


def makes_its_mask(self, hidden, angles, mask):
    own = hidden.new_ones(hidden.shape[1], hidden.shape[1]).tril().bool()
    return Block.forward(self, hidden, angles, own)


def returns_a_mean(self, hidden, angles, mask):
    return Block.forward(self, hidden, angles, mask)[0], hidden.mean((0, 1), keepdim=True)


def keeps_a_result(self, hidden, angles, mask):
    self.penalty = self.norm(hidden).mean()
    return Block.forward(self, hidden, angles, mask)


def keeps_it_in_a_dict(self, hidden, angles, mask):
    self.losses = {"own": self.norm(hidden).mean()}
    return Block.forward(self, hidden, angles, mask)


def keeps_it_outside(self, hidden, angles, mask):
    PENALTIES.append(self.norm(hidden).mean())
    return Block.forward(self, hidden, angles, mask)


def with_forward(forward):
    model, kind = Decoder(2), type("Odd", (Block,), {"forward": forward})
    for block in model.blocks:
        block.__class__ = kind
    return model


PENALTIES = []


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (convolves, "mixes tokens outside attention"),
        (counts_positions, "counts its tokens' positions by itself"),
        (makes_its_mask, "makes its mask"),
        (returns_a_mean, "which is not by token"),
        (keeps_a_result, "keeps a result in its attribute penalty"),
        (keeps_it_in_a_dict, "keeps a result in its attribute losses"),
        (keeps_it_outside, "puts a result into a list or a dict outside it"),
    ],
)
@distributed(2)
def test_a_block_that_cannot_be_split_is_refused_at_its_first_batch(world, forward, reason):
    run = OnGrid(world, "context=2", build=lambda: with_forward(forward))
    with pytest.raises(ValueError, match=f"context=2 cannot split this model: blocks.0 .*{reason}"):
        run.train()


@distributed(2)
def test_statistics_are_refused_and_a_hook_is_warned_of(world):
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(2))
    with pytest.raises(ValueError, match=r"0\.1, a BatchNorm1d, takes statistics"):
        paceline.Engine(world.grid(context=2), nn.Sequential(*blocks))
    run = OnGrid(world, "context=2")
    run.model.blocks[1].norm.register_forward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="hook inside blocks.1 sees only this process's tokens"):
        run.train(run.steps(ragged_batches()[:1]))


@distributed(2)
def test_a_position_that_counts_only_at_length_is_warned_of(world):
    def late(self, hidden, angles, mask):
        places = torch.arange(hidden.shape[1], device=hidden.device)
        return Block.forward(self, hidden * (1 + places[:, None] // 100), angles, mask)

    run = OnGrid(world, "context=2", build=lambda: with_forward(late))
    with pytest.warns(RuntimeWarning, match="use arange over their tokens"):
        run.train(run.steps(ragged_batches()[:1]))


@distributed(2)
def test_an_inputs_gradient_inside_the_loss_is_whole(world):
    def adversarial(model, tokens):
        def loss(hidden):
            return model.blocks[1](model.blocks[0](hidden, angles, None)[0], angles, None)[0].std()

        hidden = model.embed(tokens)
        angles = torch.ones_like(hidden[0, :, :4])
        return loss(hidden + torch.autograd.grad(loss(hidden), hidden)[0])

    run, tokens = OnGrid(world, "context=2"), ragged_batches()[0]["tokens"]
    result = run.engine.backward(lambda batch: adversarial(run.model, batch), [tokens])
    (want := adversarial(plain := run.plain(), tokens)).backward()
    assert_same(
        [result.loss, run.model.embed.weight.grad], [want.detach(), plain.embed.weight.grad]
    )
