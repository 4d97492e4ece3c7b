"""A small ResNet on scikit-learn's digits, with the Runner. Run it again, and it resumes.

paceline launch -n 2 examples/runner_digits.py --folder runs/digits --batches_per_step 2 --epochs 10
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import paceline


def conv(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Digits(paceline.Runner):
    def __init__(self, settings):
        super().__init__(settings)
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        data = TensorDataset(images.float().view(-1, 1, 8, 8) / 16, labels)
        train, test = random_split(data, [0.8, 0.2])
        self.train_loader = DataLoader(train, 32, shuffle=True)
        self.eval_loader = DataLoader(test, 64)
        blocks = [Residual(conv(16, 16), conv(16, 16)) for _ in range(2)]
        self.model = nn.Sequential(conv(1, 16), *blocks, nn.Flatten(), nn.Linear(16 * 64, 10))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-3)
        self.decay = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, self.count_steps())

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def measure(self, batch):
        return {"accuracy": self.model(batch[0]).argmax(1) == batch[1]}


if __name__ == "__main__":
    Digits(paceline.config.parse(paceline.Runner.Settings)).fit()
