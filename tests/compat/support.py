"""Small models and data, and the plain loops that prepared ones are compared with."""

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def network(seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(4, 1)).double()


def loader(samples, size=2, **options):
    inputs = torch.randn(samples, 4, generator=torch.Generator().manual_seed(1)).double()
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), size, **options)


def loss_of(model, batch):
    """A batch without targets stands for none."""
    outputs = model(batch[0])
    return outputs.sum() * 0 if batch[1] is None else nn.functional.mse_loss(outputs, batch[1])


def reference(batches, per_update, clip=None):
    """The weights after an update for each `per_update` batches, on their mean loss."""
    model, batches = network(), list(batches)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for start in range(0, len(batches), per_update):
        for batch in batches[start : start + per_update]:
            (loss_of(model, batch) / per_update).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {
        key: (value.full_tensor() if hasattr(value, "full_tensor") else value).cpu().clone()
        for key, value in state.items()
    }


def assert_weights(model, expected):
    torch.testing.assert_close(whole(model), dict(expected), rtol=0, atol=1e-10)
