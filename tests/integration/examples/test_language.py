import runpy

import numpy as np
import pytest
import torch

import paceline
from tests.harness import run
from tests.integration.examples.running import EXAMPLES, logged, run_example

LINES = [
    "The pace line rolled out of town before dawn.",
    "Riders take turns.",
    "The leader works hardest, then drifts back to rest in the shelter of all the others, "
    "and nobody is ever dropped or counted twice.",
    "",
    "Bread needs flour, water and salt.",
    "Café au lait?",
    "Cyclists swap places at the front.",
]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "lines.txt").write_text("\n".join(LINES), "utf-8-sig", newline="\r\n")
    return path


def finetune(processes, strategy, text, *flags):
    folder = text.parent / f"{strategy}-{processes}"
    printed = run_example(
        processes,
        "finetune.py",
        *("--config", EXAMPLES / "strategies" / f"{strategy}.yaml", "--folder", folder),
        *("--text", text, "--tokens_per_batch", 20, "--log_every", 1, "--unit", "steps"),
        *("--save_every", 100, "--max_steps", 3, "--prompt", "Riders", *flags),
    )
    return logged(folder, "loss"), printed.partition("Riders")[2], folder / "model"


def test_distilgpt2_learns_the_same_on_one_and_two_processes(text):
    losses, generated, _ = finetune(1, "ddp", text, "--lr", 2e-4)
    assert losses[-1] < losses[0] - 1
    assert generated.strip()
    assert finetune(2, "ddp", text, "--lr", 2e-4)[:2] == (
        pytest.approx(losses, abs=1e-3),
        generated,
    )


def test_strategies_differ_only_in_the_config_file(text, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    torch.manual_seed(0)
    small = AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_embd=8, n_head=2))
    small.save_pretrained(start := tmp_path / "small")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(start)

    def outcome(processes, strategy):
        losses, _, exported = finetune(processes, strategy, text, "--model", start, "--lr", 0.01)
        return losses, AutoModelForCausalLM.from_pretrained(exported).lm_head.weight

    losses, weight = outcome(1, "ddp")
    assert (weight - small.lm_head.weight).abs().max() > 0.01
    for strategy in "fsdp", "deepspeed":
        other_losses, other_weight = outcome(2, strategy)
        assert other_losses == pytest.approx(losses, abs=1e-4)
        torch.testing.assert_close(other_weight, weight, atol=1e-4, rtol=0)


def test_embeddings_come_in_the_order_of_the_lines_across_an_interruption(text, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    def interrupted(world):
        def add_once(output, batches):
            add(output, batches)
            raise InterruptedError

        example = runpy.run_path(EXAMPLES / "embed.py")
        add, example["Output"].add = example["Output"].add, add_once
        with pytest.raises(InterruptedError):
            example["main"](paceline.config.parse(example["Settings"], flags))

    flags = "--text", text, "--out", tmp_path / "out.npy", "--batch_size", 2, "--write_every", 1
    run(1, interrupted)
    assert "from batch 1 on" in run_example(2, "embed.py", *flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lines.txt", "out.npy"]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        states = [model(**tokenizer(line, return_tensors="pt"))[0].mean(1) for line in LINES]
    expected = torch.nn.functional.normalize(torch.cat(states))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("name", ["embed.py", "finetune.py"])
def test_text_files_as_people_save_them(tmp_path, name):
    read_lines, path = runpy.run_path(EXAMPLES / name)["read_lines"], tmp_path / "lines.txt"
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be":
        for newline in "\n", "\r\n", "\r":
            path.write_text("Café\nau lait\n", encoding, newline=newline)
            assert read_lines(path) == ["Café", "au lait"]
    path.write_text("Café\n", "cp1252")
    for bad in path, tmp_path / "missing.txt":
        with pytest.raises(SystemExit, match=f"{bad.name} cannot be read as UTF-8 or UTF-16"):
            read_lines(bad)
