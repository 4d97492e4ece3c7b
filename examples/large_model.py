"""Train a Llama or a Mixtral of a real size on random tokens, under any layout.

It is meant for `paceline plan`, which needs no accelerator:

    paceline plan -n 1024 examples/large_model.py --model 8b --batches-per-step 1024
    paceline launch -n 2 examples/large_model.py --model tiny --length 256 --pipeline 2
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import paceline

NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
NAMES += ("num_key_value_heads", "vocab_size")
MODELS = {
    "tiny": ("llama", (256, 768, 4, 8, 4, 4000)),
    "tiny-moe": ("mixtral", (256, 256, 4, 8, 4, 4000)),
    "8b": ("llama", (4096, 14336, 32, 32, 8, 128256)),
    "70b": ("llama", (8192, 28672, 80, 64, 8, 128256)),
    "8x7b": ("mixtral", (4096, 14336, 32, 32, 8, 32000)),
}


@dataclass(kw_only=True)
class Settings:
    model: Literal["tiny", "tiny-moe", "8b", "70b", "8x7b"] = "8b"
    length: int = 8192  # Of a batch's one sequence.
    batches_per_step: int = 8
    steps: int = 2
    strategy: paceline.Strategy = field(default_factory=paceline.FSDP)
    precision: Literal["bf16"] | None = "bf16"
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1


class RandomTokens(torch.utils.data.Dataset):
    def __init__(self, count, length, vocabulary):
        self.count, self.length, self.vocabulary = count, length, vocabulary

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return torch.randint(self.vocabulary, (self.length + 1,), generator=generator)


def train(world, settings):
    """Gives each step's loss."""
    sizes = {name: getattr(settings, name) for name in ("tensor", "context", "pipeline", "expert")}
    grid = world.grid(**sizes)
    paceline.seed(world, 0)
    kind, shape = MODELS[settings.model]
    config = AutoConfig.for_model(kind, **dict(zip(NAMES, shape, strict=True)), use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    options = {"strategy": settings.strategy, "precision": settings.precision, "clip_norm": 1.0}
    engine = paceline.Engine(grid, model, optimizer, **options)
    engine.init_weights()

    def summed_loss(hidden, labels):
        return F.cross_entropy(
            model.lm_head(hidden).flatten(0, 1), labels.flatten(), reduction="sum"
        )

    def loss(tokens):
        hidden, labels = model.model(tokens[:, :-1]).last_hidden_state, tokens[:, 1:]
        total = paceline.sum_over_tokens(grid, summed_loss, hidden, labels)
        return paceline.Loss(total / labels.numel(), labels.numel())

    count = settings.steps * settings.batches_per_step
    loader = torch.utils.data.DataLoader(RandomTokens(count, settings.length, config.vocab_size))
    for step in paceline.Steps(grid.data, loader, batches_per_step=settings.batches_per_step):
        result = engine.backward(loss, step)
        engine.step()
        yield result.loss.item()


if __name__ == "__main__":
    world = paceline.init()
    for loss in train(world, paceline.config.parse(Settings)):
        if world.is_main:
            print(f"loss {loss:.4f}")
