"""peft and transformers load what `paceline export` makes of a LoRA run."""

import json

import pytest
import torch
from safetensors.torch import load_file

import paceline
from paceline.cli.export import main as export
from tests.harness import run
from tests.reference import assert_same

TOKENS = torch.randint(40, (8, 2, 6), generator=torch.Generator().manual_seed(0))
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rich": {
        "target_modules": ["q_proj", "down_proj", "embed_tokens"],
        "modules_to_save": ["lm_head"],
        "use_rslora": True,
        "rank_pattern": {"q_proj": 3},
    },
    "dora": {"target_modules": ["v_proj"], "use_dora": True, "bias": "all"},
}


def make_base(folder, seed=0, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40} | options
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, attention_bias=True)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def pretrained(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def adapted(base, kind):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    model = get_peft_model(pretrained(base), LoraConfig(r=2, lora_alpha=5, **ADAPTERS[kind]))
    return model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5, 0.9)


def plain(base, kind, steps):
    model, optimizer = adapted(base, kind)
    for rows in TOKENS.view(4, 4, 6)[:steps]:
        model(rows, labels=rows).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return model


def train(world, base, folder, kind, steps, strategy, only=True):
    model, optimizer = adapted(base, kind)
    engine = paceline.Engine(world, model, optimizer, strategy=strategy)
    loop = paceline.Steps(world, list(TOKENS), batches_per_step=2, max_steps=steps)
    state = {"engine": engine, "steps": loop}
    checkpoints = paceline.Checkpoints(world, folder, state, trainable_only=only)
    checkpoints.load()
    for step in loop:
        engine.backward(lambda rows: model(rows, labels=rows).loss, step)
        engine.step()
    checkpoints.save(steps)
    checkpoints.wait()


def exported(*arguments):
    assert export(list(map(str, arguments))) == 0
    return arguments[1]


def assert_computes_as(model, expected):
    assert_same(model(TOKENS[0]).logits, expected(TOKENS[0]).logits, 1e-5)


@pytest.mark.parametrize(("kind", "only"), [("plain", True), ("rich", True), ("dora", False)])
def test_peft_loads_the_adapter_and_transformers_the_merged_model(tmp_path, kind, only):
    from peft import PeftModel, get_peft_model_state_dict

    base, folder = make_base(tmp_path / "base"), tmp_path / "run"
    if kind == "plain":
        run(2, train, base, folder, kind, 1, paceline.FSDP())
    train(paceline.init(), base, folder, kind, 3, paceline.DDP(), only)
    expected = plain(base, kind, 3)
    assert (pretrained(base)(TOKENS[0]).logits - expected(TOKENS[0]).logits).abs().max() > 1e-3

    adapter = exported(folder, tmp_path / "adapter")
    assert_computes_as(PeftModel.from_pretrained(pretrained(base), adapter), expected)
    own = get_peft_model_state_dict(expected, save_embedding_layers=False)
    assert_same(load_file(adapter / "adapter_model.safetensors"), own, 1e-5)
    merged = exported(folder, tmp_path / "merged", "--merge", *["--base", base] * only)
    assert_computes_as(pretrained(merged), expected)
    if kind == "plain":
        tensors = json.loads((folder / "step-00000003" / "state.json").read_text())["tensors"]
        assert all(".lora_" in key for key in tensors)


def test_under_deepspeed_and_back(tmp_path):
    def on_deepspeed(world):
        for stage in (3, 2):
            strategy = paceline.DeepSpeed({"zero_optimization": {"stage": stage}})
            with pytest.raises(ValueError, match="are other ones here"):
                train(world, other, folder, "plain", 4, strategy)
            train(world, base, folder, "plain", 5 - stage, strategy)

    base, other, folder = make_base(tmp_path / "a"), make_base(tmp_path / "b", 1), tmp_path / "run"
    train(paceline.init(), base, folder, "plain", 1, paceline.DDP())
    run(2, on_deepspeed)
    merged = exported(folder, tmp_path / "merged", "--merge", "--base", base)
    assert_computes_as(pretrained(merged), plain(base, "plain", 3))


def test_mistakes_are_explained(tmp_path, capsys):
    base, other, folder = make_base(tmp_path / "a"), make_base(tmp_path / "b", 1), tmp_path / "run"
    train(paceline.init(), base, folder, "plain", 1, paceline.DDP())
    adapter, out = exported(folder, tmp_path / "adapter"), tmp_path / "out"
    for arguments, message in [
        ([out, "--merge"], "Give their folder with --base"),
        ([out, "--merge", "--base", other], "are other ones here"),
        ([out, "--base", base], "--base is for --merge"),
        ([out, "--adapter", "x"], "has the adapters ['default']"),
        ([adapter], "Pass --overwrite"),
        ([adapter, "--merge", "--base", base], "holds an adapter"),
    ]:
        assert export(list(map(str, [folder, *arguments]))) == 1
        assert message in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.filterwarnings("error:The loaded weights lack")
@pytest.mark.parametrize(
    ("head", "is_tied", "options"),
    [
        ("CausalLM", True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("CausalLM", True, {"modules_to_save": ["embed_tokens"]}),
        ("CausalLM", False, {"modules_to_save": ["lm_head"]}),
        ("CausalLM", True, {"target_modules": ["q_proj", "lm_head"]}),
        ("CausalLM", True, {"target_modules": ["q_proj", "embed_tokens"]}),
        ("SequenceClassification", False, {"task_type": "SEQ_CLS"}),
    ],
)
def test_from_a_meta_base_inside_a_wrapper_to_merged_weights(tmp_path, head, is_tied, options):
    def check(world):
        import transformers
        from peft import LoraConfig, get_peft_model

        kind = getattr(transformers, f"LlamaFor{head}")
        base = make_base(tmp_path / "base", tie_word_embeddings=is_tied, pad_token_id=0)
        with torch.device("meta"):
            empty = kind(transformers.AutoConfig.from_pretrained(base))
            model = get_peft_model(
                empty, LoraConfig(r=2, **{"target_modules": ["q_proj"]} | options)
            )
        wrapper = torch.nn.ModuleDict({"policy": model})
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
        engine = paceline.Engine(world, wrapper, optimizer)
        engine.load_weights(base, strict=False)
        engine.init_weights()
        if head == "CausalLM":
            assert_computes_as(model, pretrained(base))
        state = {"engine": engine}
        checkpoints = paceline.Checkpoints(world, tmp_path / "run", state, trainable_only=True)
        for rows in TOKENS[:3]:
            engine.backward(lambda rows: model(rows).logits.logsumexp(-1).mean(), [rows])
            engine.step()
        checkpoints.save(0)
        checkpoints.wait()
        if head == "CausalLM":
            with model.disable_adapter():
                assert_computes_as(model, pretrained(base))
        merged = exported(tmp_path / "run", tmp_path / "merged", "--merge", "--base", base)
        assert_computes_as(kind.from_pretrained(merged), model)

    run(1, check)
