"""`init_weights` gives a meta model the same first values under every layout."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import paceline
from paceline import DDP, FSDP, Engine
from tests.harness import distributed
from tests.reference import WIDTH, Block, Tagger, assert_same


class Mixed(Tagger):
    """Rules that write to views, to children, to `data`, and a new tensor to a buffer."""

    def __init__(self):
        super().__init__()
        self.embed.padding_idx = 2
        self.attention = nn.MultiheadAttention(WIDTH, 2)
        self.recurrent, self.norm = nn.GRU(WIDTH, 5), nn.BatchNorm1d(WIDTH)
        self.square, self.scale = nn.Parameter(torch.empty(7, 7)), nn.Parameter(torch.empty(()))
        self.register_buffer("steps", torch.empty(5))

    def reset_parameters(self):
        nn.init.orthogonal_(self.square)
        self.scale.data = torch.tensor(3.0)
        self.steps = torch.arange(5.0)
        for block in self.blocks:
            nn.init.trunc_normal_(block.up.weight[:4], mean=5, std=0.1, a=4, b=6)
            block.down.weight.data.mul_(1000)
        self.blocks[1].up.bias.copy_(self.blocks[0].up.bias)


def started(layout, strategy, build=Mixed, seed=0, **options):
    paceline.seed(getattr(layout, "world", layout), seed)
    with torch.device("meta"):
        model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, Engine(layout, model, optimizer, strategy=strategy, **options)


def initialized(layout, strategy, fn=None, **options):
    _, engine = started(layout, strategy, **options)
    engine.init_weights(fn)
    return engine.weights()


@distributed(1)
def test_each_rule_takes_effect(world):
    before = paceline.seed(world, 0), torch.get_rng_state()
    got = initialized(world, DDP())
    assert torch.equal(torch.get_rng_state(), before[1])
    assert not got["embed.weight"][2].any() and 0.8 < got["embed.weight"].std() < 1.2
    assert got["head.weight"] is got["embed.weight"]
    assert_same(got["square"] @ got["square"].T, torch.eye(7), 1e-5)
    assert (got["scale"], got["steps"].tolist()) == (3, [0, 1, 2, 3, 4])
    up = got["blocks.0.up.weight"]
    assert up[:4].min() > 4 and 0 < up[4:].abs().max() < WIDTH**-0.5
    assert not torch.equal(up, got["blocks.1.up.weight"])
    assert 100 < got["blocks.0.down.weight"].abs().max() < 250
    assert torch.equal(got["blocks.0.up.bias"], got["blocks.1.up.bias"])
    assert got["norm.running_var"].tolist() == [1] * WIDTH and got["norm.num_batches_tracked"] == 0
    assert got["attention.in_proj_weight"].std() > 0.1 and not got["attention.in_proj_bias"].any()


@distributed(1)
def test_it_follows_the_seed(world):
    def drawn(**options):
        return tuple(initialized(world, DDP(), **options)["blocks.0.up.bias"].tolist())

    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2)


@distributed(2, 3, 4)
def test_every_layout_gets_the_same_values(world):
    want = initialized(world.alone, DDP())
    layouts = [(world, DDP(shard_optimizer=True)), (world, FSDP())]
    if world.size == 4:
        plan, grid = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, world.grid(tensor=2)
        layouts = [(world, FSDP(shard_over=2)), (grid, DDP(tensor_plan=plan))]
        layouts.append((grid, FSDP(tensor_plan=plan)))
    for layout, strategy in layouts:
        got = initialized(layout, strategy)
        if world.is_main:
            assert_same(got, want, 0)


@distributed(2)
def test_a_function_comes_on_top_of_what_a_constructor_does(world):
    def rule(module):
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.fill_(2)
        elif isinstance(module, nn.Embedding):
            module.weight.mul_(0).add_(3)

    got = initialized(world, FSDP(), rule, build=Tagger)
    if world.is_main:
        assert got["blocks.1.up.bias"].unique() == 2 and got["head.weight"].unique() == 3
        assert 0 < got["blocks.1.up.weight"].abs().max() < WIDTH**-0.5


@distributed(2)
def test_it_fills_only_the_rest_and_the_model_trains(world, tmp_path):
    kept = {"blocks.0.down.weight": torch.ones(WIDTH, 2 * WIDTH), "scale": torch.tensor(9.0)}
    if world.is_main:
        save_file(kept, tmp_path / "some.safetensors")
    world.barrier()
    want = initialized(world.alone, DDP()) | kept
    model, engine = started(world, FSDP())
    engine.load_weights(tmp_path / "some.safetensors", strict=False)
    engine.init_weights()
    engine.init_weights(lambda module: 1 / 0)  # Nothing is left for it.
    got = engine.weights()
    if world.is_main:
        assert_same(got, want, 0)
    engine.backward(lambda tokens: model(tokens).mean(), [torch.arange(3) + world.rank])
    assert engine.step().grad_norm > 0


@distributed(1, 2)
def test_what_no_rule_fills_is_named_and_the_model_stays_unfilled(world):
    def build():
        model = nn.Sequential(Block(), Block())
        model[1].gate = nn.Parameter(torch.ones(4))
        return model

    def half(module):
        if hasattr(module, "gate"):
            module.gate[:2] = 1

    model, engine = started(world, FSDP(), build)
    held = list(model.parameters())
    for fn in (None, half):
        with pytest.raises(ValueError, match=r"Nothing gives values to 1\.gate, and"):
            engine.init_weights(fn)
    with pytest.raises(TypeError, match="not a str"):
        engine.init_weights("xavier")
    with pytest.raises(RuntimeError, match=r"nothing has filled.*init_weights"):
        engine.weights()
    assert all(map(lambda a, b: a is b, held, model.parameters()))
    engine.init_weights(lambda module: hasattr(module, "gate") and module.gate.fill_(1))
    assert engine.weights().get("1.gate", torch.ones(4)).tolist() == [1] * 4


@distributed(1)
def test_a_function_changes_only_what_it_writes(world):
    def rule(module):
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.fill_(7)

    got, plain = initialized(world, DDP(), rule), initialized(world, DDP())
    assert got["attention.out_proj.bias"].unique() == 7  # Its parent's own rule clears it.
    assert_same(got["blocks.0.down.weight"], plain["blocks.0.down.weight"], 0)


@distributed(1)
def test_a_parametrized_weight_needs_a_function(world):
    def build():
        return nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))

    def rule(module):
        for parameter in module.parameters(recurse=False):
            parameter.fill_(1)

    with pytest.raises(ValueError, match=r"Nothing gives values to parametrizations\.weight"):
        initialized(world, DDP(), build=build)
    assert initialized(world, DDP(), rule, build=build)["parametrizations.weight.original1"].all()


@distributed(1)
def test_a_frozen_weight_that_a_load_has_missed_is_named(world, tmp_path):
    save_file({"bias": torch.ones(2)}, tmp_path / "some.safetensors")
    engine = Engine(world, nn.Linear(2, 2, device="meta").requires_grad_(False))
    engine.load_weights(tmp_path / "some.safetensors", strict=False)
    with pytest.warns(UserWarning, match="lack weight, which are frozen"):
        engine.init_weights()
