"""A script that the tests start in every way. It prints what one process would have learnt."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline


def problem():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).double()
    data = TensorDataset(torch.randn(22, 4).double(), torch.randn(22, 1).double())
    return model, torch.optim.SGD(model.parameters(), lr=0.1), data


def reference():
    model, optimizer, data = problem()
    for inputs, targets in DataLoader(data, 12):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.weight


if __name__ == "__main__":
    world = paceline.init(device="cpu")
    model, optimizer, data = problem()
    engine = paceline.Engine(world, model, optimizer)
    for step in paceline.Steps(world, DataLoader(data, 2), batches_per_step=6):
        engine.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), step)
        engine.step()
    torch.testing.assert_close(model.weight, reference(), rtol=0, atol=1e-10)
    print(f"trained {world.rank}/{world.size}, {world.node.size} here\n", end="")
