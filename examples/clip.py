"""Train an image and a text encoder against each other, as CLIP does, on handwritten digits.

    paceline launch -n 2 examples/clip.py --folder runs/clip

Each image is compared with every caption of the whole step, on any number of processes. The same
command resumes the run.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline import metrics, tracking

NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
CAPTIONS = torch.tensor([list(f"a {name}".ljust(7).encode()) for name in NAMES])


@dataclass
class Settings:
    """Train a small CLIP."""

    folder: Path = Path("runs/clip")
    epochs: int = 5
    strategy: paceline.Strategy = field(default_factory=paceline.DDP)


class Clip(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        convolutions = nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()
        self.image = nn.Sequential(
            *convolutions, nn.Flatten(), nn.Dropout(0.1), nn.Linear(576, width)
        )
        self.text = nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), nn.Linear(56, width))
        self.log_scale = nn.Parameter(torch.tensor(2.0))  # The inverse temperature.

    def embed(self, batch):
        images, captions = batch
        return F.normalize(self.image(images)), F.normalize(self.text(captions)), captions

    def contrast(self, outputs):
        images, texts, captions = map(torch.cat, zip(*outputs, strict=True))
        scores = self.log_scale.exp() * images @ texts.T
        matches = (captions[:, None] == captions).all(2).to(scores.dtype)  # Captions repeat.
        targets = matches / matches.sum(1, keepdim=True)
        value = (F.cross_entropy(scores, targets) + F.cross_entropy(scores.T, targets)) / 2
        return paceline.Loss(value, metrics={"scale": self.log_scale.exp()})

    def is_right(self, batch):
        images, known, _ = self.embed((batch[0], CAPTIONS.to(batch[0].device)))
        return (images @ known.T).argmax(1) == batch[1]


def main(settings):
    world = paceline.init()
    paceline.seed(world, 0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.get_default_dtype()).unsqueeze(1)
    labels = torch.tensor(digits.target)
    pairs = DataLoader(TensorDataset(images[300:], CAPTIONS[labels[300:]]), 32, shuffle=True)
    held_out = DataLoader(TensorDataset(images[:300], labels[:300]), 100)

    model = Clip()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    engine = paceline.Engine(world, model, optimizer, strategy=settings.strategy)
    steps = paceline.Steps(world, pairs, batches_per_step=4, epochs=settings.epochs)
    state = {"engine": engine, "steps": steps}
    checkpoints = paceline.Checkpoints(world, settings.folder / "checkpoints", state, keep=2)
    checkpoints.load()

    sinks = tracking.JSONL(settings.folder / "log.jsonl"), tracking.Progress(len(steps))
    with tracking.Tracker(world, *sinks) as tracker:
        for step in steps:
            result = engine.backward(model.embed, step, step_loss=model.contrast)
            engine.step()
            tracker.log({"loss": result.loss, **result.metrics}, step.index)
            if step.ends_epoch:
                accuracy = metrics.Mean()
                for right in engine.predict(model.is_right, held_out):
                    accuracy.update(right)
                tracker.log(metrics.compute(world, {"accuracy": accuracy}), step.index)
                checkpoints.save(step.index)
    checkpoints.wait()


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
