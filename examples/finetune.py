"""Fine-tune a language model on the lines of a text file, export it, and generate from it.

    paceline launch -n 2 examples/finetune.py --text book.txt --config examples/strategies/fsdp.yaml

Batches hold about equally many tokens, not lines, and every token counts the same in the loss.
The strategy comes from the config file, so DDP, FSDP and DeepSpeed differ in nothing else.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import paceline

IGNORED = -100


@dataclass(kw_only=True)
class Settings(paceline.Runner.Settings):
    """Fine-tune a causal language model."""

    text: Path  # UTF-8 or UTF-16. Each line is a sample.
    model: str = "distilbert/distilgpt2"
    tokens_per_batch: int = 512  # With padding. A longer line is cut into several samples.
    lr: float = 5e-5
    prompt: str = "The"
    folder: Path = Path("runs/finetune")
    batches_per_step: int = 4
    clip_norm: float | None = 1.0

    def __post_init__(self):
        super().__post_init__()
        if self.tokens_per_batch < 2:
            raise ValueError(f"tokens_per_batch={self.tokens_per_batch}: give 2 or more.")


def read_lines(path):
    try:  # JSON's rule tells UTF-8 from UTF-16, with or without a byte-order mark.
        with path.open(encoding=json.detect_encoding(path.read_bytes())) as file:
            lines = [line.strip() for line in file if line.strip()]
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 or UTF-16 text: {error}") from None
    if not lines:
        raise SystemExit(f"{path} has no text.")
    return lines


def tokenize(lines, tokenizer, longest):
    for tokens in tokenizer(lines, verbose=False).input_ids:
        tokens = torch.tensor([*tokens, tokenizer.eos_token_id])
        # Pieces overlap by one token, since nothing predicts the first of each.
        yield from (
            tokens[start : start + longest] for start in range(0, len(tokens) - 1, longest - 1)
        )


def within_budget(samples, budget):
    """Batches of samples of like length, none with more than `budget` tokens once padded."""
    batches = [[]]
    for sample in sorted(samples, key=len):
        if len(sample) * (len(batches[-1]) + 1) > budget:
            batches.append([])
        batches[-1].append(sample)
    return batches


def pad(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


class FineTune(paceline.Runner):
    def __init__(self, settings):
        super().__init__(settings)
        lines = read_lines(settings.text)
        with self.world.node.main_first():  # One download for each machine.
            self.tokenizer = AutoTokenizer.from_pretrained(settings.model)
            self.model = AutoModelForCausalLM.from_pretrained(settings.model).train()
        longest = min(settings.tokens_per_batch, self.model.config.max_position_embeddings)
        samples = tokenize(lines, self.tokenizer, longest)
        batches = within_budget(samples, settings.tokens_per_batch)
        self.train_loader = DataLoader(batches, batch_size=None, shuffle=True, collate_fn=pad)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), settings.lr)
        self.decay = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0, self.count_steps())

    def loss(self, batch):
        targets = batch["labels"][:, 1:].flatten()
        logits = self.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        mean = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets)
        return paceline.Loss(mean, weight=(targets != IGNORED).sum())

    def export(self, folder):
        weights = self.engines["model"].weights()
        if self.world.is_main:
            self.model.save_pretrained(folder, state_dict=weights)
            self.tokenizer.save_pretrained(folder)


def generate(folder, prompt):
    """Plain transformers: the exported model needs no Paceline."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    (tokens,) = model.generate(**inputs, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens, skip_special_tokens=True)


if __name__ == "__main__":
    settings = paceline.config.parse(Settings)
    runner = FineTune(settings)
    runner.fit()
    if runner.stop.reason is None:
        runner.export(settings.folder / "model")
        if runner.world.is_main:
            print(generate(settings.folder / "model", settings.prompt))
