"""Each example gives one result on one process, and on two with a restart in between."""

import pytest
import torch

from paceline import cli
from tests.integration.examples.running import logged, run_example
from tests.integration.examples.test_language import LINES

TOKENIZER = "distilbert/distilgpt2"


def both_ways(folder, example, flags, length, whole, part):
    """The unbroken run's folder, and that of one that began on two processes and went on alone."""
    for name, processes, until in (
        ("a", 1, whole),
        ("b", 2, part),
        ("b", 2, part + 1),
        ("b", 1, whole),
    ):
        run_example(
            processes,
            example,
            *flags,
            "--folder",
            folder / name,
            length,
            until,
            dtype=torch.float64,
        )
    return folder / "a", folder / "b"


def assert_logged_alike(first, second, *names, limit=1e-8):
    for name in names:
        assert logged(second, name) == pytest.approx(logged(first, name), abs=limit), name


def test_clip(tmp_path):
    first, second = both_ways(tmp_path, "clip.py", ["--strategy", "fsdp"], "--epochs", 3, 1)
    assert_logged_alike(first, second, "loss", "scale", "accuracy")
    assert logged(first, "accuracy")[-1] > 0.85
    assert logged(first, "scale")[-1] > 1.05 * logged(first, "scale")[0]


def test_pretraining(tmp_path):
    from transformers import AutoModelForCausalLM

    (tmp_path / "long.txt").write_text("\n".join(LINES * 4), "utf-8-sig", newline="\r\n")
    (tmp_path / "short.txt").write_text("\n".join(reversed(LINES)), "utf-16")
    flags = ["--mixture", f"{{{tmp_path}/long.txt: 2, {tmp_path}/short.txt: 1}}"]
    flags += ["width=8", "layers=2", "length=8", "batch_size=2", "batches_per_step=4", "ramp=4"]
    first, second = both_ways(tmp_path, "pretrain.py", [*flags, "lr=0.03"], "--max_steps", 8, 2)
    assert_logged_alike(first, second, "loss", "sequences", limit=1e-5)  # Its loss is in float32.
    assert logged(first, "sequences")[:5] == [2, 4, 6, 8, 8]
    assert logged(first, "loss")[-1] < logged(first, "loss")[0] - 0.5
    models = []
    for folder in (first, second):
        assert cli.main(["export", str(folder / "checkpoints"), str(folder / "model")]) == 0
        models.append(AutoModelForCausalLM.from_pretrained(folder / "model").state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=1e-4)


def test_grpo(tmp_path):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_embd=8, n_head=2)).double()
    base.save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(tmp_path / "base")
    flags = ["--model", tmp_path / "base", "answers=4", "tokens=3", "lr=0.02"]
    first, second = both_ways(tmp_path, "grpo.py", flags, "--rounds", 3, 1)
    assert_logged_alike(first, second, "loss", "kl", "reward")
    tables = [[one["table"]["data"] for one in logged(run, "best")] for run in (first, second)]
    assert tables[0] == tables[1] and list(map(len, tables[0])) == [4, 2, 4]
    assert logged(first, "kl")[0] == 0 < logged(first, "kl")[-1]
    saved = max((second / "checkpoints").glob("step-*"))
    size = sum(path.stat().st_size for path in saved.iterdir())
    assert size < (tmp_path / "base" / "model.safetensors").stat().st_size / 10
    assert cli.main(["export", str(second / "checkpoints"), str(tmp_path / "adapter")]) == 0
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert all(one.any() for name, one in adapted.named_parameters() if "lora_B" in name)
