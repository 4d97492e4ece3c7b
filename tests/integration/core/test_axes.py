"""transformers' and peft's models on each axis, and the axes together."""

import copy

import pytest
import torch
import torch.nn.functional as F

import paceline
from paceline import DDP, FSDP
from tests.decoder import Decoder, ragged_batches
from tests.harness import distributed
from tests.layouts import OnGrid, axes_of, held_elements
from tests.parallel.test_axes import CHECKS
from tests.reference import assert_same, windows

LIMIT = 2e-6  # Their norms and losses are in float32.
SHAPES = [(2, 12), (3, 9), (1, 3), (2, 16), (1, 7)]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
MIXED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
MIXED |= {"experts_implementation": "eager", "num_experts_per_tok": 2}
MODELS = {
    "llama": SIZES,
    "mistral": SIZES | {"sliding_window": 4, "attn_implementation": "eager"},
    "gpt2": {"vocab_size": 32, "n_embd": 16, "n_layer": 4, "n_head": 4}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "opt": SIZES | {"ffn_dim": 16, "word_embed_proj_dim": 16, "dropout": 0.0},
    "gpt_oss": SIZES | MIXED | {"num_local_experts": 4, "head_dim": 4, "sliding_window": 4},
    "mixtral": SIZES | MIXED | {"num_local_experts": 4},
    "qwen3_moe": SIZES | MIXED | {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 4},
}


def built(name, dtype=torch.float64, **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **MODELS[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype)


def with_lora(name):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(built(name), config)


def texts():
    """Padded, packed and plain ones in turn."""
    generator, batches = torch.Generator().manual_seed(1), []
    for number, shape in enumerate(SHAPES):
        tokens = torch.randint(32, shape, generator=generator)
        batches.append(batch := {"input_ids": tokens, "labels": tokens.clone()})
        if number % 3 == 0:
            batch["attention_mask"] = torch.ones_like(tokens)
            batch["attention_mask"][0, -2:], batch["labels"][0, -2:] = 0, -100
        elif number % 3 == 1:
            batch["position_ids"] = (torch.arange(shape[1]) % 5).expand(shape)
            batch["use_cache"] = False
    return batches


def scored(model, batch):
    return model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()


def trained(grid, model, strategy, score=scored, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    engine = paceline.Engine(grid, model, optimizer, strategy=strategy, clip_norm=0.5, **options)
    for step in paceline.Steps(grid.data, texts(), batches_per_step=4, seed=0):
        engine.backward(lambda batch: paceline.Loss(*score(model, batch)), step)
        engine.step()
    return engine


def assert_plain(world, layout, model, strategy=DDP(), score=scored, limit=LIMIT, **options):  # noqa: B008
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for window in windows(texts(), 4):
        parts = [score(plain, batch) for batch in window]
        (sum(mean * count for mean, count in parts) / sum(count for _, count in parts)).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    grid = world.grid(**axes_of(layout))
    engine = trained(grid, model, strategy, score, **options)
    if weights := engine.weights():
        assert_same(weights, dict(plain.state_dict()), limit)
    return grid, engine, plain


CASES = [(axis, name) for axis in ("context=2", "pipeline=2") for name in MODELS]
CASES += [("expert=2", "mixtral"), ("expert=2", "qwen3_moe"), ("expert=2", "gpt_oss")]


@pytest.mark.parametrize(("layout", "name"), CASES)
@distributed(2)
def test_an_unchanged_model_trains_and_generates(world, layout, name):
    def generate(model, batch):
        tokens = batch["input_ids"]
        options = {"max_new_tokens": 1 + len(tokens), "num_beams": min(2, len(tokens))}
        found = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return found, model(tokens, use_cache=False, output_router_logits=False).logits

    grid, engine, plain = assert_plain(world, layout, model := built(name))
    plain.config.output_router_logits = model.config.output_router_logits = False
    got = grid.data.gather(engine.predict(lambda batch: generate(model, batch), texts()))
    with torch.no_grad():
        assert_same(got, [generate(plain.eval(), batch) for batch in texts()], 10 * LIMIT)


@pytest.mark.parametrize("layout", ["context=2", "expert=2", "pipeline=2"])
@distributed(2)
def test_lora_with_checkpointing_and_its_export(world, layout, tmp_path):
    model = with_lora("mixtral")
    _, engine, plain = assert_plain(world, layout, model, FSDP(activation_checkpointing=True))
    checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": engine}, trainable_only=True)
    checkpoints.save(0)
    checkpoints.wait()
    again = paceline.Engine(world, with_lora("mixtral"))
    paceline.Checkpoints(world, tmp_path, {"engine": again}, trainable_only=True).load()
    if weights := again.weights():
        assert_same(weights, dict(plain.state_dict()), LIMIT)


@pytest.mark.parametrize("layout", ["context=2", "pipeline=2"])
@distributed(2)
def test_a_loss_of_every_layers_hidden_state(world, layout):
    def score(model, batch):
        found = model(**batch, output_hidden_states=True)
        return found.loss + sum(one.mean(1).square().sum() for one in found.hidden_states), 1

    assert_plain(world, layout, built("llama"), score=score)


@pytest.mark.parametrize("layout", ["context=2", "expert=2", "pipeline=2"])
@distributed(2)
def test_a_meta_model_loads_a_hub_folder_and_has_its_default_kernels(world, layout, tmp_path):
    plain = built("mixtral", torch.float32, experts_implementation=None)
    if world.is_main:
        plain.save_pretrained(tmp_path)
    world.barrier()
    with torch.device("meta"):
        model = built("mixtral", torch.float32, experts_implementation=None)
    engine = paceline.Engine(grid := world.grid(**axes_of(layout)), model)
    engine.load_weights(tmp_path)
    (step,) = paceline.Steps(grid.data, texts()[:2], batches_per_step=2)
    result = engine.backward(lambda batch: paceline.Loss(scored(model, batch)[0], 1), step)
    want = sum(scored(plain, batch)[0].item() for batch in texts()[:2]) / 2
    assert result.loss.item() == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "name", "changes"),
    [
        ("pipeline=2", "gpt2", dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.2)),
        ("expert=2", "mixtral", {"attention_dropout": 0.2, "router_jitter_noise": 0.1}),
    ],
)
@distributed(2)
def test_dropout_is_that_of_one_process(world, layout, name, changes):
    grids = world.grid(**axes_of(layout)), world.alone.grid()
    got, want = (trained(grid, built(name, **changes), DDP(), seed=0).weights() for grid in grids)
    if world.is_main:
        assert_same(got, want, LIMIT)


@distributed(2)
def test_an_encoder_and_a_split_head(world):
    import transformers

    def labelled(model, batch):
        return model(batch["input_ids"], labels=batch["input_ids"][:, 0] % 2).loss, 1

    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    for layout in "context=2", "pipeline=2":
        assert_plain(
            world,
            layout,
            transformers.BertForSequenceClassification(config).double(),
            score=labelled,
        )

    def split(model, batch):
        def summed(hidden, labels):
            return F.cross_entropy(model.lm_head(hidden).mT, labels, reduction="sum")

        labels = batch["labels"][:, 1:]
        hidden, count = model.model(batch["input_ids"]).last_hidden_state, (labels != -100).sum()
        return paceline.sum_over_tokens(grid, summed, hidden[:, :-1], labels) / count, count

    weights = []
    for grid in world.grid(context=2), world.alone.grid():
        weights.append(trained(grid, built("llama"), FSDP(), split).weights())
    if world.is_main:
        assert_same(*weights, LIMIT)


@distributed(2)
def test_what_transformers_models_cannot_do_is_refused(world):
    import peft
    import transformers

    model, batch = built("llama"), texts()[2] | {"input_ids": torch.ones(1, 8, dtype=torch.long)}
    engine = paceline.Engine(world.grid(context=2), model)
    with pytest.raises(ValueError, match="does not fill its key-value cache"):
        tokens = batch["input_ids"]
        engine.backward(lambda _: model(tokens, cache=model(tokens).cache).logits.sum(), [batch])
    with pytest.raises(ValueError, match="Leave output_attentions out"):
        engine.backward(lambda _: model(tokens, output_attentions=True).logits.sum(), [batch])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "vocab_size": 32}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, dropout=0))
    engine = paceline.Engine(world.grid(context=2), model)
    with pytest.raises(ValueError, match="has a length of its own, 6, as in cross-attention"):
        pairs = [(tokens, tokens), (tokens[:, :6], tokens)]
        engine.backward(lambda pair: model(pair[0], labels=pair[1]).loss, pairs)
    config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match="has a LoRA adapter"):
        paceline.Engine(world.grid(expert=2), peft.get_peft_model(built("mixtral"), config))


@pytest.mark.parametrize("layout", ["context=2", "expert=2", "pipeline=2"])
@distributed(2, timeout=300)
def test_compiled_blocks(world, layout):
    with torch.compiler.set_stance(force_backend="aot_eager"):
        run = OnGrid(world, layout, build=lambda: Decoder(2, experts=4), compile=True)
        run.assert_trains_plainly(ragged_batches()[:2])


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("pipeline=2", DDP),
        ("pipeline=2", FSDP),
        ("context=2", FSDP),
        ("expert=2", DDP),
        ("expert=2", FSDP),
        ("pipeline=2,context=2", FSDP),
        ("pipeline=2,expert=2", DDP),
        ("context=2,expert=2", FSDP),
    ],
)
@distributed(4, timeout=300)
def test_beside_another_axis_each_keeps_all(world, layout, kind, tmp_path):
    for check in CHECKS:
        (folder := tmp_path / check.__name__).mkdir(exist_ok=True)
        check(world, layout, kind, folder)


@pytest.mark.parametrize(
    ("layout", "kind", "options"),
    [
        ("pipeline=4", DDP, {}),
        ("context=4", DDP, {}),
        ("pipeline=2", DDP, {"shard_optimizer": True}),
        ("pipeline=2", FSDP, {"sync_each_batch": True, "reshard_after_forward": False}),
        ("expert=2", FSDP, {"shard_over": 2}),
        ("pipeline=2,tensor=2", DDP, {"tensor_plan": {"blocks.*.router": "colwise_gather_output"}}),
    ],
)
@distributed(4)
def test_the_strategies_settings(world, layout, kind, options):
    OnGrid(world, layout, kind, **options).assert_trains_plainly()


@distributed(4)
def test_experts_fall_with_all_ranks_under_fsdp(world):
    for count in 2, 4:
        run = OnGrid(world, "expert=2", FSDP, build=lambda n=count: Decoder(2, experts=n))
        run.assert_trains_plainly(ragged_batches()[:4])
        split = list(run.model.blocks[0].experts.parameters())
        assert held_elements(split) == sum(weight.numel() for weight in split) // 4


@distributed(8, timeout=600, fresh=True)
def test_three_axes(world):
    assert_plain(world, "pipeline=2,context=2,expert=2", built("qwen3_moe"), FSDP())
    assert_plain(world, "pipeline=2,context=2,tensor=2", built("llama"))
    assert_plain(world, "expert=2,tensor=2", built("mixtral"), FSDP())
