"""Train a small megatron-core GPT on the bytes of a text file. It needs CUDA devices.

    export CUDA_DEVICE_MAX_CONNECTIONS=1
    paceline launch -n 4 examples/megatron_gpt.py --text input.txt --tensor 2

With --out it saves at the end of each epoch, and resumes with any --tensor and process count.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch.utils.data import DataLoader

import paceline


@dataclass
class Settings:
    """Train a GPT with tensor and data parallelism."""

    text: Path
    out: Path | None = None  # A folder for checkpoints.
    tensor: int = 1  # How many processes split each layer.
    width: int = 128
    length: int = 128
    dropout: float = 0.0  # Its masks depend on `tensor`.
    batch_size: int = 8
    batches_per_step: int = 4
    epochs: int = 1
    precision: Literal["bf16", "fp16"] | None = None


def build_model(settings):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=settings.width,
        num_attention_heads=4,
        hidden_dropout=settings.dropout,
        attention_dropout=settings.dropout,
        tensor_model_parallel_size=settings.tensor,
        use_cpu_initialization=True,  # It draws each weight whole, so any `tensor` starts alike.
        cuda_graph_scope=[],  # Its default warns.
    )
    return GPTModel(config, get_gpt_layer_local_spec(), 256, settings.length)


def main(settings):
    world = paceline.init()
    paceline.seed(world, 0)
    text = torch.tensor(list(settings.text.read_bytes()))
    if len(text) <= settings.length:
        raise SystemExit(f"{settings.text} needs more than --length, {settings.length}, bytes.")
    rows = text.unfold(0, settings.length + 1, settings.length)

    grid = world.grid(tensor=settings.tensor)
    paceline.Megatron.initialize(grid)
    model = build_model(settings)
    engine = paceline.Engine(
        grid,
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        strategy=paceline.Megatron(),
        precision=settings.precision,
        clip_norm=1.0,
    )
    loader = DataLoader(rows, settings.batch_size, shuffle=True)
    steps = paceline.Steps(
        grid.data, loader, batches_per_step=settings.batches_per_step, epochs=settings.epochs
    )
    if settings.out:
        checkpoints = paceline.Checkpoints(world, settings.out, {"engine": engine, "steps": steps})
        checkpoints.load()

    positions = torch.arange(settings.length, device=world.device)
    future = (positions > positions[:, None])[None, None]

    def loss(batch):
        tokens = batch[:, :-1]
        return model(tokens, positions.expand_as(tokens), future, labels=batch[:, 1:]).mean()

    for step in steps:
        result = engine.backward(loss, step)
        engine.step()
        if world.is_main:
            print(f"step {step.index}: loss {result.loss:.4f}")
        if settings.out and step.ends_epoch:
            checkpoints.save(step.index)
    if settings.out:
        checkpoints.wait()


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
