"""`init_weights` with transformers and peft, and the memory that it needs."""

import sys

import pytest
import torch
from torch import nn

from benchmarks.fsdp_memory import Rise, megabytes, stack, stepper
from paceline import DDP, FSDP
from tests.harness import distributed, run
from tests.integration.large.test_fsdp_transformers import tiny
from tests.model.test_initialization import initialized, started
from tests.reference import assert_same

WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "vocab_size": 101}


def t5():
    import transformers

    config = transformers.T5Config(vocab_size=101, d_model=64, d_kv=16, d_ff=96, num_layers=2)
    return transformers.T5ForConditionalGeneration(config)


MODELS = {
    "llama": lambda: tiny("llama", **WIDE),
    "gpt2": lambda: tiny("gpt2", hidden_size=64, vocab_size=101),  # Parents rescale their layers.
    "mixtral": lambda: tiny("mixtral", **WIDE),
    "t5": t5,
}


@pytest.mark.parametrize("name", MODELS)
@distributed(2)
def test_the_values_are_spread_as_transformers_own_and_alike_in_shards(world, name):
    want, theirs = initialized(world.alone, DDP(), build=MODELS[name]), MODELS[name]().state_dict()
    assert want.keys() == theirs.keys()
    for key, values in theirs.items():
        assert (want[key] == 0).sum() == (values == 0).sum(), key
        assert want[key].norm().item() == pytest.approx(values.norm().item(), rel=0.15), key
    got = initialized(world, FSDP(), build=MODELS[name])
    if world.is_main:
        assert_same(got, want, 0)


@distributed(1, 2)
def test_a_meta_base_with_lora_starts_in_three_calls_as_the_base_itself(world, tmp_path):
    import peft

    def build():
        targets = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
        base = tiny("llama", tie_word_embeddings=False)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, **targets))

    base, tokens = tiny("llama", tie_word_embeddings=False).eval(), torch.arange(4, 10)[None]
    if world.is_main:
        base.save_pretrained(tmp_path)
    world.barrier()
    model, engine = started(world, FSDP(), build)
    engine.load_weights(tmp_path, strict=False)
    engine.init_weights()
    got = world.gather(engine.predict(lambda batch: model(input_ids=batch).logits, [tokens]))
    assert_same(got, [base(input_ids=tokens).logits], 1e-6)
    engine.backward(lambda batch: model(input_ids=batch, labels=batch).loss, [tokens + world.rank])
    moving = {
        name for name, one in model.named_parameters() if one.grad is not None and one.grad.any()
    }
    assert sum("lora_B" in name for name in moving) == 2
    assert any("lora_embedding_A" in name for name in moving)


WIDTH, BLOCKS = 512, 18


def peak_of(world, is_from_the_root):
    def fill(module):
        for parameter in module.parameters() if isinstance(module, nn.Sequential) else ():
            parameter.normal_()

    def start(width, blocks):
        with torch.device("meta"):
            model = stack(width, blocks)
        engine = stepper(world, model, width, sync_each_batch=True, batches=1)[0]
        engine.init_weights(fill if is_from_the_root else None)

    start(8, 2)  # For its imports.
    rise = Rise()
    start(WIDTH, BLOCKS)
    return rise.peak()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_from_the_root", [False, True])
def test_each_process_peaks_near_its_share_plus_one_module(is_from_the_root):
    with torch.device("meta"):
        model = stack(WIDTH, BLOCKS)
    share, module = megabytes(model.parameters()) / 3, megabytes(model[0].up.parameters())
    peaks = run(3, peak_of, is_from_the_root, fresh=True, init={"device": "cpu"})
    assert all(0.9 * share < peak < 1.2 * share + module for peak in peaks), (share, module, peaks)
