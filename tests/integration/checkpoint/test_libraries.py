"""Other libraries' state goes into a checkpoint, and transformers reads what comes out."""

import pytest
import torch
from safetensors.torch import load_file

import paceline
from paceline.cli.export import main as export
from tests.checkpoint.states import Holder, assert_same, load, save


@pytest.mark.parametrize("size", ["5GB", "4KB"])
def test_from_pretrained_reads_an_export_and_ties_its_weights(tmp_path, size):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    model, out = GPT2LMHeadModel(config).eval(), tmp_path / "out"
    save(paceline.init(), tmp_path / "run", model=model)
    config.save_pretrained(out)
    assert export([str(tmp_path / "run"), str(out), "--max-shard-size", size]) == 0
    assert (out / "model.safetensors.index.json").exists() == (size == "4KB")

    loaded, report = GPT2LMHeadModel.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    strict = {
        key: value for file in out.glob("*.safetensors") for key, value in load_file(file).items()
    }
    GPT2LMHeadModel(config).load_state_dict(strict)


def test_float8_weights_are_stored_as_plain_ones(tmp_path):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def build():
        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        return convert_to_float8_training(
            torch.nn.Sequential(torch.nn.Linear(16, 16)), config=config
        )

    world, old, new = paceline.init(), build(), build()
    save(world, tmp_path, model=old)
    load(world, tmp_path, model=new)
    load(world, tmp_path, model=(plain := Holder()))
    assert_same(new[0].weight._tensor, old[0].weight._tensor)
    assert_same(plain.state["0.weight"], old[0].weight._tensor.detach())


def test_a_streaming_dataset_resumes_by_its_own_state(tmp_path):
    from datasets import Dataset

    def build():
        return Dataset.from_dict({"row": range(6)}).to_iterable_dataset(num_shards=2)

    world, old, new = paceline.init(), build(), build()
    rows = iter(old)
    assert [next(rows)["row"] for _ in range(4)] == [0, 1, 2, 3]
    save(world, tmp_path, data=old)
    load(world, tmp_path, data=new)
    assert [row["row"] for row in new] == [4, 5]
