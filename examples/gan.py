"""A GAN that draws digits: two engines, and a moving average of the generator.

    paceline launch -n 2 examples/gan.py

Each loss passes through both models, but an engine changes the gradients of its own model only.
Pictures appear under runs/gan/log.images.
"""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import paceline
from paceline import tracking

NOISE, PIXELS = 16, 64


@dataclass
class Settings:
    """Train a GAN on scikit-learn's digits."""

    folder: Path = Path("runs/gan")
    epochs: int = 50
    decay: float = 0.99  # Of the moving average.
    strategy: paceline.Strategy = field(default_factory=paceline.DDP)


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def main(settings):
    world = paceline.init()
    paceline.seed(world, 0)
    generator, critic = mlp(NOISE, PIXELS).append(nn.Sigmoid()), mlp(PIXELS, 1)
    average = copy.deepcopy(generator)
    shown = torch.randn(16, NOISE)

    def engine(model, trained=True):
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, (0.5, 0.99)) if trained else None
        return paceline.Engine(world, model, optimizer, strategy=settings.strategy)

    def fake(real):  # The noise follows the batch's position, whichever process draws it.
        return generator(torch.randn(len(real), NOISE, device=real.device))

    def critic_loss(real):
        return (softplus(-critic(real)) + softplus(critic(fake(real).detach()))).mean()

    def generator_loss(real):
        return softplus(-critic(fake(real))).mean()

    engines = {"critic": engine(critic), "generator": engine(generator)}
    # With an engine of its own, the average is sharded as the generator is.
    engines["average"] = engine(average, trained=False)
    images = torch.tensor(load_digits().data / 16, dtype=torch.get_default_dtype())
    loader = DataLoader(images, 32, shuffle=True)
    steps = paceline.Steps(world, loader, batches_per_step=2, epochs=settings.epochs)
    checkpoints = paceline.Checkpoints(world, settings.folder, engines | {"steps": steps}, keep=1)
    checkpoints.load()

    sinks = tracking.JSONL(settings.folder / "log.jsonl"), tracking.Progress(len(steps))
    with tracking.Tracker(world, *sinks) as tracker:
        for step in steps:
            losses = {}
            for name, loss in ("critic", critic_loss), ("generator", generator_loss):
                losses[name] = engines[name].backward(loss, step).loss
                engines[name].step()
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), generator.parameters(), strict=True):
                    slow.lerp_(fast, 1 - settings.decay)
            if step.ends_epoch:
                drawn = torch.cat(world.gather(engines["average"].predict(average, shown.split(8))))
                row = torch.cat(list(drawn.view(-1, 8, 8)), dim=1)
                tracker.log({"loss": losses, "digits": tracking.Image(row)}, step.index)
                checkpoints.save(step.index)
    checkpoints.wait()


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
