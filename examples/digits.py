"""Train a small ResNet on handwritten digits. The result is the same on any number of processes.

    paceline launch -n 2 examples/digits.py [--mnist FOLDER] [--out FOLDER]

With --out it saves after each epoch and on SIGTERM, and the same command resumes the run.
"""

import argparse
import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline import tracking


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(*convolution(width, width), nn.ReLU(), *convolution(width, width))

    def forward(self, features):
        return F.relu(features + self.body(features))


def convolution(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, padding=1, bias=False), nn.BatchNorm2d(after)


def resnet():
    return nn.Sequential(
        *convolution(1, 16),
        nn.ReLU(),
        Residual(16),
        *convolution(16, 32, stride=2),
        nn.ReLU(),
        Residual(32),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(32, 10),
    )


class Digits(Dataset):
    def __init__(self, images, labels, dtype, augment=False):
        self.images = torch.tensor(images, dtype=dtype).unsqueeze(1)
        self.labels = torch.tensor(labels, dtype=torch.long)
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment:  # Shift by up to a pixel each way.
            top, left = torch.randint(3, (2,)).tolist()
            height, width = image.shape[1:]
            image = F.pad(image, (1, 1, 1, 1))[:, top : top + height, left : left + width]
        return image, self.labels[index]


def small_digits():
    """scikit-learn's copy of UCI's optical digits: 1,797 images, every fifth kept for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, testing = digits.images / 16, np.arange(len(digits.target)) % 5 == 0
    return (images[~testing], digits.target[~testing]), (images[testing], digits.target[testing])


def mnist(folder):
    parts = []
    for part in ("train", "t10k"):
        images, labels = (
            read_idx(folder, f"{part}-images", 3),
            read_idx(folder, f"{part}-labels", 1),
        )
        if len(images) != len(labels) or labels.max(initial=0) > 9:
            sys.exit(f"{folder}: {len(images)} {part} images need as many labels, from 0 to 9.")
        parts.append((images / np.float32(255), labels))
    return parts


def read_idx(folder, name, dimensions):
    """Mirrors and unpackers spell the names in several ways, so only their start counts."""
    paths = sorted(p for p in folder.rglob("*") if p.name.lower().startswith(name) and p.is_file())
    if not paths:
        sys.exit(f"{folder} has no {name}-idx{dimensions}-ubyte, gzipped or not.")
    try:
        data = paths[0].read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        sys.exit(f"{paths[0]} cannot be read ({error}). Download it again.")
    values = np.frombuffer(data, np.uint8, offset=4 * (1 + dimensions))
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        sys.exit(f"{paths[0]} is not a whole IDX file of {name}. Download it again.")
    return values.reshape(shape)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="train on MNIST's IDX files")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="by default a GPU, if there is one")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="keep checkpoints there")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="write the final weights")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    world = paceline.init(device=arguments.device)
    paceline.seed(world, arguments.seed)
    dtype = torch.float64 if arguments.float64 else torch.float32
    train, test = mnist(arguments.mnist) if arguments.mnist else small_digits()

    loader = DataLoader(Digits(*train, dtype, augment=True), batch_size=16, shuffle=True)
    steps = paceline.Steps(world, loader, batches_per_step=6, epochs=arguments.epochs)
    model = resnet().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(steps))
    engine = paceline.Engine(world, model, optimizer, scheduler, clip_norm=5.0)

    checkpoints = None
    if arguments.out:
        state = {"engine": engine, "steps": steps}
        checkpoints = paceline.Checkpoints(world, arguments.out, state, keep=2)
        checkpoints.load()

    progress = tracking.Progress(total=len(steps), interval=2)
    with paceline.Stop(world) as stop, tracking.Tracker(world, progress) as tracker:
        for step in steps:
            result = engine.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), step)
            engine.step()
            tracker.log({"epoch": step.epoch, "loss": result.loss}, step.index)
            stopping = stop.agreed()
            if checkpoints and (step.ends_epoch or stopping):
                checkpoints.save(step.index)
            if stopping:
                if world.is_main:
                    print(f"Stopped by {stop.reason} after step {step.index}")
                return

    def correct(batch):
        return model(batch[0]).argmax(1) == batch[1]

    marks = torch.cat(world.gather(engine.predict(correct, DataLoader(Digits(*test, dtype), 64))))
    weights = engine.weights()
    if world.is_main:
        if arguments.weights:
            save_file(weights, arguments.weights)
        print(f"Test accuracy: {marks.float().mean():.2%} ({marks.sum()} of {len(marks)})")


if __name__ == "__main__":
    main()
