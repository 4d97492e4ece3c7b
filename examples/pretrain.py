"""Pretrain a Llama from nothing, on a mixture of text files.

    paceline launch -n 2 examples/pretrain.py --mixture '{books.txt: 3, code.txt: 1}'
    paceline export runs/pretrain/checkpoints runs/pretrain/model

No process ever holds the whole model, and each tokenises only its own shards. The same command
resumes the run, on any number of processes.
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import paceline
from paceline import tracking


@dataclass
class Settings:
    """Pretrain a language model."""

    mixture: dict[Path, int]  # Each file's number of shards, which is its share of the batches.
    folder: Path = Path("runs/pretrain")
    tokenizer: str = "distilbert/distilgpt2"
    width: int = 256
    layers: int = 4
    length: int = 128  # Of a sequence. Lines are packed end to end, so nothing is padded.
    batch_size: int = 4
    batches_per_step: int = 8  # At the end of the ramp.
    ramp: int = 100  # The steps over which the rate and the step's size rise.
    max_steps: int = 1000
    save_every: int = 100
    lr: float = 1e-3
    skip: tuple[str, ...] = ()  # For a changed run, such as engine.settings after a new lr.


class Packed:
    """Batches of tokens from every `count`-th line of a file."""

    def __init__(self, path, first, count, tokenizer, shape):
        self.path, self.count, self.tokenizer, self.shape = path, count, tokenizer, shape
        self.line, self.tokens = first, []

    def __iter__(self):
        size = self.shape[0] * self.shape[1]
        with self.path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))  # UTF-8 or UTF-16.
        with self.path.open(encoding=encoding) as file:
            lines = itertools.islice(file, self.line, None, self.count)
            while True:
                while len(self.tokens) < size and (line := next(lines, None)) is not None:
                    text = line.rstrip("\n")
                    self.tokens += [*self.tokenizer(text).input_ids, self.tokenizer.eos_token_id]
                    self.line += self.count
                if len(self.tokens) < size:
                    return
                batch, self.tokens = self.tokens[:size], self.tokens[size:]
                yield torch.tensor(batch).view(self.shape)

    def state_dict(self):
        return {"line": self.line, "tokens": list(self.tokens)}

    def load_state_dict(self, state):
        self.line, self.tokens = state["line"], list(state["tokens"])


def main(settings):
    world = paceline.init()
    paceline.seed(world, 0)
    if missing := [path for path in settings.mixture if not path.is_file()]:
        raise SystemExit(f"There is no file {missing[0]}.")
    with world.node.main_first():  # One download for each machine.
        tokenizer = AutoTokenizer.from_pretrained(settings.tokenizer)

    def risen(index):
        return min(1, (index + 1) / settings.ramp)

    parts = [(path, first, n) for path, n in settings.mixture.items() for first in range(n)]
    shape = settings.batch_size, settings.length
    steps = paceline.Steps(
        world,
        paceline.Shards(lambda index: Packed(*parts[index], tokenizer, shape), len(parts)),
        batches_per_step=lambda index: max(1, round(settings.batches_per_step * risen(index))),
        max_steps=settings.max_steps,
    )

    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=settings.width,
        intermediate_size=3 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, risen)
    engine = paceline.Engine(world, model, optimizer, warmup, strategy=paceline.FSDP(), clip_norm=1)
    state = {"engine": engine, "steps": steps}
    checkpoints = paceline.Checkpoints(world, settings.folder / "checkpoints", state, keep=2)
    checkpoints.load(skip=settings.skip)
    engine.init_weights()  # After a load, nothing is left for it.

    def loss(tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    sinks = tracking.JSONL(settings.folder / "log.jsonl"), tracking.Progress(settings.max_steps)
    with tracking.Tracker(world, *sinks) as tracker:
        for step in steps:
            result = engine.backward(loss, step)
            engine.step()
            tracker.log({"loss": result.loss, "sequences": result.weight}, step.index)
            if (step.index + 1) % settings.save_every == 0 or step.index + 1 == settings.max_steps:
                checkpoints.save(step.index)
    checkpoints.wait()
    if world.is_main:  # So that the exported folder loads with from_pretrained.
        config.save_pretrained(settings.folder / "model")
        tokenizer.save_pretrained(settings.folder / "model")


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
