"""`paceline verify` on scripts that are written for Accelerate."""

import pytest

from tests.integration.verification.test_verify import verify

LOOP = """
import sys, torch
from accelerate import Accelerator

accelerator = Accelerator(log_with="tensorboard", project_dir="logs")
accelerator.init_trackers("run")
torch.manual_seed(0)
own = torch.Generator().manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
rate = 0.1 * (accelerator.num_processes if "rate" in sys.argv else 1)
optimizer = torch.optim.SGD(model.parameters(), rate)
loader = torch.utils.data.DataLoader(torch.randn(13, 4), 2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(2):
    for batch in loader:
        with accelerator.accumulate(model) if "no steps" not in sys.argv else torch.enable_grad():
            noise = torch.randn(batch.shape, generator=own if "generator" in sys.argv else None)
            accelerator.backward(model(batch + noise).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        accelerator.log({"epoch": epoch})
    accelerator.save_state("state")
"""
TRAINER = """
import torch, transformers

transformers.set_seed(0)
config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)
rows = [{"input_ids": one, "labels": one} for one in torch.randint(9, (21, 5))]
args = transformers.TrainingArguments(
    "out", use_cpu=True, per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=1,
    report_to="tensorboard", learning_rate=1e-2
)
transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=rows).train()
"""


@pytest.mark.parametrize("text", [LOOP, TRAINER], ids=["loop", "trainer"])
def test_a_right_script_passes_and_writes_nothing(tmp_path, text):
    (script := tmp_path / "script.py").write_text(text)
    assert "agree to a tolerance of 0.001, for 5 updates" in verify(
        tmp_path, status=0, script=script
    )
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [script]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("generator", "draws from a generator of its own"),
        ("rate", "do not scale the rate by num_processes"),
        ("no steps", "put accelerator.accumulate(model) around"),
    ],
)
def test_it_names_the_cause(tmp_path, fault, words):
    (script := tmp_path / "script.py").write_text(LOOP)
    assert words in verify(tmp_path, fault, status=1, script=script)
